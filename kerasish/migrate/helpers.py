"""What takes more than an expression to translate. `migrate` copies each into the programs that need it."""

# mypy: ignore-errors
# The code is as untyped as the programs that it goes into.

import inspect
import os

import numpy
import sklearn.base

import kerasish


def classes_of(probabilities):
    """The likeliest class of each row, or 0 and 1 for a single output."""
    if probabilities.shape[-1] > 1:
        return probabilities.argmax(axis=-1)
    return (probabilities > 0.5).astype("int32")


def with_ending(path, ending):
    """A name to save under: it must end in ".keras" for a model, and in ".weights.h5" for weights."""
    path = os.fspath(path)
    return path if path.endswith(ending) else path.removesuffix(".h5") + ending


def with_folder(path):
    """The same name, once its folder exists."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return path


def saved_file(path, endings=(".keras", ".weights.h5")):
    """The file that was last saved under this name with today's ending, or else the name itself."""
    names = [with_ending(path, ending) for ending in endings]
    return max(filter(os.path.isfile, names), key=os.path.getmtime, default=path)


def reset_states(owner):
    """Reset a metric, a recurrent layer, or every recurrent layer of a model."""
    for part in owner.modules() if isinstance(owner, kerasish.Model) else [owner]:
        if hasattr(part, "reset_state"):
            part.reset_state()


def slice_rows(arrays, start=None, stop=None):
    """The same rows of an array, or of each in a list: a range, or those listed in `start`."""
    rows = start if hasattr(start, "__len__") else slice(start, stop)
    return [array[rows] for array in arrays] if isinstance(arrays, list) else arrays[rows]


def merged_models(models, merge, **options):
    """One model that takes the inputs of all, and merges their outputs."""
    inputs = [tensor for model in models for tensor in model.inputs]
    return kerasish.Model(inputs, merge([model.output for model in models], **options))


@kerasish.saving.register_keras_serializable("migrated")
class AddLoss(kerasish.Layer):
    """Passes its first input on, and adds the mean of the second to the training loss."""

    supports_masking = True

    def call(self, inputs, loss):
        self.add_loss(kerasish.ops.mean(loss))
        return inputs


def with_loss(model, loss):
    """The same model, with a symbolic tensor added to its training loss."""
    first, *others = kerasish.core.tree.flatten(model.output)
    outputs = kerasish.core.tree.pack_as(model.output, [AddLoss()(first, loss), *others])
    return kerasish.Model(model.input, outputs, name=model.name)


def watched(tensor):
    """Make a layer's symbolic output keep, as `latest`, its value for the batch at hand."""
    layer = tensor.node.operation

    def keep(layer, inputs, output):
        tensor.latest = output

    tensor.latest = kerasish.ops.zeros([size or 1 for size in tensor.shape])
    layer.register_forward_hook(keep)
    return tensor


class BuiltEstimator(sklearn.base.BaseEstimator):
    """A scikit-learn estimator whose keywords go to `build_fn` and to the model's `fit`."""

    def __init__(self, build_fn, **sk_params):
        self.build_fn, self.sk_params = build_fn, sk_params

    def get_params(self, deep=True):
        return {"build_fn": self.build_fn, **self.sk_params}

    def set_params(self, **params):
        self.build_fn = params.pop("build_fn", self.build_fn)
        self.sk_params = self.sk_params | params
        return self

    def params_of(self, function):
        names = inspect.signature(function).parameters
        return {name: value for name, value in self.sk_params.items() if name in names}

    def fit(self, x, y, **options):
        building, fitting = self.params_of(self.build_fn), self.params_of(kerasish.Model.fit)
        if unknown := self.sk_params.keys() - building.keys() - fitting.keys():
            raise ValueError(f"Neither `build_fn` nor `fit` takes {sorted(unknown)}.")
        self.model = self.model_ = self.build_fn(**building)
        return self.model.fit(x, self.targets(numpy.asarray(y)), **(fitting | options))

    def targets(self, y):
        return y

    def outputs(self, x, **options):
        return self.model.predict(x, **(self.params_of(kerasish.Model.predict) | options))


class KerasClassifier(sklearn.base.ClassifierMixin, BuiltEstimator):
    """Takes labels or one-hot rows, predicts labels, and scores by accuracy."""

    def targets(self, y):
        if y.ndim == 2 and y.shape[1] > 1:
            self.classes_ = numpy.arange(y.shape[1])
            return y
        self.classes_, y = numpy.unique(y.ravel(), return_inverse=True)
        is_one_hot = kerasish.losses.as_loss(self.model.loss).target_kind == "categorical"
        return kerasish.utils.to_categorical(y) if is_one_hot else y

    def predict(self, x, **options):
        return self.classes_[classes_of(self.outputs(x, **options))]

    def predict_proba(self, x, **options):
        outputs = self.outputs(x, **options)
        return numpy.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def score(self, x, y):
        y = numpy.asarray(y).reshape(len(y), -1)
        if y.shape[1] > 1 and (y.sum(axis=1) != 1).any():  # Several labels a row.
            return numpy.mean((self.outputs(x) > 0.5) == y)
        return numpy.mean(self.predict(x).ravel() == (y.argmax(axis=1) if y.shape[1] > 1 else y.ravel()))


class KerasRegressor(sklearn.base.RegressorMixin, BuiltEstimator):
    """Scores by the negative of the model's loss."""

    def predict(self, x, **options):
        outputs = self.outputs(x, **options)
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def score(self, x, y):
        return -self.model.evaluate(x, y, return_dict=True, **self.params_of(self.model.evaluate))["loss"]
