"""Small mistakes all over the API get an error that names them."""

import numpy as np
import pytest
import torch

from kerasish import (
    Input,
    Model,
    Sequential,
    Variable,
    callbacks,
    config,
    initializers,
    layers,
    losses,
    metrics,
    models,
    ops,
    optimizers,
)

X = np.random.default_rng(0).random((8, 4), "float32")
Y = np.arange(8) % 2


def line(kind=Sequential, dtype=None, **options):
    model = kind([Input((4,), dtype=dtype), layers.Dense(1, bias_initializer=initializers.Constant(9))])
    model.compile(**{"optimizer": "sgd", "loss": "mse"} | options)
    return model


def two_outputs(**options):
    model = Model(x := Input((4,)), {"b": layers.Dense(1)(x), "a": layers.Dense(1)(x)})
    model.compile("sgd", **options)
    return model


def two_inputs(arrange=list):
    a, b = Input((4,), name="a"), Input((4,), name="b")
    return Model(arrange([a, b]), a - b)


def nested():
    return two_inputs(lambda pair: {"pair": pair})


def from_edited_config(edit):
    edit(config := two_inputs().get_config())
    return Model.from_config(config)


def calling(function):
    class Subclassed(Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return function(self, x)

    (model := Subclassed()).compile("sgd", "mse")
    return model


class Silent(Sequential):
    def test_step(self, data):
        pass


# Each mistake under a part of its message.
VALUE_ERRORS = {
    "one integer or 2 of them": lambda: layers.Conv2D(1, (1, 2, 3)),
    "floatx must be one of": lambda: config.set_floatx("int8"),
    "epsilon must not be negative": lambda: config.set_epsilon(-1),
    "but got 'NHWC'": lambda: config.set_image_data_format("NHWC"),
    "Unsupported dtype 'float33'": lambda: ops.cast(X, "float33"),
    "needs a `shape`": lambda: Variable("zeros"),
    r"shape \(3,\) got a value of shape \(2,\)": lambda: Variable([1.0, 2.0], shape=(3,)),
    r"assigned to it has shape \(1,\)": lambda: Variable([1.0, 2.0]).assign([1.0]),
    # Training
    "contradict each other": lambda: line(run_eagerly=True, jit_compile=True),
    "compiled without an optimizer": lambda: line(optimizer=None).fit(X, Y, verbose=0),
    "not both": lambda: line().fit(X, Y, validation_split=0.5, validation_data=(X, Y)),
    "not depend on any trainable": lambda: calling(lambda m, x: m.dense(x).detach()).train_on_batch(X, Y),
    "returned 2 outputs": lambda: calling(lambda m, x: [m.dense(x)] * (1 + m.training)).train_on_batch(X, Y),
    "cannot be joined": lambda: calling(lambda _, x: x @ x.T).predict(X, batch_size=3),
    "order of a list is ambiguous": lambda: two_outputs(loss="mse").fit(X, [Y, Y]),
    "Expected 2 losses": lambda: two_outputs(loss=["mse"] * 3).fit(X, {"a": Y, "b": Y}),
    "'b' has metrics": lambda: two_outputs(loss={"a": "mse"}, metrics={"b": "mae"}).fit(X, {"a": Y}),
    # Models
    r"inputs must be symbolic.*\['ndarray'\]": lambda: Model(X, X),
    "must all be different": lambda: Model([x := Input((2,)), x], x * 2),
    r"Missing \['b'\]": lambda: two_inputs().predict({"a": X}),
    "Unknown name 'pear'.*Did you mean 'pair'": lambda: nested().predict({"pear": [X, X]}),
    "Unknown name 'a'.*nested inputs": lambda: nested().predict({"pair": {"a": X, "b": X}}),
    "Expected 1 members of the nested inputs": lambda: nested().predict([X, X]),
    "takes float32, but got text": lambda: line().predict(np.full((1, 4), "a")),
    "takes text, but got numbers": lambda: Model(x := Input((4,), dtype="string"), x)(X),
    "int32, which cannot hold": lambda: line(dtype="int32").predict(X),
    "either a name or an index": lambda: line().get_layer(),
    "none at index 3": lambda: line().get_layer(index=3),
    "Input must come first": lambda: Sequential([layers.Dense(1), Input((3,))]),
    "needs layers and an input shape": lambda: Sequential().build((None, 3)),
    "has no graph": lambda: models.clone_model(calling(None), clone_function=lambda layer: layer),
    "two layers of the same name": lambda: from_edited_config(lambda c: c["layers"].append(c["layers"][0])),
    "layer 'a', which it does not hold": lambda: from_edited_config(lambda c: c["layers"].pop(0)),
    r"Expected \[layer, call, output\]": lambda: from_edited_config(lambda c: c.update(output_layers=3)),
    "call 4 of 'a'": lambda: from_edited_config(lambda c: c.update(output_layers=["a", 4, 0])),
    "'Minus' is not supported": lambda: from_edited_config(
        lambda c: c["layers"][2].update(class_name="Minus")
    ),
    # Files
    "has no weights yet": lambda: Sequential([layers.Dense(1)]).export("a.pt2", input_signature=Input((4,))),
    r"expects shape \(None, 4\)": lambda: line().export("a.pt2", input_signature=Input((5,))),
    "Sharded weights": lambda: line().load_weights("a.weights.json"),
    # Optimizers and callbacks
    "one unscaled gradient": lambda: optimizers.LossScaleOptimizer(optimizers.Newton()),
    "without loss scaling": lambda: optimizers.LossScaleOptimizer("sgd").set_weights([np.zeros(())] * 2),
    "LBFGS makes its own": lambda: optimizers.TorchOptimizer(torch.optim.LBFGS([Variable(1.0)]), clipnorm=1),
    "must name a folder": lambda: callbacks.BackupAndRestore(""),
    "must be one character": lambda: callbacks.CSVLogger("log.csv", separator="ab"),
    # Losses and metrics
    "A loss must be a name": lambda: line(loss=3),
    "one for each of 4 classes": lambda: losses.categorical_focal_crossentropy(*[np.eye(4)] * 2, [1, 2]),
    "'dice' expects probabilities": lambda: line(loss="dice").fit(X, Y),
    "A metric must be a name": lambda: line(metrics=[3]).fit(X, Y),
    "at least one number": lambda: metrics.Precision([]),
    "only with `multi_label=True`": lambda: metrics.AUC(num_labels=2),
    "2 `label_weights` for 4 outputs": lambda: metrics.AUC(label_weights=[1, 2])(X > 0.5, X),
    "classes from 0 to 1": lambda: metrics.IoU(2, [2]),
}
TYPE_ERRORS = {
    "An initializer must be": lambda: initializers.get(3),
    "Expected numbers": lambda: ops.convert_to_tensor(["a"]),
    "`test_step` must return a dict": lambda: line(Silent).evaluate(X, Y, verbose=0),
    "its layers as one list": lambda: Sequential(layers.Dense(1)),
    r"Did you mean `Flatten\(\)`": lambda: Sequential([layers.Flatten]),
    "`input_signature` holds Inputs": lambda: line().export("a.pt2", input_signature=[3]),
    "Only floats can be trained": lambda: optimizers.SGD().apply([torch.ones(1)], [torch.ones(1).long()]),
    "must be a function of the epoch": lambda: callbacks.LearningRateScheduler(0.1),
    "`monitor` must be one name": lambda: callbacks.EarlyStopping(["loss"]),
}
OTHER_ERRORS = [
    (IndexError, "no layer to remove", lambda: Sequential().pop()),
    (IsADirectoryError, "is a folder", lambda: models.load_model(".")),
    (RuntimeError, "belongs to a running `fit`", lambda: line().save_backup("a.backup")),
]
CASES = [
    *((ValueError, *case) for case in VALUE_ERRORS.items()),
    *((TypeError, *case) for case in TYPE_ERRORS.items()),
    *OTHER_ERRORS,
]


@pytest.mark.parametrize("error, message, mistake", CASES, ids=[case[1] for case in CASES])
def test_the_error_names_the_mistake(error, message, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        mistake()
