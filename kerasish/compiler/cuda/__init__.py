"""A recording as a CUDA graph, on several streams."""
