"""The main workloads as a torch user would write them: stock modules, `torch.optim` and a loop."""

import contextlib

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(5000, 32),
            kind(32, 64, batch_first=True),
            nn.Linear(64, 1),
        )

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(5000, 32), nn.Linear(32, 192), nn.Linear(64, 32)
        self.feed = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.first, self.second, self.head = nn.LayerNorm(32), nn.LayerNorm(32), nn.Linear(32, 1)

    def forward(self, x):
        x = self.embed(x)
        heads = nn.functional.scaled_dot_product_attention(
            *self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        )
        x = self.first(x + self.out(heads.transpose(1, 2).flatten(2)))
        return self.head(self.second(x + self.feed(x)).mean(1))


def convolved(inputs, filters, size, stride=1):
    return [nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters)]


class Residual(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        stride = 1 if inputs == filters else 2
        first = convolved(inputs, filters, 3, stride)
        self.inner = nn.Sequential(*first, nn.ReLU(inplace=True), *convolved(filters, filters, 3))
        self.shortcut = nn.Sequential(*([] if stride == 1 else convolved(inputs, filters, 1, 2)))

    def forward(self, x):
        return (self.inner(x) + self.shortcut(x)).relu_()


def resnet18():
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = *convolved(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def hidden(inputs, units, *after):
    return [nn.Linear(inputs, units), nn.ReLU(), *after]


MODELS = {
    "seed": lambda: nn.Sequential(nn.Linear(784, 32), nn.Sigmoid(), nn.Linear(32, 10)),
    "tabular": lambda: nn.Sequential(*hidden(20, 64), *hidden(64, 64), nn.Linear(64, 1)),
    "mlp": lambda: nn.Sequential(
        *hidden(784, 512, nn.Dropout(0.2)), *hidden(512, 512, nn.Dropout(0.2)), nn.Linear(512, 10)
    ),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, 10)),
    ),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "transformer": Transformer,
    "resnet18": resnet18,
}
OPTIMIZERS = {
    "sgd": lambda weights, fused: torch.optim.SGD(weights, 0.01, fused=fused),
    "adam": lambda weights, fused: torch.optim.Adam(weights, 0.001, fused=fused),
    "rmsprop": lambda weights, fused: torch.optim.RMSprop(weights, 0.001, alpha=0.9),
}


def epochs(name, workload, x, y, device, is_tuned=False, compile_mode=None):
    """Train, and yield the mean loss after each epoch.

    A tuned loop has channels-last images, a fused optimizer where torch has one, and cuDNN's autotuner.
    """
    torch.backends.cudnn.benchmark = is_tuned
    layout = torch.channels_last if is_tuned and x.ndim == 4 else torch.contiguous_format
    torch.manual_seed(0)
    model = MODELS[name]().to(device, memory_format=layout)
    optimizer = OPTIMIZERS[workload.optimizer](model.parameters(), is_tuned or None)
    model = torch.compile(model, mode=compile_mode, dynamic=False) if compile_mode else model
    is_mixed = workload.policy == "mixed_bfloat16"
    precision = torch.autocast(device, torch.bfloat16) if is_mixed else contextlib.nullcontext()
    x, y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
    x = x.movedim(-1, 1).contiguous(memory_format=layout) if x.ndim == 4 else x
    is_binary = y.ndim == 2
    criterion = nn.BCEWithLogitsLoss() if is_binary else nn.CrossEntropyLoss()
    while True:
        total = correct = 0
        for rows in torch.randperm(len(x), device=device).split(workload.batch_size):
            with precision:
                scores, targets = model(x[rows]), y[rows]
                loss = criterion(scores, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(rows)
            correct += ((scores > 0 if is_binary else scores.argmax(1)) == targets).sum()
        yield float(total) / len(x)
