"""Gaussians on k-means centers tell two spirals apart."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import RBFNetwork


def spirals(rows, rng):
    sides, turns = rng.choice([-1, 1], rows), np.sqrt(rng.uniform(0.01, 1, rows))
    points = sides * turns * np.exp(4j * np.pi * turns)
    return np.stack([points.real, points.imag], 1) + rng.normal(0, 0.035, (rows, 2)), sides


def main(units=80, rows=1000, resolution=200):
    rng = np.random.default_rng(0)
    (x, y), (x_test, y_test) = spirals(rows, rng), spirals(rows, rng)
    network = RBFNetwork(units, width=0.15, ridge=1e-2, seed=0)
    network.fit(x, y)
    accuracy = (np.sign(network.predict(x_test)) == y_test).mean()
    print(f"Test accuracy: {accuracy:.3f}")

    grid = np.stack(np.meshgrid(*[np.linspace(-1.2, 1.2, resolution)] * 2), -1)
    heights = network.predict(grid.reshape(-1, 2)).reshape(resolution, resolution)
    figure, axes = plt.subplots(figsize=(6, 6), layout="constrained")
    axes.imshow(heights, "coolwarm", vmin=-2, vmax=2, origin="lower", extent=(-1.2, 1.2, -1.2, 1.2))
    axes.scatter(*x.T, 4, y, cmap="coolwarm")
    axes.plot(*network.centers.numpy().T, "k+", label="Centers")
    axes.legend()
    figure.savefig("radial_basis.png")
    plt.close(figure)
    return accuracy


if __name__ == "__main__":
    main()
