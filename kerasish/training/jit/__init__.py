"""When a model's step may be compiled, and the compiled steps that it keeps."""
