"""Carrying masks and logits through code that knows nothing of them: functions, torch modules, users' layers.

While such code holds a tagged tensor, a torch function mode sees each call and tags its result.
`follower` is that mode. `rules` and `modules` say what each function does to a mask, and `logits` to logits.
"""

from kerasish.core.propagation.follower import apart, call, keeping_logits, notice

__all__ = ["apart", "call", "keeping_logits", "notice"]
