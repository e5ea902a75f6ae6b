"""Starting afresh within one process."""

from kerasish import mixed_precision
from kerasish.core import names


def clear_session() -> None:
    """Start the numbering of default names again, and forget the global precision policy."""
    names.reset_names()
    mixed_precision.set_global_policy(None)
