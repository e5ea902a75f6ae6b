"""A stand-in for a model, and a loop that feeds callbacks chosen logs."""

import json
from types import SimpleNamespace

from kerasish.callbacks import CallbackList, History


class FakeModel:
    """Its only weight is the number of the last epoch that ran."""

    def __init__(self, metrics=()):
        self.optimizer = SimpleNamespace(learning_rate=1.0)
        self.metrics, self.weight, self.saved = metrics, None, []
        self.stop_training = False

    def get_weights(self):
        return [self.weight]

    def set_weights(self, weights):
        [self.weight] = weights

    def save(self, path):
        self.saved.append(("model", path, self.weight))

    def save_weights(self, path):
        self.saved.append(("weights", path, self.weight))

    def save_backup(self, path):
        state = [self.weight, self.optimizer.learning_rate, self.position, self.hooks.get_state()]
        path.write_text(json.dumps(state))

    def restore_backup(self, path):
        self.weight, self.optimizer.learning_rate, self.position, states = json.loads(path.read_text())
        self.hooks.set_state(states)

    def fit(self, callbacks, logs, steps=2, interrupt_at=None, **params):
        """Run an epoch for each item of `logs`, which is a dict or a validation loss."""
        history = History()
        hooks = self.hooks = CallbackList([callbacks, history], self, epochs=len(logs), steps=steps, **params)
        self.stop_training, self.position = False, (0, 0)
        hooks.on_train_begin()
        for epoch in range(self.position[0], len(logs)):
            if self.position[1] == 0:
                hooks.on_epoch_begin(epoch)
            for batch in range(self.position[1], steps):
                if (epoch, batch) == interrupt_at:
                    raise KeyboardInterrupt
                self.weight, self.position = epoch, (epoch, batch + 1)
                if hooks.watches_batches("train"):
                    hooks.on_train_batch_end(batch, {"loss": 1 / (1 + epoch * steps + batch)})
            self.position = epoch + 1, 0
            given = logs[epoch]
            hooks.on_epoch_end(epoch, dict(given) if isinstance(given, dict) else {"val_loss": given})
            if self.stop_training:
                break
        hooks.on_train_end()
        return history
