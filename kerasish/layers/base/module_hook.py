"""How a plain torch module's call on symbolic tensors is noticed: by a hook that torch runs before every module.

The hook costs each call a few microseconds, so it exists only while such a call is possible, which is while
code outside a graph holds a symbolic tensor. Each of those keeps the `Listener` alive.
"""

import contextlib
import copy
import functools
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from kerasish import config
from kerasish.core import threads, torch_private, tree
from kerasish.core.tree import Tree
from kerasish.layers.base import shape_inference, torch_modules
from kerasish.layers.base.spec import Spec

# Adds a module's call to a graph, given its arguments and its outputs' Specs, and returns the symbolic outputs.
Record = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Tree], Tree]


class Listener:
    """While it lives, each call of a torch module on symbolic tensors is given to `record`."""

    def __init__(self, record: Record) -> None:
        self._record, hooks = record, contextlib.ExitStack()
        weakref.finalize(self, hooks.close)
        hooks.enter_context(torch_private.global_pre_hook(functools.partial(_before_call, record)))
        hooks.enter_context(threads.ignoring_warnings("Using `torch.compile(module)` when there are global"))

    def __reduce__(self) -> tuple[Any, ...]:
        return listener, (self._record,)


_listeners: weakref.WeakValueDictionary[Record, Listener] = weakref.WeakValueDictionary()


def listener(record: Record) -> Listener:
    """Return the living Listener, or a new one. If two threads each make one, the second finds nothing to do."""
    return _listeners.get(record) or _listeners.setdefault(record, Listener(record))


def _before_call(record: Record, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """No hook can skip `forward`. So it is given zeros, and symbolic tensors then replace its result."""
    for leaf in tree.flatten([*args, *kwargs.values()]):
        if type(leaf) is not Tensor and isinstance(leaf, Spec):
            break
    else:
        return None
    torch_modules.adopt(module)
    if config.default_device().type != "cpu":  # New layers go there too.
        module.to(config.default_device())
    # torch is about to run the hook that builds a lazy module, and that works only once.
    twin = copy.deepcopy(module) if isinstance(module, LazyModuleMixin) else module
    specs, sizes = shape_inference.probe_with_sizes(twin, args, kwargs)
    thread, depth = threading.get_ident(), 1

    @torch_private.never_compiled
    def before_inner_call(*_: object) -> None:
        nonlocal depth
        depth += threading.get_ident() == thread

    @torch_private.never_compiled
    def after_call(_: nn.Module, zeros: object, result: Any) -> Tree:
        nonlocal depth
        depth -= threading.get_ident() == thread
        if depth or threading.get_ident() != thread:
            return None
        trial.close()
        return None if result is None else _in_form_of(result, record(module, args, kwargs, specs))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_interrupts_put_off())
        stack.enter_context(shape_inference.leaving_no_trace(module))
        stack.enter_context(shape_inference.Invertible())
        zeros = stack.enter_context(shape_inference.on_zeros(module, args, kwargs, sizes))
        # Through the class, since a scripted module hides these methods.
        stack.enter_context(nn.Module.register_forward_pre_hook(module, before_inner_call))
        stack.enter_context(nn.Module.register_forward_hook(module, after_call, always_call=True))
        trial = stack.pop_all()
    return zeros


def _in_form_of(result: Tree, outputs: Tree) -> Tree:
    """Keep the classes of a result's nests, whose items may be attributes too, as in a Hugging Face output."""
    if isinstance(result, (list, tuple)):
        items = list(map(_in_form_of, result, outputs))
        return type(result)(items) if hasattr(result, "n_fields") else tree.like(result, items)
    if not isinstance(result, dict):
        return outputs
    form = copy.copy(result)
    for key, item in outputs.items():
        form[key] = _in_form_of(result[key], item)
    return form


@contextlib.contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """torch runs no hook after a KeyboardInterrupt, so gradients would stay switched off."""
    handler, received = signal.getsignal(signal.SIGINT), list[Any]()
    with contextlib.ExitStack() as stack:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(lambda: received and handler(*received[0]))
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda *event: received.append(event))
        yield
