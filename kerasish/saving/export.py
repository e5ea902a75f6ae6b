"""A model's forward pass as an ONNX file or a program of `torch.export`, checked at sizes it has not seen."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from kerasish.core import arguments, threads, tree
from kerasish.core.files import PathLike, atomic_write
from kerasish.core.owned import graph_of, state_of
from kerasish.core.rollback import Rollback
from kerasish.core.tensors import dtype_name, to_numpy, torch_dtype
from kerasish.core.tree import Tree
from kerasish.layers.base import forward_pass, shape_inference
from kerasish.layers.base.shapes import shapes_of
from kerasish.layers.base.spec import Spec
from kerasish.training.user_code import overrides

_FORMATS = {".onnx": "onnx", ".pt2": "torch"}
# Runs a written file on a flat list of inputs.
Runner: TypeAlias = Callable[[list[Tensor]], Tree]
# torch's exporters keep their state in globals.
_tracing = threads.Lock()


def export(model: Any, filepath: PathLike, format: str | None, input_signature: Tree) -> None:
    """Trace a model in eval mode, write it, and keep the file only if it computes what the model does."""
    format = format or _FORMATS.get(Path(filepath).suffix)
    if format not in _FORMATS.values():
        raise ValueError(
            f"`format` must be 'onnx' or 'torch', or `filepath` end in .onnx or .pt2, but got {format!r} and "
            f"'{filepath}'. For TensorFlow's formats, open a .keras file in Keras and export it there."
        )
    if format == "onnx":
        for module in ("onnxscript", "onnxruntime"):
            arguments.import_extra(module, "onnx")
    signature = _signature(model, input_signature)
    _require_exportable(model, signature)
    flat = _Flat(model, signature)
    with (
        _tracing,
        atomic_write(filepath) as temporary,
        shape_inference.leaving_no_trace(model),
        _unmixed_and_quiet(model),
        threads.ignoring_warnings(),
    ):
        traced, *others = _trials(flat)
        open_axes = [
            {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(spec.shape) if size is None}
            for spec in flat.specs
        ]
        try:
            program = torch.export.export(flat, tuple(traced), dynamic_shapes=(tuple(open_axes),))
            run = (_write_onnx if format == "onnx" else _write_torch)(program, temporary, flat)
        except OSError:
            raise
        except Exception as error:
            raise ValueError(
                f"torch cannot export model '{model.name}', for the reason above. Your own layers and "
                "`predict_step` must not branch on values or use NumPy. If they need fixed sizes, give those in "
                "`input_signature`. For an operation that ONNX lacks, use `format='torch'`."
            ) from error
        for inputs in (traced, *others):
            _compare(flat, run, inputs)


def _signature(model: Any, given: Tree) -> Tree:
    if given is not None:
        signature = tree.map_structure(lambda leaf: _as_spec(leaf, model), given)
    elif graph_of(model) is not None:
        signature = graph_of(model).inputs
    else:
        raise ValueError(
            f"Model '{model.name}' has no Inputs, so its inputs' shapes and types are unknown. Pass "
            "`input_signature=[Input(shape, dtype=...)]`, or an example batch there."
        )
    return signature[0] if isinstance(signature, (list, tuple)) and len(signature) == 1 else signature


def _as_spec(leaf: Any, model: Any) -> Spec:
    if isinstance(leaf, Spec):
        return leaf
    example = forward_pass.as_input(leaf, model.kerasish_state.placement, floats=True, integers=False)
    if not getattr(example, "ndim", 0):
        raise TypeError(f"`input_signature` holds Inputs, arrays or tensors, but got {leaf!r}.")
    dtype = dtype_name(example.dtype) if torch.is_tensor(example) else "string"
    return Spec((None, *example.shape[1:]), dtype)


def _require_exportable(model: Any, signature: Tree) -> None:
    if any(spec.dtype == "string" for spec in tree.flatten(signature)):
        raise ValueError(
            f"Model '{model.name}' takes text, and an exported model takes only numbers. Export the layers "
            "after the one that turns text into numbers."
        )
    if not all(getattr(module, "built", True) for module in model.modules()) and not model.weights:
        raise ValueError(f"Model '{model.name}' has no weights yet. Train it, or call it on data first.")
    for module in model.modules():
        getattr(module, "check_ready", lambda: None)()
        if getattr(module, "stateful", False):
            raise ValueError(
                f"Layer '{module.name}' is stateful, and an exported model keeps nothing between calls. Give "
                "its weights to a layer that is called with `initial_state` and has `return_state=True`."
            )


class _Flat(nn.Module):
    """A model that takes its inputs as positional tensors."""

    def __init__(self, model: Any, signature: Tree) -> None:
        super().__init__()
        self.training = model.training  # Or the model would take this wrapper's.
        self.model, self.signature = model, signature
        self.specs: list[Spec] = tree.flatten(signature)
        self._has_own_step = overrides(model, "predict_step")

    def forward(self, *inputs: Tensor) -> Tree:
        x = tree.pack_as(self.signature, inputs)
        if self._has_own_step:
            return self.model.predict_step(tree.map_structure(torch.clone, x))
        return self.model(x)

    def sample(self, batch: int, length: int) -> list[Tensor]:
        """Zeros and ones are in every layer's range, and make some steps padding."""
        generator, inputs = torch.Generator().manual_seed(0), []
        for spec in self.specs:
            dtype = self.model.torch_dtype if "float" in spec.dtype else torch_dtype(spec.dtype)
            values = torch.randint(2, spec.sized(batch, length), generator=generator, device="cpu")
            inputs.append(values.to(self.model.device, dtype))
        return inputs

    def names(self, outputs: Tree) -> tuple[list[str], list[str]]:
        """The keys of dicts, or else the names of the layers at both ends."""
        flat, named = tree.flatten(outputs), self.model.output_names or ()
        inputs = [getattr(s, "name", f"input_{i}") for i, s in enumerate(self.specs)]
        results = list(named) if len(named) == len(flat) else [f"output_{i}" for i in range(len(flat))]
        for names, nest in ((inputs, self.signature), (results, outputs)):
            if isinstance(nest, dict) and len(nest) == len(names):
                names[:] = map(str, nest)
        return inputs, [f"{name}_output" if name in inputs else name for name in results]


def _trials(flat: _Flat) -> list[list[Tensor]]:
    """Inputs that the model accepts: first those to trace, then others whose sizes differ in every way."""
    errors = []

    def accepted(batch: int, lengths: tuple[int, ...]) -> list[list[Tensor]]:
        for length in lengths:
            try:
                flat(*(inputs := flat.sample(batch, length)))
                return [inputs]
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                errors.append(error)
        return []

    for short, long in shape_inference.LENGTHS:
        if traced := accepted(2, (max(short, 2),)):
            return [*traced, *accepted(1, (short + 1, long, short)), *accepted(5, (long - 1, long, short))]
    raise errors[0]


def _set_half_dtype(layer: nn.Module, dtype: torch.dtype | None) -> None:
    state_of(layer).half_dtype = dtype  # Looked up each time: an export replaces the states by copies.


def _unmixed_and_quiet(model: nn.Module) -> Rollback:
    """Compute in the weights' own type: neither exporter can be trusted with autocast."""
    rollback, logger = Rollback(), logging.getLogger("torch.onnx")
    for layer in filter(state_of, model.modules()):
        rollback.add(_set_half_dtype, layer, state_of(layer).half_dtype)
        _set_half_dtype(layer, None)
    # torch's exporters report on their own insides, such as that torchvision is absent.
    rollback.add(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
    return rollback


def _write_torch(program: torch.export.ExportedProgram, path: Path, flat: _Flat) -> Runner:
    # Plain tensors, so that the file opens where kerasish is not installed.
    for table in (program.state_dict, program.constants):
        for key, value in table.items():
            if isinstance(value, Tensor):
                plain = value.detach().contiguous().clone()
                is_parameter = key in program.graph_signature.parameters
                table[key] = nn.Parameter(plain, requires_grad=False) if is_parameter else plain
    with path.open("wb") as file:
        torch.export.save(program, file)
    module = program.module()
    return lambda inputs: module(*inputs)


def _searchsorted(keys: Any, values: Any, out_int32: bool = False, right: bool = False) -> Any:
    """ONNX has no search, so count the keys that come before each value."""
    op = arguments.import_extra("onnxscript", "onnx").opset18
    is_before = (op.LessOrEqual if right else op.Less)(op.Unsqueeze(keys, [-2]), op.Unsqueeze(values, [-1]))
    counts = op.ReduceSum(op.Cast(is_before, to=6 if out_int32 else 7), [-1], keepdims=0)  # int32 or int64
    return op.Reshape(counts, op.Shape(values), allowzero=1)


def _stable_sort(x: Any, stable: bool | None = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal elements in order, so ask it for all of them."""
    op = arguments.import_extra("onnxscript", "onnx").opset18
    return op.TopK(x, op.Gather(op.Shape(x), [dim]), axis=dim, largest=int(descending))


def _write_onnx(program: torch.export.ExportedProgram, path: Path, flat: _Flat) -> Runner:
    import onnxruntime

    inputs, outputs = flat.names(flat(*program.example_inputs[0]))
    aten = torch.ops.aten
    translations: Any = {aten.searchsorted.Tensor: _searchsorted, aten.sort.stable: _stable_sort}
    converted = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=outputs,
        custom_translation_table=translations,
        verbose=False,
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        for value in node.outputs:  # torch calls a step "conv2d", and so may we call an output.
            if value.name in (*inputs, *outputs) and value not in converted.model.graph.outputs:
                value.name = f"/{value.name}"
    path.write_bytes(converted.model_proto.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda values: session.run(None, dict(zip(inputs, map(to_numpy, values), strict=True)))


def _compare(flat: _Flat, run: Runner, inputs: list[Tensor]) -> None:
    def arrays(outputs: Tree) -> list[np.ndarray]:
        return [to_numpy(leaf).astype(float) for leaf in tree.flatten(outputs)]

    failure = ValueError(
        f"Model '{flat.model.name}' was not exported, because the file would not compute what the model does "
        f"for inputs of shapes {shapes_of(inputs)}. Give fixed sizes in `input_signature`."
    )
    try:
        actual = arrays(run(inputs))
    except Exception as error:
        raise failure from error
    is_coarse = flat.model.torch_dtype.itemsize < 4
    for got, expected, again in zip(actual, arrays(flat(*inputs)), arrays(flat(*inputs)), strict=True):
        tolerance = (5e-2 if is_coarse else 2e-3) * np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
        is_random = not np.array_equal(expected, again, equal_nan=True)
        if got.shape != expected.shape or not (is_random or np.allclose(got, expected, 0, tolerance, True)):
            raise failure
