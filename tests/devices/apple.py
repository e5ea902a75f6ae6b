"""A stand-in for Apple's GPU: tensors in host memory that report the device "mps", and are refused what it refuses.

That is float64, operators without an MPS kernel, tensors or generators of two devices in one call, and NumPy's view
of the memory. The arithmetic is the CPU's, so this shows nothing about Metal's kernels or their limits.
"""

import contextlib
import functools
import re
from importlib import resources
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from kerasish.core.torch_private import DispatchMode

MPS, HOST = torch.device("mps", 0), torch.device("cpu")
_WIDE = torch.float64, torch.complex128
# torch picks these for host memory where it has others for MPS, or itself runs them on the CPU.
_REPLACED = re.compile(r"mkldnn_rnn|\w+_flash_attention_for_cpu|native_group_norm|embedding_renorm")
# Operators that later versions have, but the oldest supported torch lacks.
_RECENT = re.compile(
    r"linalg_(qr|lu_solve)|_ctc_loss|grid_sampler_2d_backward|_upsample_\w+_aa_backward|_standard_gamma|binomial|take"
)
# These take an index out of range without an error. The numbers say which argument holds the indices.
_UNCHECKED = {"embedding": 1, "gather": 2, "nll_loss_forward": 1}
_TAKE_HOST_INDICES = "index", "index_put", "index_put_", "_index_put_impl_"
_TAKE_HOST_SCALARS = re.compile(r"where|masked_fill|fill|index_put|_index_put|_foreach_(mul|div|add)")


@functools.cache
def _declarations():
    text = (resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {entry.partition("(")[0]: entry for entry in re.sub("#.*", "", text).split("\n- func: ")}


@functools.cache
def has_kernel(name):
    """Whether torch's table of operators gives MPS a kernel for one such as "add.Tensor"."""
    entry = _declarations().get(name, "")
    if _RECENT.match(name):
        return False
    if re.search(r"\b(MPS|Composite\w+)\b", entry) or _REPLACED.match(name):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    return has_kernel(delegate[1]) if delegate else "dispatch:" not in entry


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) and not tensor.is_meta else None


def _place(tensor):
    """None stands for either: a backward pass does not say for which device it makes its zeros."""
    memory = _memory(tensor)
    return None if memory is None else getattr(memory, "place", HOST)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _refuse_wide(*dtypes):
    if any(dtype in _WIDE for dtype in dtypes):
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it."
        )


class _Generator(torch.Generator):
    """Its state has the seed where that of MPS has it."""

    device = MPS

    def get_state(self):
        return torch.cat([torch.ones(28, dtype=torch.uint8, device=HOST), super().get_state()])

    def set_state(self, state):
        return super().set_state(state[28:].clone())


class _Generators(type):
    """Takes the place of `torch.Generator`."""

    real = torch.Generator

    def __call__(cls, device="cpu"):
        return _Generator() if torch.device(device).type == "mps" else cls.real(device)

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)


class _Kernels(DispatchMode):
    """Checks each operator, also in backward passes, and notes on its results' memory where they are."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(torch.initial_seed())
        self.asked = self.usual = None  # The running function's `device` argument, and its tensors' device.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.__name__.removesuffix(".default")
        tensors = _tensors(args, kwargs)
        places = [_place(tensor) for tensor in tensors]
        if name == "lift_fresh":
            _memory(args[0]).place = self.usual
            return args[0]
        if name == "copy_":
            _refuse_wide(places[-1] == MPS and args[0].dtype)
            return op(*args, **kwargs)
        place = self.asked or (MPS if MPS in places else HOST if HOST in places else self.usual)
        if MPS in places and not self.asked:
            self._refuse_mixing(op, name.partition(".")[0], tensors, places)
        if place == MPS and not has_kernel(name):
            raise NotImplementedError(f"The operator '{op}' is not currently implemented for the MPS device.")
        if place == MPS and name in _UNCHECKED:
            size, at = (
                args[0].shape[args[1] if name == "gather" else -1 if "nll" in name else 0],
                _UNCHECKED[name],
            )
            args = (
                *args[:at],
                args[at].where((args[at] == -100) | (args[at] >= 0) & (args[at] < size), 0),
                *args[at + 1 :],
            )
        is_random = place == MPS and torch.Tag.nondeterministic_seeded in op.tags
        with self._own_stream() if is_random else contextlib.nullcontext():
            result = op(*args, **kwargs)
        given = [_memory(tensor) for tensor in tensors]
        for tensor in _tensors(result):
            _refuse_wide(place == MPS and tensor.dtype)
            if (memory := _memory(tensor)) is not None and not any(memory is old for old in given):
                memory.place = place
        return result

    def _refuse_mixing(self, op, name, tensors, places):
        _refuse_wide(*(tensor.dtype for tensor in tensors))
        takes_scalars = torch.Tag.pointwise in op.tags or _TAKE_HOST_SCALARS.match(name)
        for position, (tensor, place) in enumerate(zip(tensors, places, strict=True)):
            is_scalar = takes_scalars and tensor.ndim == 0 and (position or not name.endswith("_"))
            is_index = name in _TAKE_HOST_INDICES and position and not tensor.is_floating_point()
            if place == HOST and not (is_scalar or is_index):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} got mps:0 and cpu."
                )

    @contextlib.contextmanager
    def _own_stream(self):
        before = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)

    @contextlib.contextmanager
    def making(self, asked, usual):
        before, self.asked, self.usual = (self.asked, self.usual), asked, usual
        try:
            yield
        finally:
            self.asked, self.usual = before


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, kernels, place, dtype):
        context.way_back = kernels, _place(tensor) or HOST, tensor.dtype
        _refuse_wide(
            dtype if MPS in (place, _place(tensor)) else None
        )  # MPS casts before it copies to the host.
        with kernels.making(place, place):
            return tensor.to(dtype=dtype, copy=True)

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, *context.way_back), None, None, None


class _Functions(torch.overrides.TorchFunctionMode):
    """Answers questions about devices, and turns "mps" in arguments into the host."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": MPS, "is_cpu": False, "is_mps": True}
            question = getattr(function.__self__, "__name__", "")
            return answers[question] if question in answers and _place(args[0]) == MPS else function(*args)
        usual = MPS if MPS in map(_place, _tensors(args, kwargs)) else HOST
        if name in ("to", "cpu", "type_as"):
            return self._converted(name, *args, **kwargs)
        if name in ("numpy", "__array__") and usual == MPS:
            if not kwargs.get("force"):
                raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
            return function(*args, **kwargs).copy()
        if (
            usual == MPS
            and name == "scaled_dot_product_attention"
            and (kwargs.get("dropout_p") or any(args[4:5]))
        ):
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
        if usual == MPS and name == "grid_sample" and kwargs.get("padding_mode") == "border":
            raise RuntimeError("MPS: Unsupported Border padding mode")
        if name == "__deepcopy__":
            _memory(copy := function(*args)).place = usual
            return copy
        asked = kwargs.get("device") and {"mps": MPS, "cpu": HOST}.get(torch.device(kwargs["device"]).type)
        if name == "_parse_to" or (kwargs.get("device") and not asked):
            return function(*args, **kwargs)
        if asked:
            kwargs = kwargs | {"device": HOST}
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            with self._kernels.making(None, HOST):
                made = function(*args, **kwargs)
            return self._converted("to", made, asked or usual)
        for generator in (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)):
            if generator.device != (asked or usual):
                raise RuntimeError(
                    f"Expected a generator for {asked or usual}, but found {generator.device}."
                )
        with self._kernels.making(asked, None if name in ("grad", "backward") else usual):
            return function(*args, **kwargs)

    def _converted(self, name, tensor, *args, **kwargs):
        here, given = _place(tensor), [*args, *kwargs.values()]
        place, dtype = HOST if name == "cpu" else here, tensor.dtype
        for value in given:
            if isinstance(value, torch.Tensor):
                place, dtype = _place(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, (str, torch.device)):
                place = {"mps": MPS, "cpu": HOST}.get(torch.device(value).type)
        if place is None or tensor.is_meta:
            return getattr(tensor, name)(*args, **kwargs)
        if place != (here or HOST):
            return _Transfer.apply(tensor, self._kernels, place, dtype)
        return tensor.to(dtype, **{key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs})


@contextlib.contextmanager
def cpu_as_mps():
    """Inside a `with` block, "mps" is a device."""
    kernels, start_autocast = _Kernels(), torch.autocast.__init__
    stream, count_modes = kernels.generator, torch._C._len_torch_dispatch_stack

    def autocast_on_host(self, device_type, *args, **kwargs):
        start_autocast(self, device_type.replace("mps", "cpu"), *args, **kwargs)

    with (
        mock.patch.object(torch, "Generator", _Generators("Generator", (), {})),
        mock.patch.object(torch.autocast, "__init__", autocast_on_host),
        mock.patch.object(torch.backends.mps, "is_built", lambda: True),
        # The library must not take these checks for a recording, in which it would skip its own.
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: max(count_modes() - 1, 0)),
        mock.patch.multiple(
            torch.mps,
            manual_seed=stream.manual_seed,
            get_rng_state=lambda device=None: stream.get_state(),
            set_rng_state=lambda state, device=None: stream.set_state(state),
        ),
        kernels,
        _Functions(kernels),
    ):
        yield
