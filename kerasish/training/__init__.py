"""`compile`, the training step, and the one loop behind `fit`, `evaluate` and `predict`."""
