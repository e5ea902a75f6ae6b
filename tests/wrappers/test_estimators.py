import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import kerasish
from kerasish import layers, losses
from kerasish.wrappers import SKLearnClassifier, SKLearnRegressor, SKLearnTransformer

X = np.random.default_rng(0).normal(size=(90, 2))
LABELS = np.array(["low", "middle", "high"])[np.digitize(X[:, 0], [-0.5, 0.5])]
QUIET = {"verbose": 0, "epochs": 30}


def linear(X, y, loss="mse", activation=None, units=None, rate=0.1):
    kerasish.utils.set_random_seed(0)
    model = kerasish.Sequential([layers.Dense(units or y.shape[1], activation)])
    model.compile(kerasish.optimizers.Adam(rate), loss, run_eagerly=True)
    return model


SOFTMAX = {"loss": "categorical_crossentropy", "activation": "softmax"}


def checks_of(*estimators):
    """scikit-learn's own names for these hold addresses, which differ between test processes."""
    return [
        pytest.param(
            instance, check, id=f"{type(instance).__name__}-{getattr(check, 'func', check).__name__}"
        )
        for estimator in estimators
        for instance, check in estimator_checks_generator(estimator, legacy=True)
    ]


@pytest.mark.parametrize(
    ("estimator", "check"),
    checks_of(
        SKLearnClassifier(linear, model_kwargs=SOFTMAX, fit_kwargs={"verbose": 0, "epochs": 12}),
        SKLearnRegressor(linear, fit_kwargs={"verbose": 0}),
        SKLearnTransformer(linear, fit_kwargs={"verbose": 0}),
    ),
)
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), SKLearnClassifier(linear, model_kwargs=SOFTMAX, fit_kwargs=QUIET)
    )
    grid = {
        "sklearnclassifier__model_kwargs__rate": [1e-6, 0.2],
        "sklearnclassifier__fit_kwargs__epochs": [20],
    }
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    search.fit(1000 * X + 5000, LABELS)
    assert search.best_params_["sklearnclassifier__model_kwargs__rate"] == 0.2
    assert len(search.best_estimator_[-1].history_.epoch) == 20 and QUIET["epochs"] == 30
    assert np.mean(search.predict(1000 * X + 5000) == LABELS) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "binary_crossentropy", "activation": "sigmoid", "units": 1},
        {"loss": losses.BinaryCrossentropy(from_logits=True), "units": 1},
        {"loss": losses.SparseCategoricalCrossentropy(from_logits=True)},
        SOFTMAX,
    ],
)
def test_each_way_to_end_a_classifier(options):
    y = np.where(X[:, 0] > 0, 7, 3)
    classifier = SKLearnClassifier(linear, model_kwargs=options, fit_kwargs=QUIET)
    classifier.fit(X, y, validation_data=(X, y), class_weight={3: 1, 7: 1.1})
    probabilities = classifier.predict_proba(X)
    assert classifier.score(X, y) > 0.9
    np.testing.assert_array_equal(classifier.classes_[probabilities.argmax(1)], classifier.predict(X))
    log_loss = -np.log(probabilities[np.arange(90), (y == 7) * 1]).mean()
    assert classifier.history_.history["val_loss"][-1] == pytest.approx(log_loss, rel=1e-3)


def test_a_ready_model_is_copied_and_a_warm_start_goes_on():
    model = linear(X, X[:, :1])
    regressor = SKLearnRegressor(model, fit_kwargs=QUIET)
    assert cross_val_score(regressor, X, X[:, 0], cv=2).min() > 0.99
    assert not model.built
    assert int(regressor.fit(X, X[:, 0]).fit(X, X[:, 0]).model_.optimizer.iterations) == 90
    assert int(regressor.set_params(warm_start=True).fit(X, X[:, 0]).model_.optimizer.iterations) == 180


def test_earlier_training_does_not_leak_into_a_fold():
    trained, shared = linear(X, X[:, :1]), linear(X, X[:, :1])
    trained.fit(X, X[:, 0], verbose=0)
    trained.compile("sgd", "mse")
    for model in (trained, lambda X, y: shared):
        regressor = SKLearnRegressor(model, fit_kwargs={"verbose": 0})
        with pytest.raises(ValueError, match="already trained.*warm_start=True"):
            cross_val_score(regressor, X, X[:, 0], cv=2, error_score="raise")
    tuned = SKLearnRegressor(trained, warm_start=True).fit(X, X[:, 0], epochs=0, verbose=0)
    np.testing.assert_array_equal(tuned.predict(X), trained.predict(X)[:, 0])


def test_validation_columns_in_another_order_are_refused():
    frame, y = pd.DataFrame(X, columns=["a", "b"]), X[:, 0]
    with pytest.raises(ValueError, match="same order"):
        SKLearnRegressor(linear).fit(frame, y, validation_data=(frame[["b", "a"]], y), verbose=0)


def test_sample_weights_are_routed():
    y, weights = np.where(X[:, 1] > 0, X[:, 0], 50), (X[:, 1] > 0) * 1.0
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = SKLearnRegressor(linear, fit_kwargs=QUIET).set_fit_request(sample_weight=True)
        fitted = make_pipeline(regressor).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(fitted.predict(X), X[:, 0], atol=0.2)


def test_mistakes():
    with pytest.raises(ValueError, match="3 classes, but the model has 2"):
        SKLearnClassifier(linear, model_kwargs={"units": 2}).fit(X, LABELS)
    with pytest.raises(ValueError, match="compiled"):
        SKLearnRegressor(kerasish.Sequential([layers.Dense(1)])).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="not probabilities"):
        SKLearnClassifier(linear).fit(X, LABELS, verbose=0).predict_proba(10 * X)
