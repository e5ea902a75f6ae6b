"""Fuzzy ART covers points with boxes. A higher vigilance makes them smaller, and so more."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import FuzzyART


def main(rows=600, vigilances=(0.7, 0.8, 0.9)):
    rng = np.random.default_rng(0)
    centres = np.array([[0.2, 0.25], [0.75, 0.2], [0.5, 0.55], [0.2, 0.8], [0.8, 0.8]])
    x = rng.normal(centres[rng.integers(5, size=rows)], 0.04).clip(0, 1)
    figure, panels = plt.subplots(1, len(vigilances), figsize=(4 * len(vigilances), 4), layout="constrained")
    counts = []
    for axes, vigilance in zip(panels, vigilances, strict=True):
        network = FuzzyART(vigilance)
        network.fit(x, epochs=10, verbose=0)
        axes.scatter(*x.T, c=network.predict(x) % 10, s=8, cmap="tab10", vmin=0, vmax=9)
        for low, rest in network.get_weights()[0].reshape(-1, 2, 2):
            axes.add_patch(plt.Rectangle(low, *(1 - rest - low), fill=False))
        axes.set(title=f"Vigilance {vigilance}: {network.categories} categories", xlim=(0, 1), ylim=(0, 1))
        counts.append(network.categories)
    figure.savefig("adaptive_resonance.png")
    plt.close(figure)
    print(f"Categories: {counts}", "Saved adaptive_resonance.png", sep="\n")
    return counts


if __name__ == "__main__":
    main()
