"""The state of Keras 2's optimizers, in the order in which Keras 3 lists it."""

from kerasish.saving import legacy
from kerasish.saving.containers import Contents
from kerasish.saving.layout import Layout


def convert(layout: Layout, contents: Contents) -> None:
    """Put the arrays where a `.keras` file has them."""
    if contents.legacy:
        legacy.add_optimizer_state(layout.layers[""], contents)
