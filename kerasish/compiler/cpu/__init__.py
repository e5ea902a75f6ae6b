"""Machine code for the float32 calls of a recording, made with LLVM through llvmlite.

torch's CPU kernels cost a microsecond or more each, and make one pass over memory per operation. Here `loops`
fuses neighbouring operations into one pass, `matmul` multiplies matrices, and a run of such kernels costs
one Python call. Nothing here knows a layer: whatever it cannot translate stays a call to torch.
"""
