"""The threads or processes that fetch a PyDataset's batches ahead of time."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import pickle
import random
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kerasish.core.tree import Tree
from kerasish.data.py_dataset import PyDataset
from kerasish.data.source import pass_seed

# In a worker process: the dataset, under the file that it came from, or under None if it came with the process.
_received: dict[Path | None, Any] = {}


def worker_seed() -> int | None:
    """Return the seed of this process if it is a worker of a DataLoader or a PyDataset."""
    return torch.initial_seed() if _received or torch.utils.data.get_worker_info() is not None else None


@contextlib.contextmanager
def _sending(name: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, AttributeError, ImportError, TypeError) as error:
        raise TypeError(
            f"With `use_multiprocessing=True`, {name} must be sent to new processes, but cannot be: {error}. "
            "Define its class at the top level of a .py file, not in a notebook, a function or the `__main__` "
            "block, and keep no lambda or open file in it. Or use threads: `use_multiprocessing=False`."
        ) from error


def _start_worker(dataset: PyDataset | None) -> None:
    _received[None] = dataset
    torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.


def _fetch_in_worker(name: str, path: Path | None, seed: int, index: int) -> Tree:
    if path is not None and path not in _received:
        _received.clear()
        with path.open("rb") as file, _sending(name):
            _received[path] = pickle.load(file)
    # Forked workers would otherwise all draw the same "random" augmentations.
    batch_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
    random.seed(batch_seed)
    np.random.seed(batch_seed)
    torch.default_generator.manual_seed(batch_seed)
    return _received[path][index]


def _pickled(dataset: PyDataset, folder: str) -> Path | None:
    """Return None for a dataset with multiprocessing's locks or queues, which only a starting process can get."""
    with _sending(type(dataset).__name__), (path := Path(folder, "dataset")).open("wb") as file:
        try:
            pickle.dump(dataset, file, pickle.HIGHEST_PROTOCOL)
        except RuntimeError:
            return None
    return path


def _ahead(
    pool: futures.Executor, fetch: Callable[[int], Tree], indices: Iterable[int], count: int
) -> Iterator[Tree]:
    submitted = (pool.submit(fetch, index) for index in indices)
    queue = collections.deque(itertools.islice(submitted, count))
    try:
        while queue:
            batch = queue.popleft().result()
            queue.extend(itertools.islice(submitted, 1))
            yield batch
    finally:
        futures.wait([future for future in queue if not future.cancel()])


class Workers:
    """Fetches the passes over a dataset. Each sees the dataset as it is when that pass starts.

    Threads and forked processes start at once, so every pass has its own. A spawned process takes seconds to
    import torch: it stays until `close`, and reads each pass's dataset from a temporary file.
    """

    _pool: futures.Executor | None = None
    _count = 0

    def close(self) -> None:
        """Stop the processes."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def fetch(
        self, dataset: PyDataset, indices: Iterable[int], seed: int | None
    ) -> Generator[Tree, None, None]:
        """Yield the batches in the order of `indices`. Closing the generator ends the pass."""
        if dataset.workers < (1 if dataset.use_multiprocessing else 2):
            yield from (dataset[index] for index in indices)
        elif dataset.use_multiprocessing:
            yield from self._from_processes(dataset, indices, pass_seed(seed))
        else:
            with futures.ThreadPoolExecutor(dataset.workers) as pool:
                yield from _ahead(pool, dataset.__getitem__, indices, dataset.max_queue_size)

    def _from_processes(self, dataset: PyDataset, indices: Iterable[int], seed: int) -> Iterator[Tree]:
        name, path, forks = type(dataset).__name__, None, multiprocessing.get_start_method() == "fork"
        with contextlib.ExitStack() as stack:
            if not forks:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                path = _pickled(dataset, folder)
            if path is None or dataset.workers != self._count:
                self.close()
            if path is None:
                stack.callback(self.close)
            if self._pool is None:
                self._count = dataset.workers
                self._pool = futures.ProcessPoolExecutor(
                    self._count, initializer=_start_worker, initargs=(None if path else dataset,)
                )
            fetch = functools.partial(_fetch_in_worker, name, path, seed)
            try:
                yield from _ahead(self._pool, fetch, indices, dataset.max_queue_size)
            except futures.BrokenExecutor as error:
                if not forks:
                    error.add_note(
                        f"Each worker of {name} imports your script anew. Define the class at the top level of a "
                        ".py file, and train under `if __name__ == '__main__':`."
                    )
                raise
