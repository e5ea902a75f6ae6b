"""What lets threads share models and the process. A forked child inherits no other thread's lock or turn."""

import contextlib
import contextvars
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from kerasish.core import torch_private
from kerasish.core.registry import is_builtin


class Lock:
    """A re-entrant lock. In a forked child it is free, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()

    def forget_other_threads(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class SharedSetting:
    """A process-wide `with` block that the first thread to come enters, and the last one to go leaves."""

    def __init__(self, block: Callable[[], AbstractContextManager[Any]]) -> None:
        self._block, self._stack, self._lock = block, contextlib.ExitStack(), Lock()
        self._users: list[int] = []
        self._context = contextvars.Context()  # A block that sets a context variable must end where it began.
        _settings.append(self)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._context.run(self._stack.enter_context, self._block())
            self._users.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._leave(threading.get_ident())

    def _leave(self, user: int) -> None:
        with self._lock:
            self._users.remove(user)
            if not self._users:
                self._context.run(self._stack.close)

    def forget_other_threads(self) -> None:
        for user in [user for user in self._users if user != threading.get_ident()]:
            self._leave(user)


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_settings: list[SharedSetting] = []


class Turn:
    """One thread's use of a model. Turns that only read overlap; one that is `alone` waits for earlier ones."""

    def __init__(self, root: nn.Module, alone: bool, is_call: bool) -> None:
        self.roots, self.alone, self.is_call = [root], alone, is_call

    def __enter__(self) -> None:
        self._outer = _thread.turn
        if self._outer is not None:
            self.roots += self._outer.roots
            self.is_call = self._outer.is_call
        with _queue_lock:
            if self._outer is not None:  # Two readers that each kept their place would wait for each other.
                self._outer.leave()
            _queue.append(self)
            _thread.turn = self
            try:
                while _queue[0] is not self and any(map(self._waits_for, _queue[: _queue.index(self)])):
                    _queue_changed.wait()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        with _queue_lock:
            _thread.turn = self._outer
            if self._outer is not None:
                _queue.insert(_queue.index(self), self._outer)
            self.leave()

    def leave(self) -> None:
        _queue.remove(self)
        if _queue:
            _queue_changed.notify_all()

    def _waits_for(self, other: "Turn") -> bool:
        if not (self.alone or other.alone) or torch_private.inside_backward_pass():
            return False
        theirs = _within(other.roots)
        if theirs.keys().isdisjoint(_within(self.roots)):
            return False
        # A user's `call` may hand its children to threads of its own, and be waiting for this one.
        users = [module for module in theirs.values() if not is_builtin(module)] if self.is_call else []
        handed_out = _within([child for module in users for child in module._modules.copy().values()])
        return id(self.roots[-1]) not in handed_out


def _within(roots: list[Any]) -> dict[int, nn.Module]:
    """Modules and their descendants by id. Their owner may be adding to them."""
    found = list(roots)
    for module in found:
        found += () if module is None else module._modules.copy().values()
    return {id(module): module for module in found if module is not None}


class _Thread(threading.local):
    turn: Turn | None = None
    draws = 0
    generator: torch.Generator | None = None


_thread, _queue_lock = _Thread(), threading.RLock()
_queue_changed = threading.Condition(_queue_lock)
_queue: list[Turn] = []


def lacks_turn(alone: bool = False) -> bool:
    """Whether this thread has yet to ask for such a turn."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return _thread.turn is None or (alone and not _thread.turn.alone)


def turn(root: nn.Module, alone: bool = False, is_call: bool = False) -> AbstractContextManager[None]:
    """Keep other threads from changing a module or its parts inside a `with` block. `alone` keeps them out.

    Code that switches modes, builds or tries out a model must be alone with it. `is_call` marks `layer(x)`.
    """
    return Turn(root, alone, is_call) if lacks_turn(alone) else nullcontext()


_draws = 0
_drawing: list[int] = []


def note_draw() -> None:
    """Say that this thread takes numbers from a global generator."""
    global _draws
    if not torch.compiler.is_compiling():
        _thread.draws += 1
        _draws += 1


def generator_for(device: torch.device | str) -> torch.Generator | None:
    """Return what an unseeded draw takes its numbers from. None is the global generator."""
    if torch.compiler.is_compiling() or _thread.generator is None or torch.device(device).type != "cpu":
        note_draw()
        return None
    return _thread.generator


@contextlib.contextmanager
def drawing_apart() -> Iterator[None]:
    """Inside a `with` block, `kerasish.random` draws from a copy of the CPU's global generator."""
    before, _thread.generator = _thread.generator, torch.default_generator.clone_state()
    try:
        yield
    finally:
        _thread.generator = before


def count_draws() -> tuple[int, int]:
    """Return how many draws this thread has noted, and how many the others have."""
    return _thread.draws, _draws - _thread.draws


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Mark a `with` block that may draw at any time, as replayed steps do."""
    _drawing.append(threading.get_ident())
    try:
        yield
    finally:
        note_draw()
        _drawing.remove(threading.get_ident())


def others_are_drawing() -> bool:
    """Whether another thread is inside `drawing`."""
    return bool(set(_drawing) - {threading.get_ident()})


class _ThreadsMessages:
    """Stands in for a warning filter's regular expression, and matches in one thread only."""

    pattern = "(?!)"  # For code that copies the filters.

    def __init__(self, start: str) -> None:
        self.start, self.thread = start, threading.get_ident()

    def match(self, message: str) -> bool:
        return self.thread == threading.get_ident() and message.startswith(self.start)


@contextlib.contextmanager
def ignoring_warnings(start: str = "") -> Iterator[None]:
    """Hide this thread's warnings that begin so. `catch_warnings` would swap the filters of all threads."""
    filters: Any = warnings.filters
    messages = _ThreadsMessages(start)
    filters.insert(0, entry := ("ignore", messages, Warning, None, 0))
    try:
        yield
    finally:
        messages.thread = 0  # Another thread's `catch_warnings` may have copied the entry.
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def _forget_other_threads() -> None:
    global _queue_lock, _queue_changed
    _queue_lock = threading.RLock()
    _queue_changed, _queue[:] = threading.Condition(_queue_lock), filter(None, [_thread.turn])
    _drawing[:] = [thread for thread in _drawing if thread == threading.get_ident()]
    for lock in _locks:
        lock.forget_other_threads()
    for setting in _settings:
        setting.forget_other_threads()


def _dismiss_openmp_threads() -> None:
    """With GNU's OpenMP, a child would wait for ever for its parent's threads. The next kernel starts new ones."""
    if sys.platform == "linux" and (pause := torch_private.native_function("omp_pause_resource_all")):
        pause(1)  # omp_pause_soft


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_openmp_threads, after_in_child=_forget_other_threads)
