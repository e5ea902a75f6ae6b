"""Time the features that the other benchmarks leave out, small and at ten times the size, beside their peers.

python benchmarks/features.py                       # everything, each library in a process of its own
python benchmarks/features.py metrics "data: pad"   # the rows whose names contain one of these
python benchmarks/features.py --cpu --scale 10      # CPU time on one core, at ten times the sizes

A time is the best of the calls after the first. The peer is the fastest of those that a row names. Growth is
our large time over our small: about 10 or less if the cost follows the size. Results are compared with the
peer's, random ones by their shape or spread, and the exit status is 1 if any differs or a job fails.
"""

import argparse
import collections
import functools
import gc
import importlib
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OURS, TORCH, JAX, TF = "kerasish", "Keras, torch", "Keras, JAX", "Keras, TF"
KERAS = (TORCH, JAX, TF)
BACK_ENDS = {TORCH: "torch", JAX: "jax", TF: "tensorflow"}
Feature = collections.namedtuple("Feature", "job arguments size unit peers tolerance")
FEATURES = {}


def feature(group, size, unit, peers=KERAS, tolerance=1e-3, rows=None):
    """Enter `job(library, size, *row)`, which prepares its data and returns the function to time."""

    def enter(job):
        for name, row in (rows or {job.__name__.replace("_", " "): ()}).items():
            row = row if isinstance(row, tuple) else (row,)
            FEATURES[f"{group}: {name}"] = Feature(job, row, size, unit, peers, tolerance)

    return enter


def floats(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, "float32")


def ids(limit, *shape, seed=1):
    return np.random.default_rng(seed).integers(limit, size=shape)


def words(*shape):
    return np.char.add("w", np.minimum(ids(5000, *shape), ids(5000, *shape, seed=2)).astype(str))


def texts(n):
    return [f"The {' '.join(row)}, again!" for row in words(n, 20)]


def seeded(model):
    """Give a model or a layer the same weights in every library."""
    model.set_weights([0.2 * floats(*w.shape, seed=i) - 0.1 for i, w in enumerate(model.get_weights())])
    return model


def chain(k, n):
    return k.Sequential([k.Input((8,)), *(k.layers.Dense(8, "relu") for _ in range(n))])


def graph(k, n):
    x = inputs = k.Input((8,))
    for _ in range(n // 2):
        x = k.layers.Add()([x, k.layers.Dense(8, "relu")(x)])
    return k.Model(inputs, x)


def nested(k, n):
    model = chain(k, 1)
    for _ in range(n - 1):
        model = k.Model(inputs := k.Input((8,)), k.layers.Dense(8, "relu")(model(inputs)))
    return model


def classifier(k, kind=None, **options):
    inputs = k.Input((20,))
    model = (kind or k.Model)(inputs, k.layers.Dense(3, "softmax")(k.layers.Dense(32, "tanh")(inputs)))
    seeded(model).compile("sgd", "sparse_categorical_crossentropy", **options)
    return model


def pictures(n):
    """A folder with n JPEG files and n texts, in two classes."""
    from PIL import Image

    folder = Path(f"files{n}")
    for index, text in enumerate([] if folder.exists() else texts(n)):
        (path := folder / str(index % 2) / f"{index:06}").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(ids(256, 8, 8, 3, seed=index).astype("uint8")).resize((96, 96)).save(f"{path}.jpg")
        path.with_suffix(".txt").write_text(text)
    return folder


@feature("models", 10, "layers", rows={"Sequential": chain, "Functional": graph})
def _(k, n, make):
    return lambda: make(k, n).count_params()


@feature("models", 4, "levels")
def each_inside_the_next(k, n):
    return lambda: nested(k, n).count_params()


@feature("models", 4, "layers")
def add_one_by_one(k, n):
    def run():
        model = k.Sequential([k.Input((8,))])
        for _ in range(n):
            model.add(k.layers.Dense(8, "relu"))
        return model.count_params()

    return run


@feature("models", 10, "layers", rows={
    "summary": lambda k, model: model.summary(print_fn=lambda *args, **kwargs: None),
    "get_config": lambda k, model: len(model.get_config()["layers"]),
    "config and back": lambda k, model: k.Model.from_config(model.get_config()).count_params(),
    "JSON and back": lambda k, model: k.models.model_from_json(model.to_json()).count_params(),
    "clone_model": lambda k, model: k.models.clone_model(model).count_params(),
    "get_weights": lambda k, model: model.get_weights(),
    "get and set_weights": lambda k, model: model.set_weights(model.get_weights()),
    "get_layer, each": lambda k, model: len([model.get_layer(layer.name) for layer in model.layers]),
    "cut at a layer": lambda k, model: k.Model(model.inputs, model.layers[-3].output).count_params(),
    "freeze and thaw": lambda k, model: [setattr(model, "trainable", flag) for flag in (False, True)][0],
    "compile": lambda k, model: model.compile("adam", "mse", metrics=["mae"]),
    "call": lambda k, model: model(floats(4, 8)),
})  # fmt: skip
def _(k, n, action):
    model = seeded(graph(k, n))
    return lambda: action(k, model)


@feature("applications", 100, "classes", (TORCH,), rows={name: name for name in ("MobileNetV2", "ResNet50")})
def _(k, n, name):
    return lambda: getattr(k.applications, name)(weights=None, classes=n).count_params()


ROW, STEPS, IMAGE = (64,), (20, 16), (16, 16, 8)


@feature("forward and backward", 16, "rows", (TORCH, TF), rows={
    "Dense": (lambda m: m.Dense(64, "relu"), ROW),
    "PReLU": (lambda m: m.PReLU(), ROW),
    "Embedding": (lambda m: m.Embedding(1000, 32), (20,)),
    "Conv1D": (lambda m: m.Conv1D(16, 3, padding="causal"), STEPS),
    "Conv2D": (lambda m: m.Conv2D(16, 3, 2, "same"), IMAGE),
    "Conv3D": (lambda m: m.Conv3D(8, 3), (8, 8, 8, 4)),
    "Conv2DTranspose": (lambda m: m.Conv2DTranspose(8, 3, 2, "same"), IMAGE),
    "DepthwiseConv2D": (lambda m: m.DepthwiseConv2D(3), IMAGE),
    "SeparableConv2D": (lambda m: m.SeparableConv2D(16, 3), IMAGE),
    "MaxPooling2D": (lambda m: m.MaxPooling2D(), IMAGE),
    "AveragePooling2D": (lambda m: m.AveragePooling2D(3, 2, "same"), IMAGE),
    "GlobalMaxPooling2D": (lambda m: m.GlobalMaxPooling2D(), IMAGE),
    "UpSampling2D": (lambda m: m.UpSampling2D(), IMAGE),
    "ZeroPadding2D": (lambda m: m.ZeroPadding2D(), IMAGE),
    "BatchNormalization": (lambda m: m.BatchNormalization(), IMAGE),
    "LayerNormalization": (lambda m: m.LayerNormalization(), STEPS),
    "GroupNormalization": (lambda m: m.GroupNormalization(4), IMAGE),
    "Dropout": (lambda m: m.Dropout(1e-9), IMAGE),  # Draws a whole mask, and can still be compared.
    "SimpleRNN": (lambda m: m.SimpleRNN(32), STEPS),
    "GRU": (lambda m: m.GRU(32), STEPS),
    "Bidirectional LSTM": (lambda m: m.Bidirectional(m.LSTM(32)), STEPS),
    "ConvLSTM2D": (lambda m: m.ConvLSTM2D(4, 3), (4, 8, 8, 2)),
    "TimeDistributed": (lambda m: m.TimeDistributed(m.Dense(16)), STEPS),
    "MultiHeadAttention": (lambda m: m.MultiHeadAttention(2, 16), STEPS, lambda x: (x, x)),
    "AdditiveAttention": (lambda m: m.AdditiveAttention(), STEPS, lambda x: ([x, x],)),
    "Concatenate": (lambda m: m.Concatenate(), STEPS, lambda x: ([x, x],)),
    "Dot": (lambda m: m.Dot(2), STEPS, lambda x: ([x, x],)),
})  # fmt: skip
def _(k, n, make, shape, arrange=lambda x: (x,)):
    layer = make(k.layers)
    is_lookup = isinstance(layer, k.layers.Embedding)
    x = k.ops.convert_to_tensor(ids(1000, n, *shape) if is_lookup else floats(n, *shape) - 0.5)
    layer(*arrange(x))
    weights = [getattr(weight, "value", weight) for weight in seeded(layer).trainable_weights]
    sources = weights if is_lookup else [x, *weights]

    def on_tensorflow():
        with sys.modules["tensorflow"].GradientTape() as tape:
            tape.watch(sources)
            y = layer(*arrange(x), training=True)
        return y, k.ops.convert_to_tensor(tape.gradient(y, sources, y)[-1], sparse=False)

    def on_torch():
        sources[0].requires_grad_()
        y = layer(*arrange(x), training=True)
        return y, sys.modules["torch"].autograd.grad(y, sources, y)[-1]

    return on_torch if hasattr(x, "requires_grad") else on_tensorflow


def trained(model, *data, **options):
    """Return a function that fits from the same weights each time, and gives the last loss."""
    start = model.get_weights()
    return lambda: model.set_weights(start) or model.fit(*data, verbose=0, **options).history["loss"][-1]


@feature("fit", 1600, "rows", (JAX,), 0.02, rows={
    "sample_weight": lambda pd, x, y: {"x": x, "y": y, "sample_weight": x[:, 0]},
    "class_weight": lambda pd, x, y: {"x": x, "y": y, "class_weight": {0: 1.0, 1: 2.0, 2: 0.5}},
    "validation_split": lambda pd, x, y: {"x": x, "y": y, "validation_split": 0.2},
    "DataFrame": lambda pd, x, y: {"x": pd.DataFrame(x).astype({0: "float64"}), "y": pd.Series(y)},
})  # fmt: skip
def _(k, n, arguments):
    return trained(classifier(k), **arguments(importlib.import_module("pandas"), floats(n, 20), ids(3, n)))


@feature("fit", 50, "batches", (JAX,), 0.02, rows={"PyDataset": True, "generator": False})
def _(k, n, is_dataset):
    model, batches = classifier(k), list(zip(floats(n, 32, 20), ids(3, n, 32), strict=True))

    class Batches(k.utils.PyDataset):
        __len__, __getitem__ = batches.__len__, batches.__getitem__

    if is_dataset:
        return trained(model, Batches())
    return lambda: trained(model, (batch for batch in batches), steps_per_epoch=n, shuffle=False)()


@feature("fit", 20, "batches", (TORCH, TF), 0.02)
def own_train_step(k, n):
    def gradients(loss_of, weights):
        if k.__name__ == "keras" and k.backend.backend() == "tensorflow":
            with sys.modules["tensorflow"].GradientTape() as tape:
                loss = loss_of()
            return loss, tape.gradient(loss, weights)
        loss = loss_of()
        return loss, sys.modules["torch"].autograd.grad(loss, [getattr(w, "value", w) for w in weights])

    class Own(k.Model):
        def train_step(self, data):
            (x, y), weights = data, self.trainable_weights
            loss, found = gradients(lambda: self.compute_loss(y=y, y_pred=self(x, training=True)), weights)
            self.optimizer.apply(list(found), weights)
            self.metrics[0].update_state(loss)
            return {"loss": self.metrics[0].result()}

    return trained(classifier(k, Own), floats(32 * n, 20), ids(3, 32 * n))


@feature("callbacks", 4, "epochs", (JAX,), 0.02, rows={
    "EarlyStopping": lambda m: m.EarlyStopping("loss", patience=9999, restore_best_weights=True),
    "ReduceLROnPlateau": lambda m: m.ReduceLROnPlateau("loss"),
    "LearningRateScheduler": lambda m: m.LearningRateScheduler(lambda epoch, rate: 0.01 / (1 + epoch)),
    "TerminateOnNaN": lambda m: m.TerminateOnNaN(),
    "CSVLogger": lambda m: m.CSVLogger("log.csv"),
    "ModelCheckpoint": lambda m: m.ModelCheckpoint("best.keras"),
    "BackupAndRestore": lambda m: m.BackupAndRestore("backup"),
    "TensorBoard": lambda m: m.TensorBoard("logs"),
})  # fmt: skip
def _(k, n, make):
    return trained(classifier(k), floats(128, 20), ids(3, 128), epochs=n, callbacks=[make(k.callbacks)])


@feature("scikit-learn", 1600, "rows", (JAX,), 0.02)
def classifier_fit_and_predict(k, n):
    x, y = floats(n, 20), ids(3, n)

    def make(X, y):
        model = classifier(k)
        model.compile("sgd", "categorical_crossentropy")
        return model

    return lambda: (
        k.wrappers.SKLearnClassifier(make).fit(x, y, verbose=0).model_.predict(x, verbose=0).mean(0)
    )


TABLES = {
    "Normalization": (lambda m: m.Normalization(), lambda n: floats(n, 20)),
    "IntegerLookup": (lambda m: m.IntegerLookup(), lambda n: ids(n, n, 10)),
    "StringLookup": (lambda m: m.StringLookup(), lambda n: words(n, 10)),
    "TextVectorization": (lambda m: m.TextVectorization(), texts),
    "TextVectorization, tf-idf": (lambda m: m.TextVectorization(500, ngrams=2, output_mode="tf_idf"), texts),
}


@feature("adapt", 500, "rows", (TORCH, TF), rows=TABLES)
def _(k, n, make, data):
    layer, x = make(k.layers), data(n)
    return lambda: (
        layer.adapt(x) or (layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else layer.mean)
    )


@feature("preprocess", 500, "rows", (TORCH, TF), rows=TABLES)
def _(k, n, make, data):
    layer, x = make(k.layers), data(n)
    layer.adapt(x)
    return lambda: layer(x)


@feature("preprocess", 500, "rows")
def CategoryEncoding(k, n):
    return functools.partial(k.layers.CategoryEncoding(100, "multi_hot"), ids(100, n, 10))


@feature("preprocess", 8, "images", rows={
    "Rescaling": ("Rescaling", 1 / 255),
    "Resizing": ("Resizing", 48, 48),
    "CenterCrop": ("CenterCrop", 48, 48),
    "RandomCrop": ("RandomCrop", 48, 48),
    "RandomFlip": ("RandomFlip",),
    "RandomRotation": ("RandomRotation", 0.1),
    "RandomZoom": ("RandomZoom", 0.1),
    "RandomTranslation": ("RandomTranslation", 0.1, 0.1),
    "RandomShear": ("RandomShear", 0.1, 0.1),
    "RandomBrightness": ("RandomBrightness", 0.1),
    "RandomContrast": ("RandomContrast", 0.1),
})  # fmt: skip
def _(k, n, name, *arguments):
    layer, x = getattr(k.layers, name)(*arguments), k.ops.convert_to_tensor(255 * floats(n, 64, 64, 3))
    return lambda: plain(layer(x, training=True)).shape if "Random" in name else layer(x)


def legacy(k, name):
    return importlib.import_module(
        f"{'keras.src.legacy' if k.__name__ == 'keras' else OURS}.preprocessing.{name}"
    )


@feature("data", 500, "texts", (TORCH,), rows={"Tokenizer": "sequences", "Tokenizer, matrix": "matrix"})
def _(k, n, form):
    x = texts(n)

    def run():
        tokenizer = legacy(k, "text").Tokenizer(1000)
        tokenizer.fit_on_texts(x)
        return (
            tokenizer.texts_to_matrix(x, "tfidf") if form == "matrix" else tokenizer.texts_to_sequences(x)[-1]
        )

    return run


@feature("data", 2000, "rows", (TORCH,), rows={
    "pad_sequences": ("pad_sequences", lambda n: [list(range(size)) for size in ids(100, n)]),
    "to_categorical": ("to_categorical", lambda n: ids(100, n)),
    "normalize": ("normalize", lambda n: floats(n, 100)),
})  # fmt: skip
def _(k, n, name, data):
    return functools.partial(getattr(k.utils, name), data(n))


@feature("data", 1000, "windows", (TF,))
def timeseries_dataset(k, n):
    x = floats(n + 49, 8)
    return lambda: list(k.utils.timeseries_dataset_from_array(x, x[49:, 0], 50))[-1]


@feature("data", 64, "files", (TF,), 0.05, rows={
    "image_dataset_from_directory": ("image", {"image_size": (64, 64)}),
    "text_dataset_from_directory": ("text", {}),
})  # fmt: skip
def _(k, n, kind, options):
    read, folder = getattr(k.utils, f"{kind}_dataset_from_directory"), pictures(n)
    return lambda: list(read(folder, shuffle=False, verbose=False, **options))[-1]


@feature("data", 64, "files", (TORCH,))
def load_img(k, n):
    paths = sorted(pictures(n).glob("*/*.jpg"))
    return lambda: [k.utils.img_to_array(k.utils.load_img(path, target_size=(64, 64))) for path in paths][-1]


@feature("data", 32, "images", (TORCH,))
def ImageDataGenerator(k, n):
    augmenter = legacy(k, "image").ImageDataGenerator(rotation_range=20, zoom_range=0.1, horizontal_flip=True)
    flow = augmenter.flow(floats(n, 32, 32, 3))
    return lambda: [flow[index].shape for index in range(len(flow))]


def targets(k, n, kind):
    scores, labels = floats(n, 10) + 0.01, ids(10, n)
    scores /= scores.sum(1, keepdims=True)
    pair = {
        "binary": ((labels[:, None] > 4).astype("float32"), floats(n, 1)),
        "one-hot": (np.eye(10, dtype="float32")[labels], scores),
        "sparse": (labels, scores),
        "labels": (labels, scores.argmax(1)),
    }[kind]
    return [k.ops.convert_to_tensor(part) for part in pair]


@feature("metrics", 2000, "rows", rows={name: (name, *rest) for name, *rest in [
    ("AUC", "binary"), ("Precision", "binary"), ("PrecisionAtRecall", "binary", 0.5), ("F1Score", "one-hot"),
    ("MeanIoU", "labels", 10), ("SparseCategoricalAccuracy", "sparse"), ("TopKCategoricalAccuracy", "one-hot"),
    ("R2Score", "one-hot"), ("RootMeanSquaredError", "one-hot"),
]})  # fmt: skip
def _(k, n, name, kind, *arguments):
    metric, pair = getattr(k.metrics, name)(*arguments), targets(k, n, kind)
    return lambda: (metric.reset_state(), metric.update_state(*pair), metric.result())[-1]


@feature("losses", 2000, "rows", rows={name: (name, kind) for kind, names in {
    "binary": "BinaryCrossentropy BinaryFocalCrossentropy",
    "sparse": "SparseCategoricalCrossentropy",
    "one-hot": "CategoricalCrossentropy MeanSquaredError Huber KLDivergence CosineSimilarity Hinge Dice",
}.items() for name in names.split()})  # fmt: skip
def _(k, n, name, kind):
    return functools.partial(getattr(k.losses, name)(), *targets(k, n, kind))


@feature("initializers", 200, "rows of 256", tolerance=0.05, rows={
    name: name for name in ("GlorotUniform", "HeNormal", "RandomNormal", "Orthogonal")
})  # fmt: skip
def _(k, n, name):
    return lambda: 100 * plain(getattr(k.initializers, name)()((n, 256)))[:40].std()


@feature("ops", 200, "rows of 256", rows={
    "add": lambda ops, x: ops.add(x, 1),
    "where": lambda ops, x: ops.where(x > 0.5, x, 0.0),
    "matmul": lambda ops, x: ops.matmul(ops.transpose(x), x),
    "einsum": lambda ops, x: ops.einsum("ij,ij->i", x, x),
    "var": lambda ops, x: ops.var(x, axis=0),
    "median": lambda ops, x: ops.median(x, axis=1),
    "argmax": lambda ops, x: ops.argmax(x, axis=1),
    "cumsum": lambda ops, x: ops.cumsum(x, axis=1),
    "top_k": lambda ops, x: ops.top_k(x, 5)[0],
    "softmax": lambda ops, x: ops.softmax(x),
    "take": lambda ops, x: ops.take(x, ops.arange(100), axis=1),
    "one_hot": lambda ops, x: ops.one_hot(ops.cast(100 * x[:, 0], "int32"), 100),
    "segment_sum": lambda ops, x: ops.segment_sum(x, ops.cast(10 * x[:, 0], "int32"), 10),
    "concatenate": lambda ops, x: ops.concatenate([x, x], axis=1),
    "pad": lambda ops, x: ops.pad(x, ((1, 1), (2, 2)), "reflect"),
    "vectorized_map": lambda ops, x: ops.vectorized_map(ops.sum, x),
    "extract_patches": lambda ops, x: ops.image.extract_patches(ops.reshape(x, (-1, 16, 16, 1)), 4),
})  # fmt: skip
def _(k, n, action):
    return functools.partial(action, k.ops, k.ops.convert_to_tensor(floats(n, 256)))


@feature("gradients", 4, "units", ("torch",), rows={
    name: name for name in ("check_gradients", "hessian", "per_sample_gradients", "saliency")
})  # fmt: skip
def _(k, n, name):
    import torch

    x, y = floats(32, 8), floats(32, 1)
    weights = [0.2 * floats(*shape, seed=i) - 0.1 for i, shape in enumerate([(8, n), (n,), (n, 1), (1,)])]
    if k.__name__ == OURS:
        model = seeded(k.Sequential([k.Input((8,)), k.layers.Dense(n, "tanh"), k.layers.Dense(1)]))
        call = functools.partial(getattr(k.gradients, name), model, x)
        if name == "check_gradients":
            return lambda: bool(call(y, loss="mse"))
        return call if name == "saliency" else lambda: call(y, loss="mse")
    x, y, *weights = map(torch.tensor, (x, y, *weights))

    def outputs(x, w):
        return torch.tanh(x @ w[0] + w[1]) @ w[2] + w[3]

    def loss(w, x=x, y=y):
        return (outputs(x, w) - y).square().mean()

    def flat_loss(flat):
        return loss(
            [p.view_as(w) for p, w in zip(flat.split([w.numel() for w in weights]), weights, strict=True)]
        )

    doubles = [part.double().requires_grad_() for part in (x, *weights)]
    return {
        "check_gradients": lambda: torch.autograd.gradcheck(lambda x, *w: loss(w, x), doubles),
        "hessian": lambda: torch.func.hessian(flat_loss)(torch.cat([w.flatten() for w in weights])),
        "per_sample_gradients": lambda: torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y),
        "saliency": lambda: torch.func.grad(lambda x: outputs(x, weights).sum())(x).abs(),
    }[name]


@feature("export", 2, "layers", (TORCH,), rows={"ONNX": "onnx", "torch": "torch"})
def _(k, n, form):
    import onnxruntime
    import torch

    model, x, path = seeded(chain(k, n)), floats(1, 8), "model.onnx" if form == "onnx" else "model.pt2"
    model(x)

    def run():
        model.export(path, format=form)
        if form == "torch":
            return torch.export.load(path).module()(torch.tensor(x))
        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: x})

    return run


@feature("migrate", 20, "layers", ("libcst",))
def beside_an_idle_pass(k, n):
    lines = [f"x{i + 1} = keras.layers.Dense(output_dim=8, init='he_normal')(x{i})\n" for i in range(n)]
    source = "".join(["import keras\n", "x0 = keras.Input((8,))\n", *lines])
    if k.__name__ != OURS:
        return lambda: (
            k.MetadataWrapper(k.parse_module(source)).visit(k.CSTTransformer()).code.count("Dense(")
        )

    def run(path=Path("old.py")):
        path.write_text(source)
        importlib.import_module("kerasish.migrate.command").run([path], False, None)
        return path.read_text().count("Dense(units=")

    return run


def plain(value):
    """Return a result as NumPy arrays, which also waits for a library that works in the background."""
    if isinstance(value, (list, tuple)) and value and not np.isscalar(value[0]):
        return [plain(part) for part in value]
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def agree(ours, theirs, tolerance):
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(
            map(functools.partial(agree, tolerance=tolerance), ours, theirs)
        )
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    if ours.dtype.kind != "f":
        return np.array_equal(ours.astype(str), theirs.astype(str)) or np.array_equal(ours, theirs)
    return ours.size == theirs.size and np.abs(ours - theirs).max() <= tolerance * max(
        1, np.abs(theirs).max()
    )


def measure(run, clock):
    """Return the best time of the calls that fit in a twentieth of a second, and the result."""
    result, times = plain(run()), []
    gc.freeze()  # Or a collection that walks a whole library would land on whichever row is running.
    while sum(times) < 0.05 and len(times) < 30:
        start = clock()
        plain(run())
        times.append(clock() - start)
    return min(times), result


def work(peer, rows, options):
    os.environ["KERAS_BACKEND"] = BACK_ENDS.get(peer, "")
    library, results = importlib.import_module("keras" if peer in BACK_ENDS else peer), {}
    clock = time.process_time if options.cpu else time.perf_counter
    for name, row in rows.items():
        sizes = (row.size * options.scale, 10 * row.size * options.scale)
        try:
            results[name] = [measure(row.job(library, n, *row.arguments), clock) for n in sizes]
        except Exception as error:
            print(f"{peer} failed on {name}: {error!r:.300}", file=sys.stderr)
    Path(f"{peer}.pickle").write_bytes(pickle.dumps(results))


def figures(values, factor=1):
    """Return the figures for the small and the large size, each to two digits or more."""
    return " / ".join(f"{v:,.{max(0, 1 - math.floor(math.log10(v)))}f}" for v in np.multiply(values, factor))


def report(rows, results, scale):
    """Print a line for each feature, then one for each group. Return whether anything went wrong."""
    groups, went_wrong = collections.defaultdict(list), False
    print("| Feature | Small size | kerasish, ms | Peer | Peer, ms | Peer / ours | Growth | Same result |")
    print("|---|---|--:|---|--:|--:|--:|---|")
    for name, row in rows.items():
        if not all(name in results[peer] for peer in (OURS, *row.peers)):
            print(f"| {name} | | | | | | | **failed** |")
            went_wrong = True
            continue
        peer = min(row.peers, key=lambda peer: math.prod(seconds for seconds, _ in results[peer][name]))
        (ours, our_results), (theirs, their_results) = (
            zip(*results[p][name], strict=True) for p in (OURS, peer)
        )
        ratios, growth = np.divide(theirs, ours), ours[1] / ours[0]
        is_same = agree(list(our_results), list(their_results), row.tolerance)
        went_wrong |= not is_same
        group, _, short_name = name.partition(": ")
        groups[group].append((ratios, growth, short_name))
        print(
            f"| {name} | {row.size * scale:,} {row.unit} | {figures(ours, 1000)} | {peer} | "
            f"{figures(theirs, 1000)} | {figures(ratios)} | {growth:.1f} | {'yes' if is_same else '**no**'} |"
        )
    print("\n| Group | Features | Peer / ours, geometric mean | Worst | Most growth |\n|---|--:|--:|---|--:|")
    for group, members in groups.items():
        ratios, growths, names = zip(*members, strict=True)
        means, least = np.exp(np.log(ratios).mean(0)), np.min(ratios, 1)
        worst = f"{figures([least.min()])}, {names[least.argmin()]}"
        print(f"| {group} | {len(members)} | {figures(means)} | {worst} | {max(growths):.0f} |")
    return went_wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="Parts of the names of the rows to run.")
    parser.add_argument("--cpu", action="store_true", help="CPU time on one core, for a busy machine.")
    parser.add_argument("--scale", type=int, default=1, help="Multiply every size by this.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = {name: row for name, row in FEATURES.items() if any(part in name for part in options.names)}
    if not rows:
        parser.error(f"no row has such a name. They are: {', '.join(FEATURES)}")
    if peer := options.worker:
        return work(peer, {name: row for name, row in rows.items() if peer in (OURS, *row.peers)}, options)
    if options.cpu:
        os.environ["OMP_NUM_THREADS"] = "1"
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # JAX and TensorFlow count the cores.
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for peer in dict.fromkeys([OURS, *(peer for row in rows.values() for peer in row.peers)]):
            command = [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--worker", peer]
            subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
            results[peer] = pickle.loads(Path(folder, f"{peer}.pickle").read_bytes())
    return report(rows, results, options.scale)


if __name__ == "__main__":
    sys.exit(main())
