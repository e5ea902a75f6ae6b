import torch


def one_pass(source, seed=None, skip=0, max_batches=1):
    source.start_pass(seed, skip)
    return list(iter(lambda: source.read(max_batches), None))


def joined(source, part="x", **options):
    return torch.cat([getattr(block, part) for block in one_pass(source, **options)])
