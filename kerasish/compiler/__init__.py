"""Record a function of tensors once, and replay it as a flat list of kernel calls.

`trace` writes down what torch ran, `rewrite` drops what need not run again, `binding` finds the cheapest
way to call each kernel, and `program` puts the calls in a loop over buffers that are allocated once.
"""

from kerasish.compiler.cuda.cuda_graph import GraphProgram
from kerasish.compiler.program import HAS_COMPILER, MOST_STEPS, Program
from kerasish.compiler.trace import Recording, TooLarge, Unrecordable, record
from kerasish.compiler.verification import CompileError, compiling, verify, warn_of_fallback
