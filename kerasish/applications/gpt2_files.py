"""GPT-2 checkpoints as the Hugging Face hub holds them: config.json, and weights in safetensors."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from kerasish.core import arguments
from kerasish.core.files import MAY_MAP, PathLike
from kerasish.utils.download import blaming

# For each of our arguments: its key in config.json, and what that means when it is left out.
_SETTINGS = {
    "vocab_size": ("vocab_size", 50257),
    "max_length": ("n_positions", 1024),
    "num_layers": ("n_layer", 12),
    "num_heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "intermediate_dim": ("n_inner", None),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "embedding_dropout": ("embd_pdrop", 0.1),
    "epsilon": ("layer_norm_epsilon", 1e-5),
}
_REQUIRED = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_ACTIVATIONS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh") | {
    name: name for name in ("gelu", "relu", "silu", "swish", "tanh")
}
# Older files also hold each block's causal mask.
_NOT_A_WEIGHT = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_SHARDS = "model-*.safetensors"


def folder_of(name_or_folder: PathLike, revision: str | None) -> Path:
    """Return the folder itself, or the one that the hub's client downloads a model to."""
    if os.path.isdir(name_or_folder):
        if revision is not None:
            raise ValueError(f"`revision` is for names on the hub, but '{name_or_folder}' is a folder.")
        return Path(name_or_folder)
    if not isinstance(name_or_folder, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name_or_folder):
        raise FileNotFoundError(f"'{name_or_folder}' is neither a folder nor a name on the Hugging Face hub.")
    hub = arguments.import_extra("huggingface_hub", "hub")

    def download(*patterns: str) -> Path:
        with blaming(f"{name_or_folder} from the hub"):
            folder = hub.snapshot_download(name_or_folder, revision=revision, allow_patterns=list(patterns))
        return Path(folder)

    # The config comes first, so that a model of another kind is refused before its weights are fetched.
    read_settings(download("config.json"))
    return download("config.json", "model.safetensors", _SHARDS)


def read_settings(folder: Path) -> dict[str, Any]:
    """Return GPT2's arguments for the checkpoint in a folder."""
    given = json.loads((folder / "config.json").read_bytes())
    for key, value in _REQUIRED.items():
        if given.get(key, value) != value:
            raise ValueError(f"GPT2 needs {key}={value!r}, but the config in {folder} has {given[key]!r}.")
    name = arguments.one_of("activation_function", given.get("activation_function", "gelu_new"), _ACTIVATIONS)
    settings = {ours: given.get(*theirs) for ours, theirs in _SETTINGS.items()}
    return settings | {"activation": _ACTIVATIONS[name]}


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a checkpoint's weights by name."""
    paths = sorted(folder.glob("model.safetensors")) or sorted(folder.glob(_SHARDS))
    if not paths:
        raise FileNotFoundError(
            f"There is no model.safetensors in {folder}. Pickled weights are not read, since they can run "
            "code: convert them with `save_pretrained` in transformers."
        )
    library = arguments.import_extra("safetensors.torch", "hub")
    load = library.load_file if MAY_MAP else lambda path: library.load(path.read_bytes())
    tensors = {key.removeprefix("transformer."): value for path in paths for key, value in load(path).items()}
    if "lm_head.weight" in tensors:
        head = tensors.pop("lm_head.weight")
        if not tensors.setdefault("wte.weight", head).equal(head):
            raise ValueError(f"GPT2 scores tokens with its embeddings, but {folder} has another lm_head.")
    return {key: value for key, value in tensors.items() if not _NOT_A_WEIGHT.fullmatch(key)}


def fill(model: Any, tensors: dict[str, Tensor]) -> None:
    """Give every weight of a GPT2 its value, or refuse a checkpoint that does not match its own config."""
    targets = dict(_targets(model))
    missing, extra = sorted(targets.keys() - tensors.keys()), sorted(tensors.keys() - targets.keys())
    if missing or extra:
        raise ValueError(f"The checkpoint does not fit its config. Missing: {missing}. Unexpected: {extra}.")
    for key, views in targets.items():
        shape = *views[0].shape[:-1], sum(view.shape[-1] for view in views)
        if tensors[key].shape != shape:
            raise ValueError(
                f"The config implies shape {shape} for {key}, but it has {tuple(tensors[key].shape)}."
            )
        for view, value in zip(views, tensors[key].chunk(len(views), -1), strict=True):
            view.copy_(value)


def _targets(model: Any) -> Iterator[tuple[str, list[Tensor]]]:
    """Each name in a checkpoint, with views of the weights that lie side by side in its last axis."""

    def pair(name: str, weight: Tensor, bias: Tensor) -> Iterator[tuple[str, list[Tensor]]]:
        yield f"{name}.weight", [weight.detach()]
        yield f"{name}.bias", [bias.detach()]

    yield "wte.weight", [model.tokens.embeddings.detach()]
    yield "wpe.weight", [model.positions.embeddings.detach()]
    yield from pair("ln_f", *model.final_norm.weights)
    for number, block in enumerate(model.blocks):
        attention, name = block.attention, f"h.{number}"
        joined = attention.query_dense, attention.key_dense, attention.value_dense
        yield f"{name}.attn.c_attn.weight", [part.kernel.detach().view(model.width, -1) for part in joined]
        yield f"{name}.attn.c_attn.bias", [part.bias.detach().view(-1) for part in joined]
        kernel, bias = attention.output_dense.weights
        yield from pair(f"{name}.attn.c_proj", kernel.view(-1, model.width), bias)
        yield from pair(f"{name}.ln_1", *block.attention_norm.weights)
        yield from pair(f"{name}.ln_2", *block.feed_forward_norm.weights)
        yield from pair(f"{name}.mlp.c_fc", *block.expansion.weights)
        yield from pair(f"{name}.mlp.c_proj", *block.projection.weights)
