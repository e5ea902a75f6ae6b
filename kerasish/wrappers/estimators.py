"""A classifier, a regressor and a transformer around a model."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from kerasish.core import tree
from kerasish.losses import Loss
from kerasish.models import Model

_FEATURES: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True}
# The weights that a wrapper has trained, by id.
_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Estimator(BaseEstimator):
    """What the three wrappers share.

    Args:
        model: A function `model(X=..., y=..., **model_kwargs)` that returns a compiled model, or a compiled
            model, of which each `fit` trains a copy.
        warm_start: Whether `fit` goes on from earlier training: its own, or that of a ready model.
        model_kwargs: Keywords for that function. A search can vary one as `model_kwargs__<name>`.
        fit_kwargs: Keywords for `Model.fit`. A search can vary one as `fit_kwargs__<name>`.

    Attributes:
        model_: The trained model.
        history_: What its last `fit` returned.
    """

    __metadata_request__fit = {"sample_weight": None}

    def __init__(
        self,
        model: Model | Callable[..., Model],
        warm_start: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        fit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.warm_start = warm_start
        self.model_kwargs = model_kwargs
        self.fit_kwargs = fit_kwargs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or single keywords as `model_kwargs__<name>` and `fit_kwargs__<name>`."""
        nested = [key for key in params if key.startswith(("model_kwargs__", "fit_kwargs__"))]
        super().set_params(**{key: value for key, value in params.items() if key not in nested})
        for key in nested:
            table, _, name = key.partition("__")
            setattr(self, table, {**(getattr(self, table) or {}), name: params[key]})
        return self

    @property
    def _goes_on(self) -> bool:
        return self.warm_start and hasattr(self, "model_")

    def _model_for(self, X: Any, y: np.ndarray) -> Model:
        if self._goes_on:
            return self.model_
        if isinstance(self.model, Model):
            if self.model_kwargs:
                raise ValueError("`model_kwargs` needs a function as `model`, but got a ready model.")
            optimizer = self.model.optimizer
            has_stepped = optimizer is not None and int(optimizer.iterations) > 0
            has_learnt = self.model.history is not None or has_stepped
            model = copy.deepcopy(self.model)
        else:
            model = self.model(X=X, y=y, **(self.model_kwargs or {}))
            has_learnt = isinstance(model, Model) and any(id(w) in _trained for w in model.trainable_weights)
        if not (isinstance(model, Model) and model.compiled):
            raise ValueError(f"`model` must be a compiled model or return one, but got {model!r:.80}.")
        if has_learnt and not self.warm_start:
            raise ValueError(
                f"Model '{model.name}' is already trained, so it may have seen the rows that it will be scored "
                "on. To start afresh, pass a function that makes a new model with new layers. To go on from "
                "these weights, pass `warm_start=True`."
            )
        return model

    def _train(self, model: Model, X: Any, y: np.ndarray, options: dict[str, Any]) -> Self:
        if isinstance(held_out := options.get("validation_data"), (tuple, list)):
            # The model sees no column names, so they are compared here.
            rows = validate_data(self, held_out[0], reset=False, **_FEATURES)
            options["validation_data"] = (rows, *held_out[1:])
        self.history_ = model.fit(X, y, **options)
        _trained.update({id(weight): weight for weight in model.trainable_weights})
        self.model_: Model = model
        return self

    def _options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**(self.fit_kwargs or {}), **kwargs}

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        outputs = self.model_.predict(validate_data(self, X, reset=False, **_FEATURES), verbose=0)
        return _only(outputs)


def _only(parts: tree.Tree) -> Any:
    if len(leaves := tree.flatten(parts)) != 1:
        raise ValueError(f"A wrapped model must have one output and one loss, but has {len(leaves)}.")
    return leaves[0]


def _loss_of(model: Model) -> Loss | None:
    return _only(model.kerasish_trainer.step.objective.losses)


def _columns(y: np.ndarray) -> np.ndarray:
    return y[:, None] if y.ndim == 1 else y


class SKLearnClassifier(ClassifierMixin, Estimator):
    """Predicts labels of any kind. `Estimator` lists the arguments.

    The function that makes the model sees one-hot `y`. The model has a unit for each class, or one for two
    classes, and is trained on class numbers if its loss takes those.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags

    def fit(self, X: Any, y: Any, **kwargs: Any) -> Self:
        """Train. Keywords go to `Model.fit`; `class_weight` and `validation_data` use the labels of `y`."""
        X, y = validate_data(self, X, y, reset=not self._goes_on, **_FEATURES)
        check_classification_targets(y)
        if not self._goes_on:
            self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("A classifier needs two classes or more, but `y` holds only one class.")
        one_hot = self._one_hot(self._numbers(y))
        model = self._model_for(X, one_hot)
        units = np.size(_only(model.predict_on_batch(X[:1])))
        if units != len(self.classes_) and (units, len(self.classes_)) != (1, 2):
            raise ValueError(
                f"`y` holds {len(self.classes_)} classes, but the model has {units} output units."
            )

        def encoded(labels: Any) -> np.ndarray:
            numbers = self._numbers(labels)
            if getattr(_loss_of(model), "target_kind", None) == "sparse":
                return numbers
            return self._one_hot(numbers)[:, -units:]

        options = self._options(kwargs)
        if weights := options.get("class_weight"):
            numbers = self._numbers(list(weights)).tolist()
            options["class_weight"] = dict(zip(numbers, weights.values(), strict=True))
        if isinstance(held_out := options.get("validation_data"), (tuple, list)):
            options["validation_data"] = (held_out[0], encoded(held_out[1]), *held_out[2:])
        return self._train(model, X, encoded(y), options)

    def _numbers(self, labels: Any) -> np.ndarray:
        labels = np.ravel(labels)
        if not (is_known := np.isin(labels, self.classes_)).all():
            raise ValueError(f"The label {labels[~is_known][0]} is not among the classes {self.classes_}.")
        return np.searchsorted(self.classes_, labels)

    def _one_hot(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers[:, None] == np.arange(len(self.classes_))).astype("float32")

    def _gives_logits(self) -> bool:
        return bool(getattr(_loss_of(self.model_), "from_logits", False))

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the model's outputs, or for two classes one number that is positive for the second."""
        scores = _columns(self._outputs(X)).astype(float)
        if scores.shape[1] == 1:
            return scores[:, 0] - (0 if self._gives_logits() else 0.5)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the label with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a column of probabilities for each of `classes_`."""
        scores = _columns(self._outputs(X)).astype(float)
        if self._gives_logits():
            scores = expit(scores) if scores.shape[1] == 1 else softmax(scores, 1)
        elif scores.min() < 0 or scores.max() > 1:
            raise ValueError(
                "The model's outputs are not probabilities. End it with a softmax or a sigmoid, give its loss "
                "`from_logits=True`, or use `decision_function`."
            )
        return np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores / scores.sum(1)[:, None]


class SKLearnRegressor(RegressorMixin, Estimator):
    """Predicts one number or several. The model sees `y` as columns. `Estimator` lists the arguments."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, **kwargs: Any) -> Self:
        """Train. Keywords go to `Model.fit`."""
        X, y = validate_data(
            self, X, y, reset=not self._goes_on, multi_output=True, y_numeric=True, **_FEATURES
        )
        self._target_shape = y.shape[1:]
        return self._train(self._model_for(X, _columns(y)), X, _columns(y), self._options(kwargs))

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions that are shaped like the `y` of `fit`."""
        outputs = self._outputs(X)
        return outputs.reshape(len(outputs), *self._target_shape).astype(float)


class SKLearnTransformer(TransformerMixin, Estimator):
    """Transforms rows into a model's outputs. `Estimator` lists the arguments."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None, **kwargs: Any) -> Self:
        """Train towards `y`, or without it towards `X` itself. Keywords go to `Model.fit`."""
        checks = _FEATURES | {"reset": not self._goes_on}
        if y is None:
            X = y = validate_data(self, X, **checks)
        else:
            X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **checks)
        return self._train(self._model_for(X, _columns(y)), X, _columns(y), self._options(kwargs))

    def transform(self, X: Any) -> np.ndarray:
        """Internal. Return the model's outputs."""
        return self._outputs(X)
