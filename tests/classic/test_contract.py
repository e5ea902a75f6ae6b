"""What every classic network promises."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import kerasish
from kerasish import classic
from kerasish.callbacks import (
    BackupAndRestore,
    History,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
)
from kerasish.core import registry
from tests.classic.contract import all_cases, assert_same_weights

CASES = all_cases()
pytestmark = pytest.mark.filterwarnings("ignore:.*(did not converge|are not stable)")


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


every, every_learner = over(CASES), over([case for case in CASES if case.learns])


def assert_same(first, second, case):
    assert_same_weights(first, second)
    x = case.arrays()[0]
    np.testing.assert_array_equal(first.predict(x), second.predict(x), strict=True)


def test_every_network_is_registered_and_has_a_case():
    exported = {
        member
        for member in vars(classic).values()
        if isinstance(member, type) and issubclass(member, classic.Network) and member is not classic.Network
    }
    assert exported == set(registry.members("classic")) == {type(case.make()) for case in CASES}


@every_learner
def test_fit_reports_to_history_callbacks_and_stdout(case, capsys):
    network, heard = case.make(), []
    listener = LambdaCallback(
        on_epoch_end=lambda epoch, logs: heard.append(dict(logs)),
        on_train_end=lambda logs: heard.append("end"),
    )
    history = network.fit(*case.arrays(), epochs=2, callbacks=[listener])
    assert isinstance(history, History) and network.history is history and history.history
    assert heard == [*({key: v[at] for key, v in history.history.items()} for at in history.epoch), "end"]
    assert all(type(v) in (int, float) and np.isfinite(v) for vs in history.history.values() for v in vs)
    assert capsys.readouterr().out.count("Epoch ") == len(history.epoch) > 0
    case.fitted()
    assert capsys.readouterr().out == ""


@every_learner
@pytest.mark.filterwarnings("ignore:Training stopped at machine")
def test_a_callback_stops_training(case):
    network = case.make()
    stop = LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(network, "stop_training", True))
    assert network.fit(*case.arrays(), epochs=5, verbose=0, callbacks=[stop]).epoch == [0]


@every_learner
def test_one_seed_gives_one_result(case):
    assert_same(case.fitted(), case.fitted(), case)


@every_learner
def test_data_is_neither_changed_nor_kept(case):
    x, y = case.arrays()
    x = x.astype("float32")
    network, original = case.make(), x.copy()
    network.fit(x, y, epochs=2, verbose=0)
    before, answer = copy.deepcopy(network), network.predict(x)
    assert isinstance(answer, np.ndarray) and len(answer) == len(x) and not np.shares_memory(answer, x)
    np.testing.assert_array_equal(x, original)
    x[:] = 0
    assert_same_weights(network, before)


@every
def test_calling_the_module_is_predict(case):
    network, x = case.fitted(), case.arrays()[0]
    outputs = network(torch.as_tensor(x)).detach().numpy()
    if network.targets == "labels":
        outputs = np.array(network.classes)[outputs]
    np.testing.assert_array_equal(outputs, network.predict(x))


@every_learner
def test_every_kind_of_input_gives_the_same_network(case):
    reference, (x, y) = case.fitted(), case.arrays()
    forms = [(x.tolist(), y), (torch.as_tensor(x), y)]
    if y is None or y.dtype.kind != "U":
        dataset = TensorDataset(*(torch.as_tensor(part) for part in (x, y) if part is not None))
        forms += [(dataset, None), (DataLoader(dataset, 5), None), (iter(DataLoader(dataset, 5)), None)]
    for form in forms:
        network = case.make(seed=1)
        network.fit(*form, epochs=2, verbose=0)
        assert_same(network, reference, case)


@over([case for case in CASES if case.learns and case.arrays()[0].ndim == 2])
def test_columns_are_matched_by_name_even_after_loading(case, tmp_path):
    x, y = case.arrays()
    frame, network = pd.DataFrame(x).add_prefix("c"), case.make()
    network.fit(frame, y, verbose=0)
    network.save(tmp_path / "net.keras")
    loaded = kerasish.saving.load_model(tmp_path / "net.keras")
    np.testing.assert_array_equal(loaded.predict(frame.iloc[:, ::-1]), network.predict(x))
    assert torch.equal(loaded(frame.iloc[:, ::-1]), network(x))
    with pytest.raises(ValueError, match=r"lacks \['c0'\] and adds \['other'\]"):
        loaded.predict(frame.rename(columns={"c0": "other"}))


@every_learner
def test_bad_data_is_refused_and_changes_nothing(case):
    network, (x, y) = case.fitted(), case.arrays()
    before, spoilt = copy.deepcopy(network), x.astype(float)
    spoilt[2] = np.nan
    with pytest.raises(ValueError, match="The training data has NaN in x at row 2"):
        network.fit(spoilt, y, verbose=0)
    with pytest.raises(ValueError, match="The data has NaN in x at row 2"):
        network.predict(spoilt)
    wider = np.concatenate([x.reshape(len(x), -1) if x.ndim == 1 else x] * 2, axis=-1)
    for call in (lambda: network.fit(wider, y, verbose=0), lambda: network.predict(wider)):
        with pytest.raises(ValueError, match="shape"):
            call()
    with pytest.raises(ValueError, match="no data"):
        network.fit(x[:0], None if y is None else y[:0], verbose=0)
    if network.targets != "none" and y is not None:
        with pytest.raises(ValueError, match="same number of rows"):
            network.fit(x, y[1:], verbose=0)
    with pytest.raises(ValueError, match="`y`"):
        network.fit(x, x if y is None else None, verbose=0)
    network.trainable = False
    with pytest.raises(ValueError, match="frozen"):
        network.fit(x, y, verbose=0)
    assert_same(network, before, case)


@every
def test_an_unbuilt_network_says_so(case):
    network, x = case.make(), case.arrays()[0]
    if network.built:
        assert len(network.predict(x)) == len(x)
    else:
        with pytest.raises(RuntimeError, match="Call `fit` first"):
            network.predict(x)


@every_learner
def test_incremental_training(case):
    (x, y), whole, halves = case.arrays(), *(case.make(seed=1, dtype="float64") for _ in range(2))
    if not whole.incremental:
        with pytest.raises(TypeError, match="at once"):
            whole.partial_fit(x, y)
        return
    assert whole.partial_fit(x, y)
    for rows in (slice(len(x) // 2), slice(len(x) // 2, None)):
        halves.partial_fit(x[rows], None if y is None else y[rows])
    if case.additive:
        assert_same_weights(halves, whole, 1e-9)


@every_learner
def test_config_makes_an_equal_network(case):
    network = case.make(seed=1)
    twin = registry.deserialize(json.loads(json.dumps(registry.serialize(network))))
    assert twin.get_config() == network.get_config()
    twin.fit(*case.arrays(), epochs=2, verbose=0)
    assert_same(twin, case.fitted(), case)


@every_learner
def test_a_loaded_network_goes_on_exactly(case, tmp_path):
    network, path = case.make(seed=1, dtype="float64"), tmp_path / "net.keras"
    network.fit(*case.arrays(), epochs=2, verbose=0, callbacks=[ModelCheckpoint(tmp_path / "epoch.keras")])
    assert type(kerasish.saving.load_model(tmp_path / "epoch.keras")) is type(network)
    network.save(path)
    loaded = kerasish.saving.load_model(path)
    assert loaded.get_config() == network.get_config()
    assert_same(loaded, network, case)
    for one in (network, loaded):
        one.fit(*case.arrays(1), verbose=0)
    assert_same(loaded, network, case)


@every_learner
@pytest.mark.parametrize("seed", [1, None])
def test_an_interrupted_fit_resumes_exactly(case, seed, tmp_path):
    def fit(torch_seed, *callbacks):
        torch.manual_seed(torch_seed)
        network = case.make(seed=seed)
        schedule = network.optimizer and LearningRateScheduler(lambda epoch, rate: rate / 2)
        network.fit(*case.arrays(), epochs=3, verbose=0, callbacks=[schedule, *callbacks])
        return network

    def interrupt(epoch, logs):
        if epoch == len(whole.history.epoch) // 2:
            raise KeyboardInterrupt

    whole, crash, begun = fit(0), LambdaCallback(on_epoch_end=interrupt), []
    crash.order = BackupAndRestore.order + 1
    with pytest.raises(KeyboardInterrupt):
        fit(0, BackupAndRestore(tmp_path), crash)
    resumed = fit(
        5, BackupAndRestore(tmp_path), LambdaCallback(on_epoch_begin=lambda epoch, _: begun.append(epoch))
    )
    assert_same(resumed, whole, case)
    assert resumed.history.history == whole.history.history and 0 not in begun
    assert list(tmp_path.iterdir()) == []


@every
def test_summary_lists_the_settings_and_every_weight(case):
    network, lines, early = case.fitted(name="net"), [], []
    network.summary(print_fn=lines.append)
    assert lines[0] == f'{type(network).__name__}: "net"' and "seed=1" in " ".join(lines)
    rows = lines[-4 - len(network.weights) : -4]
    assert sorted(int(row.split()[-1].replace(",", "")) for row in rows) == sorted(
        map(torch.numel, network.weights)
    )
    assert lines[-3].startswith(f"Total params: {network.count_params():,} ")
    case.make(name="net").summary(40, early.append)
    assert max(map(len, early)) <= 40 and ("no weights yet" in " ".join(early)) == case.learns


@every_learner
def test_weights_go_into_a_new_or_a_trained_twin(case, tmp_path):
    network, path = case.fitted(), tmp_path / "net.weights.h5"
    network.save_weights(path)
    for load in (
        lambda twin: twin.load_weights(path),
        lambda twin: twin.load_state_dict(network.state_dict()),
    ):
        trained = case.fitted(seed=2)
        trained.fit(*case.arrays(1), verbose=0)
        for twin in (case.make(seed=2), trained):
            load(twin)
            assert_same(twin, network, case)


@every_learner
def test_copies_are_equal_and_independent(case):
    network = case.fitted()
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert_same(twin, network, case)
        twin.fit(*case.arrays(1), verbose=0)
    assert_same(network, case.fitted(), case)


@every_learner
def test_the_type_holds_before_and_after_the_build(case):
    early = case.make().double()
    for network in (early, case.fitted().double()):
        network.fit(*case.arrays(), verbose=0)
        assert {weight.dtype for weight in network.weights if weight.is_floating_point()} == {torch.float64}
        assert network.predict(case.arrays()[0]).dtype != np.float32


@every
def test_answers_survive_a_file(case, tmp_path):
    network = case.fitted()
    network.save(tmp_path / "net.keras")
    assert_same(kerasish.saving.load_model(tmp_path / "net.keras"), network, case)
