"""Time one workload on one library, in this process, and print the figures as JSON. `run.py` calls this."""

import importlib
import itertools
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import workloads

EPOCHS = 4
WARM = "warm"
# Peer: (module, Keras's back end, further arguments to `compile`).
KERAS_LIKE = {
    "kerasish": ("kerasish", "", {}),
    "keras torch": ("keras", "torch", {}),
    "keras tf": ("keras", "tensorflow", {}),
    "keras jax": ("keras", "jax", {}),
    "keras jax x32": ("keras", "jax", {"steps_per_execution": 32}),
}
# Peer: arguments to `plain_torch.epochs`.
TORCH_LOOPS = {
    "torch loop": {},
    "torch tuned": {"is_tuned": True},
    "torch compile": {"is_tuned": True, "compile_mode": "reduce-overhead"},
}
SCIKIT_LEARN = {
    "seed": {
        "hidden_layer_sizes": [32],
        "activation": "logistic",
        "solver": "sgd",
        "momentum": 0,
        "learning_rate_init": 0.01,
    },
    "tabular": {"hidden_layer_sizes": [64, 64]},
}


def median_seconds(function, repeats):
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def train(library, model, workload, x, y, end_epoch):
    """Run the epochs through the workload's interface."""
    size, hooks = workload.batch_size, library.callbacks
    callbacks = [hooks.LambdaCallback(on_epoch_end=lambda epoch, logs: end_epoch(logs["loss"]))]
    options = {"x": x, "y": y, "batch_size": size}
    if workload.interface in ("train_on_batch", "call"):
        for _ in range(EPOCHS):
            for start in range(0, len(x), size):
                if workload.interface == "call":
                    loss = float(model(x[start : start + size]).shape[0]) * math.nan
                else:
                    loss = model.train_on_batch(x[start : start + size], y[start : start + size])[0]
            end_epoch(loss)
        return
    if workload.interface == "validated":
        options["validation_data"] = x[:4000], y[:4000]
        callbacks = [
            hooks.EarlyStopping(patience=9, restore_best_weights=True),
            hooks.ReduceLROnPlateau(),
            *callbacks,
        ]
    if workload.interface == "watched":
        seen = []
        callbacks.append(
            hooks.LambdaCallback(on_train_batch_end=lambda step, logs: seen.append(float(logs["loss"])))
        )
    if workload.interface == "loader":
        import torch

        rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
        options = {"x": torch.utils.data.DataLoader(rows, size, shuffle=True)}
    model.fit(**options, epochs=EPOCHS, callbacks=callbacks, verbose=0)


def require_gpu(library):
    """Refuse to time a back end that was installed without CUDA, and would quietly use the CPU."""
    backend = library.config.backend()
    if backend == "jax":
        has_gpu = importlib.import_module("jax").default_backend() == "gpu"
    elif backend == "tensorflow":
        has_gpu = importlib.import_module("tensorflow").config.list_physical_devices("GPU")
    else:
        has_gpu = importlib.import_module("torch").cuda.is_available()
    if not has_gpu:
        raise SystemExit(f"{backend} sees no CUDA GPU.")


def keras_like(peer, workload, x, y, end_epoch, device):
    module, os.environ["KERAS_BACKEND"], options = KERAS_LIKE[peer]
    library = importlib.import_module(module)
    if device == "cuda":
        require_gpu(library)
    library.utils.set_random_seed(0)
    library.mixed_precision.set_global_policy(workload.policy)
    inputs = library.Input(x.shape[1:], dtype=str(x.dtype))
    model = library.Model(inputs, workload.build(library.layers, inputs))
    loss = "binary_crossentropy" if y.ndim == 2 else "sparse_categorical_crossentropy"
    model.compile(workload.optimizer, loss, metrics=["accuracy"], **options)
    train(library, model, workload, x, y, end_epoch)
    memory = peak_megabytes()
    if workload in workloads.WIDTH.values() or device == "cuda":
        return {"memory": memory}
    return {
        "memory": memory,
        "predict one": median_seconds(lambda: model.predict(x[:1], verbose=0), 30),
        "predict": median_seconds(lambda: model.predict(x, verbose=0), 3),
        "evaluate": median_seconds(lambda: model.evaluate(x, y, verbose=0), 3),
    }


def scikit_learn(name, workload, x, y):
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier(alpha=0, batch_size=workload.batch_size, random_state=0, **SCIKIT_LEARN[name])
    while True:
        yield model.partial_fit(x, y.ravel(), classes=np.unique(y)).loss_


def peak_megabytes():
    # Not `ru_maxrss`, which a process inherits from the one that started it.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def main(peer, name, folder, device):
    workload, (x, y) = workloads.ALL[name], (np.load(f"{folder}/{name} {part}.npy") for part in "xy")
    marks, losses = [time.perf_counter()], []

    def end_epoch(loss):
        losses.append(float(loss))
        if device == "cuda" and len(losses) == 1:  # Wait until the GPU is free.
            print(WARM, flush=True)
            sys.stdin.read()
        marks.append(time.perf_counter())

    if peer in KERAS_LIKE:
        figures = keras_like(peer, workload, x, y, end_epoch, device)
    else:
        if peer in TORCH_LOOPS:
            loop = importlib.import_module("plain_torch")
            epochs = loop.epochs(name, workload, x, y, device, **TORCH_LOOPS[peer])
        else:
            epochs = scikit_learn(name, workload, x, y)
        for loss in itertools.islice(epochs, EPOCHS):
            end_epoch(loss)
        figures = {"memory": peak_megabytes()}
    first, *warm = np.diff(marks)
    step = statistics.median(warm) / math.ceil(len(x) / workload.batch_size)
    print(json.dumps({"step": step, "first epoch": first, "loss": losses[-1], **figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
