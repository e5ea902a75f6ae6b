import contextlib
from unittest import mock

from kerasish.training.step import Step


@contextlib.contextmanager
def count_eager_steps():
    """Yield a list that gets an entry for each training step that is not replayed."""
    steps, original = [], Step.train_eagerly

    def counted(step, batch):
        steps.append(step.model)
        return original(step, batch)

    with mock.patch.object(Step, "train_eagerly", counted):
        yield steps
