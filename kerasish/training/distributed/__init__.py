"""Training and inference in the processes of a `torchrun` job."""
