import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import kerasish
from kerasish.applications import GPT2
from kerasish.applications.decoding import Sampler
from kerasish.layers.base import load_limits
from tests.applications.gpt2_oracle import HUB_IDS, HUB_NAME, KEPT, TINY, TINY_IDS
from tests.layers.contract import assert_close
from tests.training.helpers import count_eager_steps

EXPECTED = dict(np.load(TINY / "expected.npz"))


@pytest.fixture(scope="module")
def tiny():
    return GPT2.from_pretrained(TINY)


def edited(folder, settings=(), change=dict):
    config = json.loads((TINY / "config.json").read_text()) | dict(settings)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(change(load_file(TINY / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_default_size():
    with load_limits.limited_to(2**27, defers=True):  # Drawing the weights would take a second.
        assert GPT2().count_params() == 124_439_808


def test_a_folder_gives_the_logits_of_transformers(tiny):
    assert_close(tiny.predict(TINY_IDS, verbose=0), EXPECTED["tiny_logits"])


def test_distilgpt2_gives_the_logits_and_the_text_of_transformers():
    try:
        model = GPT2.from_pretrained(HUB_NAME)
    except ConnectionError as error:
        pytest.skip(f"The hub does not serve {HUB_NAME} here: {error}")
    np.testing.assert_allclose(model.predict(HUB_IDS, verbose=0)[..., KEPT], EXPECTED["hub_logits"], 0, 1e-3)
    assert model.generate(HUB_IDS[0], 10, temperature=0).tolist() == EXPECTED["hub_greedy"].tolist()


def test_a_failure_of_the_hub_is_a_connection_error():
    with (
        mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("Consistency check failed")),
        pytest.raises(ConnectionError, match="gpt2 from the hub: Consistency"),
    ):
        GPT2.from_pretrained("gpt2")


def test_shards_old_names_and_overrides(tmp_path):
    whole = edited(tmp_path) / "model.safetensors"
    tensors = {key.removeprefix("transformer."): value.clone() for key, value in load_file(whole).items()}
    extras = {"h.0.attn.bias": torch.ones(1, 1, 12, 12), "lm_head.weight": tensors["wte.weight"]}
    whole.unlink()
    with pytest.raises(FileNotFoundError, match="no model.safetensors"):
        GPT2.from_pretrained(tmp_path)
    for number, shard in enumerate((tensors, extras), 1):
        save_file(shard, tmp_path / f"model-0000{number}-of-00002.safetensors")
    logits = GPT2.from_pretrained(tmp_path, dropout=0, dtype="float64")(TINY_IDS, training=True)
    assert logits.dtype is torch.float64
    assert_close(logits, EXPECTED["tiny_logits"])


@pytest.mark.parametrize(
    "settings, change, message",
    [
        ({"model_type": "bert"}, dict, "model_type='gpt2'"),
        ({"scale_attn_by_inverse_layer_idx": True}, dict, "scale_attn_by_inverse_layer_idx=False"),
        ({"activation_function": "quick_gelu"}, dict, "Unsupported `activation_function`"),
        ({"n_layer": 1}, dict, r"Unexpected: \['h.1"),
        ({"n_layer": 3}, dict, r"Missing: \['h.2"),
        ({"n_inner": 11}, dict, r"shape \(8, 11\) for h.0.mlp.c_fc.weight"),
        ({"vocab_size": 10**10}, dict, "the file cannot hold"),
        ({}, lambda tensors: tensors | {"lm_head.weight": torch.zeros(17, 8)}, "another lm_head"),
    ],
)
def test_other_checkpoints_are_refused(tmp_path, settings, change, message):
    with pytest.raises(ValueError, match=message):
        GPT2.from_pretrained(edited(tmp_path, settings, change))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        GPT2.from_pretrained(str(tmp_path / "absent"))


PROMPTS = st.lists(st.lists(st.integers(0, 16), min_size=1, max_size=14), min_size=1, max_size=3)


@given(PROMPTS, st.integers(0, 7), st.none() | st.integers(0, 16))
def test_greedy_decoding_equals_whole_passes_over_each_prompt_alone(tiny, prompts, count, stop):
    expected = copy.deepcopy(prompts)
    for ids in expected:
        for _ in range(count):
            ids.append(int(tiny(np.array([ids[-tiny.max_length :]]))[0, -1].argmax()))
            if ids[-1] == stop:
                break
    assert [row.tolist() for row in tiny.generate(prompts, count, 0, stop_token=stop)] == expected


def test_seeded_sampling_is_the_same_without_the_cache_and_in_training_mode(tiny):
    def sample(model, seed=1, **options):
        return np.concatenate(model.generate([[1], [2, 3, 4]], 14, 3.0, seed=seed, **options)).tolist()

    assert (
        sample(tiny)
        == sample(tiny, use_cache=False)
        == sample(copy.deepcopy(tiny).train())
        != sample(tiny, 2)
    )


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [
        (1, None, None, [1, 4, 2, 3]),
        (0.5, 9, 1.0, [1, 16, 4, 9]),
        (1, 3, None, [0, 4, 2, 3]),
        (1, None, 0.75, [0, 4, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
        (0.5, None, 0.75, [0, 16, 0, 9]),
        (1, None, 1e-9, [0, 1, 0, 0]),
        (1e-60, None, None, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_formula(temperature, top_k, top_p, weights):
    draws = Sampler(temperature, top_k, top_p, 0)(torch.tensor([1.0, 4, 2, 3]).log().expand(20_000, 4))
    shares = np.bincount(draws[:, 0], minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.1)


@pytest.mark.parametrize(
    "options, message",
    [
        *[({"prompt": prompt}, "at least one integer id") for prompt in ("text", [], [[1], []], [0.5], 3)],
        ({"prompt": [1, 17]}, "the id 17"),
        ({"temperature": -1}, "`temperature`"),
        ({"top_k": 0}, "`top_k`"),
        ({"top_p": 0}, "`top_p`"),
        ({"stop_token": 17}, "`stop_token`"),
        ({"max_new_tokens": -1}, "`max_new_tokens`"),
    ],
)
def test_bad_requests_are_refused(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.generate(**{"prompt": [1], "max_new_tokens": 2} | options)


def test_bad_inputs_and_diverged_weights_are_refused(tiny):
    for ids, message in [
        (np.zeros((1, 13), int), "has 12 positions"),
        (np.zeros(3, int), "2 axes"),
        ([[-1]], "id -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiny.predict(ids, verbose=0)
    broken = copy.deepcopy(tiny)
    broken.final_norm.gamma.assign(np.full(8, np.nan))
    with pytest.raises(ValueError, match="not finite"):
        broken.generate([1], 1, temperature=0)


def test_training_replays_and_the_model_saves(tmp_path):
    def trained(**options):
        kerasish.utils.set_random_seed(0)
        model = GPT2(17, 12, 1, 2, 8, dropout=0.1)
        model.compile("sgd", kerasish.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
        with count_eager_steps() as eager_steps:
            model.fit(TINY_IDS[:, :-1], TINY_IDS[:, 1:], epochs=3, verbose=0)
        return model, len(eager_steps)

    (model, eager_steps), (reference, _) = trained(), trained(run_eagerly=True)
    assert eager_steps == 0
    assert_close(model.get_weights(), reference.get_weights())
    model.save(tmp_path / "gpt.keras")
    assert_close(kerasish.saving.load_model(tmp_path / "gpt.keras")(TINY_IDS), model(TINY_IDS), 0)


def test_it_is_a_layer_of_a_graph(tiny):
    ids = kerasish.Input((None,), dtype="int32")
    model = kerasish.Model(ids, tiny(ids)[:, -1])
    assert model.output_shape == (None, 17)
    assert_close(model(TINY_IDS), EXPECTED["tiny_logits"][:, -1])


def test_a_model_made_frozen_is_frozen_throughout_and_thaws():
    model = GPT2(17, 12, 1, 2, 8, trainable=False)
    assert not model.trainable_weights
    model.trainable = True
    assert not model.non_trainable_weights and all(module.training for module in model.train().modules())


def test_a_mixed_policy_generates_what_it_predicts():
    model = GPT2.from_pretrained(TINY, dtype="mixed_bfloat16")
    assert model.blocks[0].compute_dtype == "bfloat16"
    logits = model.predict(np.array([[1, 2, 3]]))[0, -1]
    assert logits[model.generate([1, 2, 3], 1, temperature=0)[-1]] == logits.max()


@pytest.mark.parametrize("options", [{"use_bias": False}, {"revision": "main"}])
def test_options_that_do_not_suit_a_folder(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GPT2.from_pretrained(TINY, **options)
