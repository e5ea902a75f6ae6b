"""Record a function of tensors once, and replay it as a flat list of kernel calls.

`recorder` writes down what torch ran, `passes` drops what need not run again, `binding` finds the cheapest
way to call each kernel, and `program` puts the calls in a loop over buffers that are allocated once.
"""

from kerasish.replay.graph import GraphProgram
from kerasish.replay.program import HAS_COMPILER, MOST_STEPS, Program
from kerasish.replay.recorder import Recording, TooLarge, Unrecordable, record
from kerasish.replay.verification import CompileError, compiling, verify, warn_of_fallback
