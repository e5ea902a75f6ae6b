"""`kerasish migrate`: rewrite programs for Keras 1, 2, 3 or `tensorflow.keras` so that they use kerasish."""
