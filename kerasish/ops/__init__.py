"""Keras's tensor functions, with NumPy's semantics.

They take tensors, arrays, Python numbers and symbolic tensors. A Python number adopts the type of the tensor
beside it, and a 64-bit tensor is never cast down.
"""

from kerasish.ops import image, linalg, nn
from kerasish.ops.core import *
from kerasish.ops.creation import *
from kerasish.ops.elementwise import *
from kerasish.ops.indexing import *
from kerasish.ops.linalg import *
from kerasish.ops.nn import *
from kerasish.ops.reductions import *
from kerasish.ops.shaping import *
