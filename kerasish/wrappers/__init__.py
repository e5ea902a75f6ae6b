"""Models as scikit-learn estimators. scikit-learn is imported when one of them is first named."""

from typing import Any

from kerasish.core import arguments

__all__ = ["SKLearnClassifier", "SKLearnRegressor", "SKLearnTransformer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    arguments.import_extra("sklearn", "sklearn")
    from kerasish.wrappers import estimators

    return getattr(estimators, name)
