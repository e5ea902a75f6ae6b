"""Random sequences of freezing and thawing a torch module, against the table in docs/models.md."""

import copy
import random

import torch
from torch import nn

from kerasish import Input, Sequential, layers, optimizers

X = torch.randn(8, 2, generator=torch.Generator().manual_seed(0)) + 3
PARTS = "", "0", "1", "1.0", "1.1", "2"  # Each comes before its own parts.
LEAVES, NORMS = {"0", "1.0", "1.1", "2"}, {"1.1", "2"}


def backbone():
    return nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.BatchNorm1d(2)
    )


def inside(part):
    return {other for other in PARTS if other.startswith(part)}


def switch(members, parts, is_on):
    (members.update if is_on else members.difference_update)(parts)


class Reference:
    """Each attribute is a set of parts."""

    def __init__(self):
        self.learning, self.training = set(LEAVES), set(PARTS)
        self.flag_is_off, self.own_flag_is_off, self.frozen_by_flag = set(), set(), set()
        self.joined_in_training, self.open = set(), set()

    def trainable(self, part, is_on):
        parts = inside(part)
        switch(self.own_flag_is_off, {part}, not is_on)
        if is_on:
            parts -= {inner for own in self.own_flag_is_off & parts for inner in inside(own)}
            self.learning |= self.frozen_by_flag & parts
            self.frozen_by_flag -= parts
        else:
            self.frozen_by_flag |= self.learning & parts
            self.learning -= parts
        switch(self.flag_is_off, parts, not is_on)

    def join(self, early_flags):
        self.joined_in_training = {part for part in self.training if not self.learning & inside(part)}
        self.training = set()
        for part in PARTS:  # No one saw in which order these were set.
            if part in early_flags:
                self.trainable(part, early_flags[part])

    def fit(self):
        self.joined_in_training = {
            part for part in self.joined_in_training if not self.learning & inside(part)
        }
        awake = self.joined_in_training | self.flag_is_off
        resting = [inside(part) for part in PARTS if part not in awake and not self.learning & inside(part)]
        # The table leaves open what `train()` does, after joining, to a part that is frozen in torch's way only.
        self.open = set().union(*map(inside, self.training)) - self.learning - self.flag_is_off
        return self.learning, NORMS.difference(self.flag_is_off, self.open, *resting)


def moved_by_fit(model):
    module = model.layers[0]
    before = copy.deepcopy(module.state_dict())
    model.fit(X, X[:, 0], verbose=0)
    moved = [
        key.rpartition(".") for key, value in module.state_dict().items() if not value.equal(before[key])
    ]
    return tuple({part for part, _, name in moved if name == kind} for kind in ("weight", "running_var"))


def check_sequence(seed):
    torch.manual_seed(seed)
    rng, module, model, reference, early_flags, log = (
        random.Random(seed),
        backbone(),
        None,
        Reference(),
        {},
        [],
    )
    changes = ["trainable", "trainable", "requires_grad_", "train"]
    later = rng.choices([*changes * 3, "model.trainable", "deepcopy", "fit"], k=rng.randrange(12))
    for action in [*rng.choices([*changes, "deepcopy"], k=rng.randrange(4)), "join", *later, "fit"]:
        part, is_on = rng.choice(PARTS), rng.random() < 0.4
        log.append((action, part, is_on))
        if action == "trainable":
            module.get_submodule(part).trainable = is_on
            (reference.trainable if model else early_flags.__setitem__)(part, is_on)
        elif action == "model.trainable":
            model.trainable, model.layers[1].trainable = is_on, True
            reference.trainable("", is_on)
        elif action == "requires_grad_":
            module.get_submodule(part).requires_grad_(is_on)
            switch(reference.learning, inside(part) & LEAVES, is_on)
        elif action == "train":
            module.get_submodule(part).train(is_on)
            switch(reference.training, inside(part), is_on)
        elif action == "deepcopy":
            module, model = copy.deepcopy((module, model))
        elif action == "join":
            model = Sequential([Input((2,)), module, layers.Dense(1)])
            # The decay moves every weight that trains, whatever its gradient.
            model.compile(optimizers.SGD(0.01, weight_decay=1.0), "mse", run_eagerly=True)
            reference.join(early_flags)
        else:
            expected, (weights, statistics) = reference.fit(), moved_by_fit(model)
            assert (weights, statistics - reference.open) == expected, f"seed {seed}: {log}"


def test_weights_and_statistics_move_as_the_docs_say():
    for seed in (*range(60), 642):  # In the last, a flag thaws beside weights that `requires_grad_` thawed.
        check_sequence(seed)
