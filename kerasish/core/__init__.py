"""What every other part stands on: tensors, nests, names, the registry, files, threads and the GPU."""
