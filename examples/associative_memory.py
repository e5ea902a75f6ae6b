"""Pictures of clothes recalled from noisy and partial cues. They are too much alike for Hebb's storage."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import BAM, ContinuousHopfield, Hopfield
from kerasish.datasets import fashion_mnist


def main(count=8):
    (images, labels), _ = fashion_mnist.load_sample()
    patterns = (images[np.unique(labels, return_index=True)[1][:count]] > 40) * 1.0
    cues = np.where(np.random.default_rng(0).random(patterns.shape) < 0.2, 1 - patterns, patterns)
    cues[::2, 14:] = 0.5  # Halfway between the two values means "unknown".
    shown = {"stored": patterns, "cue": cues}
    for name, memory in {
        "Hopfield,\nHebb": Hopfield(),
        "Hopfield,\npseudo-inverse": Hopfield("pseudo_inverse"),
        "continuous,\npseudo-inverse": ContinuousHopfield(storage="pseudo_inverse"),
    }.items():
        memory.partial_fit(patterns)
        shown[name] = memory.predict(cues)
    pairs = BAM("pseudo_inverse")
    pairs.fit(patterns, np.roll(patterns, -1, 0), verbose=0)
    shown["BAM: the\nnext picture"] = pairs.predict(cues)

    figure, grid = plt.subplots(len(shown), figsize=(count + 1.5, len(shown)), layout="constrained")
    for axes, (name, pictures) in zip(grid, shown.items(), strict=True):
        axes.imshow(np.hstack(pictures), cmap="gray_r", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    figure.savefig("associative_memory.png")
    plt.close(figure)
    right = {
        " ".join(name.split()): float((shown[name].round() == patterns).mean()) for name in list(shown)[2:5]
    }
    print(f"Share of pixels recalled: {right}", "Saved associative_memory.png", sep="\n")
    return right


if __name__ == "__main__":
    main()
