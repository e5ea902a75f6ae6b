"""A map of Fashion-MNIST on which similar clothes lie together, and the ridges between its clusters."""

import matplotlib.pyplot as plt

from kerasish.classic import SOM
from kerasish.datasets import fashion_mnist


def main(side=14, rows=5000, epochs=5):
    (train, _), (test, _) = fashion_mnist.load_sample()
    som = SOM((side, side), sigma=side / 5, seed=0)
    som.fit(train[:rows] / 255, epochs=epochs)
    quality = som.evaluate(test / 255)

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 6), layout="constrained")
    pictures = som.get_weights()[0].reshape(side, side, 28, 28)
    left.imshow(pictures.swapaxes(1, 2).reshape(side * 28, -1), cmap="gray_r")
    left.set(title="Each unit's weights", xticks=[], yticks=[])
    figure.colorbar(right.imshow(som.u_matrix()), shrink=0.8)
    right.set(title="U-matrix: mean distance to the neighbours", xticks=[], yticks=[])
    figure.savefig("self_organising_map.png")
    plt.close(figure)
    print(quality, "Saved self_organising_map.png", sep="\n")
    return quality


if __name__ == "__main__":
    main()
