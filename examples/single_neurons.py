"""One neuron under three rules: the perceptron classifies, Adaline fits, and Oja's rule finds a direction."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import Adaline, Hebb, Perceptron


def main(rows=300):
    rng = np.random.default_rng(0)
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    x = rng.normal(size=(rows, 2)) @ [[1.2, 0.6], [0, 0.5]]

    side = x @ [1, -2] + 0.5
    apart, labels = x[abs(side) > 0.2], np.where(side[abs(side) > 0.2] > 0, "below", "above")
    perceptron = Perceptron()
    epochs = len(perceptron.fit(apart, labels, epochs=100, verbose=0).epoch)
    grid = np.stack(np.meshgrid(*[np.linspace(-3.5, 3.5, 50)] * 2), -1)
    left.contour(
        *grid.T, perceptron.decision_function(grid.reshape(-1, 2)).reshape(50, 50).T, [0], colors="k"
    )
    left.scatter(*apart.T, c=labels == "below", s=10, cmap="coolwarm")
    left.set_title(f"Perceptron: separated in {epochs} epochs")

    y = x @ [1.5, -1] + rng.normal(0, 0.2, rows)
    steps = Adaline(learning_rate=0.1, use_bias=False).trace(x, y).kernels[..., 0]
    best = np.linalg.lstsq(x, y, rcond=None)[0]
    middle.plot(steps)
    middle.hlines(best, 0, rows, "k", "dashed")
    middle.set(title="Adaline: weights, and those of least squares", xlabel="rows seen")

    oja = Hebb(rule="oja", seed=0)
    oja.fit(x, epochs=5, verbose=0)
    direction = oja.get_weights()[0][:, 0]
    right.scatter(*x.T, s=10, color="0.7")
    right.axline((0, 0), direction)
    right.set(title="Oja's rule: the first principal component", aspect="equal")

    figure.savefig("single_neurons.png")
    plt.close(figure)
    results = {
        "accuracy": perceptron.evaluate(apart, labels)["accuracy"],
        "distance from least squares": float(np.linalg.norm(steps[-1] - best)),
        "cosine with the component": float(
            abs(direction @ np.linalg.svd(x)[2][0]) / np.linalg.norm(direction)
        ),
    }
    print(results, "Saved single_neurons.png", sep="\n")
    return results


if __name__ == "__main__":
    main()
