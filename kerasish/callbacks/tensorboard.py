"""Logs for TensorBoard, through torch's writer."""

import os
from typing import TYPE_CHECKING

import numpy as np

from kerasish import processes
from kerasish.callbacks.base import Logs
from kerasish.callbacks.periodic import PeriodicCallback, frequency
from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.tensors import to_numpy

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard(PeriodicCallback):
    """Write the logs to the runs "train" and "validation" in `log_dir`, under Keras's tags.

    Every `histogram_freq` epochs the weights are written as histograms. `update_freq`, "batch" or a number of
    batches, adds the running means within an epoch. It needs the "tensorboard" extra.
    """

    def __init__(
        self, log_dir: PathLike = "logs", histogram_freq: int = 0, *, update_freq: int | str = "epoch"
    ) -> None:
        self._writer_class = arguments.import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.log_dir = os.fspath(log_dir)
        self.histogram_freq = arguments.integer("histogram_freq", histogram_freq, minimum=0)
        self.update_freq = frequency("update_freq", 1 if update_freq == "batch" else update_freq)
        self._writers: dict[str, SummaryWriter] = {}
        self._in_fit = False

    def _frequency(self) -> int | str:
        return self.update_freq

    def _writer(self, run: str) -> "SummaryWriter":
        if run not in self._writers:
            self._writers[run] = self._writer_class(os.path.join(self.log_dir, run))
        return self._writers[run]

    def _write(self, run: str, tag: str, logs: Logs, step: int) -> None:
        for name, value in logs.items():
            array = to_numpy(value)
            if array.dtype.kind in "biuf" and processes.rank() == 0:
                for index, number in enumerate(array.flat):
                    suffix = f"/{index}" if array.size > 1 else ""
                    self._writer(run).add_scalar(tag.format(name) + suffix, float(number), step)

    def _flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def _close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._close()
        self._in_fit, self._last_batch = True, -1

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._count_batch(batch):
            self._write("train", "batch_{}", logs or {}, self._batches_seen)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        training = {name: value for name, value in (logs or {}).items() if not name.startswith("val_")}
        validation = {name[4:]: value for name, value in (logs or {}).items() if name.startswith("val_")}
        if (optimizer := getattr(self.model, "optimizer", None)) is not None:
            training.setdefault("learning_rate", float(optimizer.learning_rate))
        self._write("train", "epoch_{}", training, epoch)
        self._write("validation", "epoch_{}", validation, epoch)
        if self.histogram_freq and epoch % self.histogram_freq == 0 and processes.rank() == 0:
            self._write_histograms(epoch)
        self._flush()

    def _write_histograms(self, epoch: int) -> None:
        names = {id(tensor): name for name, tensor in self.model.state_dict(keep_vars=True).items()}
        for weight in self.model.weights:
            # The weights of a plain torch module have no `path`.
            name = getattr(weight, "path", None) or names[id(weight)]
            values = to_numpy(weight).astype("float64")
            if (finite := values[np.isfinite(values)]).size:
                self._writer("train").add_histogram(f"{name}/histogram", finite, epoch)

    def on_test_end(self, logs: Logs | None = None) -> None:
        step = int(getattr(getattr(self.model, "optimizer", None), "iterations", 0))
        self._write("validation", "evaluation_{}_vs_iterations", logs or {}, step)
        if self._in_fit:
            self._flush()
        else:
            self._close()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._close()
        self._in_fit = False
