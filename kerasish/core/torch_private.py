"""Every use of torch's underscored API, so that a new torch release is checked in one place."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# An aten operation, such as `torch.ops.aten.add.Tensor`.
Operation: TypeAlias = torch._ops.OpOverload


def version(tensor: Tensor) -> int:
    """Return how often a tensor's memory has been changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def inside_func_transform() -> bool:
    """Whether the caller runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def inside_backward_pass() -> bool:
    """Whether autograd has called this code, which on a GPU it does from a thread of its own."""
    return torch._C._current_graph_task_id() != -1


def operations_are_intercepted() -> bool:
    """Whether the caller is being recorded or traced by a dispatch mode, or transformed by `torch.func`."""
    return torch._C._len_torch_dispatch_stack() > 0 or inside_func_transform()


# How many torch function modes are active in this thread.
count_modes = torch._C._len_torch_function_stack


def insert_mode(mode: TorchFunctionMode, depth: int) -> None:
    """Start a mode as if that had been done when only `depth` were active, so that later ones end first."""
    if count_modes() > depth:
        later = torch._C._pop_torch_function_stack()
        insert_mode(mode, depth)
        mode = later
    torch._C._push_on_torch_function_stack(mode)


def remove_mode(mode: TorchFunctionMode) -> None:
    """End a mode, wherever it lies among the active ones."""
    if count_modes() and (later := torch._C._pop_torch_function_stack()) is not mode:
        remove_mode(mode)
        torch._C._push_on_torch_function_stack(later)


def scan(advance: Any, start: list[Tensor], sequences: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Loop `carried, output = advance(carried, step)` along axis 0, as one operation that torch can export."""
    from torch._higher_order_ops.scan import scan

    return scan(advance, start, sequences)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention` from plain operations, for a mask of floats."""
    return torch._scaled_dot_product_attention_math(query, key, value, *args, **kwargs)[0]


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return `left @ right + bias` for float32 matrices on the CPU, by oneDNN and without autograd."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


# Draws from gamma distributions. torch's public class takes no generator.
standard_gamma = torch._standard_gamma
# Kernels that update a list of tensors in one call.
foreach_abs_ = torch._foreach_abs_
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_maximum_ = torch._foreach_maximum_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_rsqrt_ = torch._foreach_rsqrt_
foreach_sqrt_ = torch._foreach_sqrt_
foreach_zero_ = torch._foreach_zero_
# These walk raw memory, so a weight, its gradient and its slots must be dense and have the same strides.
fused_adagrad_ = torch._fused_adagrad_
fused_adam_ = torch._fused_adam_


@contextlib.contextmanager
def dispatch_mode_announced() -> Iterator[None]:
    """Set the process-wide flags by which torch knows that some dispatch mode is active."""
    with TorchDispatchMode() as mode:
        torch._C._pop_torch_dispatch_stack(None)
        try:
            yield
        finally:
            torch._C._push_on_torch_dispatch_stack(mode)


class DispatchMode(TorchDispatchMode):
    """Sees every kernel call, forward and backward. torch's own `with` would let threads mix up those flags."""

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes as long as importing torch.


# A `with` block that no dispatch mode sees, so what it makes counts as having been there before a recording.
unrecorded = _disable_current_modes
# Where torch keeps the compiled Python bindings of its kernels.
BINDING_SPACES = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
COMPILED_MODULES = torch._C.__name__
# A key that no other storage will ever have, and that does not keep this one's data alive.
weak_key = StorageWeakRef


@functools.cache
def written_arguments(op: Operation) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an aten operation changes."""
    arguments = enumerate(op._schema.arguments)
    return [(index, arg.name) for index, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def _call_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def non_persistent_buffers(module: torch.nn.Module) -> set[str]:
    """Return the names of the buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether anything is hooked onto this module's forward or backward pass."""
    return any(_call_hooks(module))


def tables_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Return the live dicts in which a module keeps its weights, its children and its hooks."""
    return [module._parameters, module._buffers, module._modules, *_call_hooks(module)]


# The ids of the hooks that `global_pre_hook` has registered.
_own_hooks: set[int] = set()
_torch_module = torch.nn.modules.module
# Calls one of our layers as torch does. They have no use for our own global hooks, and do not pay for them.
call_module: Callable[..., Any] = torch.nn.Module.__call__


@contextlib.contextmanager
def global_pre_hook(hook: Callable[..., Any]) -> Iterator[None]:
    """Run `hook(module, args, kwargs)` before every module. It may return other `(args, kwargs)`.

    torch shows keywords only to the hooks that a module lists, so a first hook lists the second for one call.
    """
    global call_module

    def announce(module: Any, args: object) -> None:
        if not torch.compiler.is_compiling() and key in _own_hooks:
            calls = module._forward_pre_hooks_with_kwargs
            calls[key] = calls[key] + 1 if key in calls else 1  # Not `get`: threads can switch at a call.

    def run(module: Any, args: object, kwargs: object = None) -> Any:
        if kwargs is None:
            return None
        calls = module._forward_pre_hooks_with_kwargs
        calls[key] -= 1
        if not calls[key]:
            del calls[key]
        return hook(module, args, kwargs)

    def spare_export(parent: Any, name: str, child: object) -> None:
        """Given any global hook, a strict export traces its own wrapper's `__call__`, which it then refuses."""
        if (type(parent).__module__, name) == ("torch._dynamo.functional_export", "_export_root"):
            vars(parent)["__call__"] = parent.forward

    key, register = -1, _torch_module.register_module_forward_pre_hook
    with register(never_compiled(announce)) as first, register(never_compiled(run)) as second:
        _own_hooks.update((first.id, key := second.id))
        call_module = _call_without_own_hooks
        try:
            with _torch_module.register_module_module_registration_hook(spare_export):
                yield
        finally:
            _own_hooks.difference_update((first.id, key))
            call_module = call_module if _own_hooks else _torch_module.Module._wrapped_call_impl


def _call_without_own_hooks(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    is_wrapped = module._backward_pre_hooks or module._compiled_call_impl or torch._C._get_tracing_state()
    if is_hooked or is_wrapped or _has_others_hooks():
        return module._wrapped_call_impl(*args, **kwargs)
    return module.forward(*args, **kwargs)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a hook run as plain Python also in a module that `module.compile()` was called on."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_global_hooks() -> bool:
    """Whether others have hooked anything onto every module, or autocast or anomaly detection is on."""
    return torch._C._is_any_autocast_enabled() or torch.is_anomaly_enabled() or _has_others_hooks()


def _has_others_hooks() -> bool:
    if len(_torch_module._global_forward_pre_hooks) > len(_own_hooks) or _torch_module._global_forward_hooks:
        return True
    return bool(_torch_module._global_backward_hooks or _torch_module._global_backward_pre_hooks)


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether anything is hooked onto this weight's gradient."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@functools.cache
def native_function(name: str) -> Any:
    """Return a C function of torch's OpenMP or MKL, or None if this build does not offer it."""
    if sys.platform == "win32":  # It does not look in the libraries that a library needs.
        with contextlib.suppress(OSError):
            return getattr(ctypes.CDLL("libiomp5md.dll"), name, None)
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


@functools.cache
def composite_of(op: Operation, on_gpu: bool) -> Any:
    """Return the function that spells out an operation which has no kernel of its own, or None."""
    composite, has_kernel = torch._C.DispatchKey.CompositeImplicitAutograd, op.has_kernel_for_dispatch_key
    own = torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU
    is_composite = has_kernel(composite) and not has_kernel(own)
    return functools.partial(op._op_dk, composite) if is_composite else None


def is_structured(op: Operation) -> bool:
    """Whether torch derives an operation and its `out` form from one kernel."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional)


def backward_for_rows(output: Tensor, inputs: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor | None, ...]:
    """`autograd.grad` with `is_grads_batched`, whose shape check takes a third of a second to import."""

    def backward(row: Tensor) -> Any:
        run = torch.autograd.graph._engine_run_backward
        return run((output,), (row,), True, False, inputs, True, accumulate_grad=False)

    return torch._vmap_internals._vmap(backward, 0, 0, allow_none_pass_through=True)(rows)


def may_be_recomputed() -> bool:
    """Whether the running code is inside `torch.utils.checkpoint`, or the `forward` of another autograd Function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint":
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
