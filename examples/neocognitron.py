"""A neocognitron that has seen only centered images, tested on shifted ones beside nearest-neighbour matching."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import Neocognitron
from kerasish.datasets import fashion_mnist


def main(rows=2000, test_rows=1000, planes=(16, 48), shifts=(0, 1, 2, 3, 4)):
    (x, y), (x_test, y_test) = fashion_mnist.load_sample()
    x, x_test = (np.pad(images / 255, ((0, 0), (4, 4), (4, 4))) for images in (x[:rows], x_test[:test_rows]))
    network = Neocognitron(planes, seed=0)
    network.fit(x, y[:rows], epochs=3)

    def nearest(images):
        known = x.reshape(rows, -1)
        return y[((known**2).sum(1) - 2 * images.reshape(test_rows, -1) @ known.T).argmin(1)]

    figure, panels = plt.subplot_mosaic(
        [[name, "curve"] for name in ("S1", "C1", "S2", "C2")], figsize=(12, 4.5)
    )
    accuracies = {}
    for name, predict in {"Neocognitron": network.predict, "Nearest neighbour": nearest}.items():
        answers = [predict(np.roll(x_test, (shift, shift), (1, 2))) for shift in shifts]
        accuracies[name] = (answers == y_test[:test_rows]).mean(1)
        print(name, accuracies[name].round(3))
        panels["curve"].plot(shifts, accuracies[name], "o-", label=name)
    panels["curve"].set(xlabel="Pixels down and to the right", ylabel="Accuracy", xticks=shifts, ylim=(0, 1))
    panels["curve"].legend()
    for name, cells in list(network.responses(x_test[:1]).items())[1:]:
        panels[name].imshow(np.hstack(cells[0].transpose(2, 0, 1)[:8]), "gray_r")
        panels[name].set(ylabel=name, xticks=[], yticks=[])
    figure.savefig("neocognitron.png", bbox_inches="tight")
    plt.close(figure)
    return accuracies


if __name__ == "__main__":
    main()
