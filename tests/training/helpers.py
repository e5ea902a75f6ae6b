import contextlib
from unittest import mock

import kerasish


@contextlib.contextmanager
def count_eager_steps():
    """Yield a list that gets an entry for each training step that is not replayed."""
    steps, original = [], kerasish.Model._train_eagerly

    def counted(model, batch):
        steps.append(model)
        return original(model, batch)

    with mock.patch.object(kerasish.Model, "_train_eagerly", counted):
        yield steps
