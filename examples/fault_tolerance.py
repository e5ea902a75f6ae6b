"""An ordinary model is grown, pruned, damaged and repaired."""

import copy

import matplotlib.pyplot as plt

from kerasish import Input, Sequential, classic, layers, utils
from kerasish.datasets import fashion_mnist


def main(units=128, epochs=10, shares=(0, 0.2, 0.4, 0.6, 0.8, 0.9), trials=10):
    utils.set_random_seed(0)
    train, test = ((x.reshape(-1, 784) / 255, y) for x, y in fashion_mnist.load_sample())
    model = Sequential(
        [Input((784,)), layers.Dense(units // 2, "relu", name="hidden"), layers.Dense(10, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    for width in (units // 2, units):
        model = classic.widen(model, "hidden", width)
        model.fit(*train, epochs=epochs, verbose=0)
        print(f"With {width} units: {model.evaluate(*test, verbose=0)[1]:.3f}")

    def after(change, share, of, retrain):
        twin = copy.deepcopy(model)
        change(twin, share, of)
        if retrain:
            classic.repair(twin, *train, epochs=epochs // 2, verbose=0)
        return twin.evaluate(*test, verbose=0)[1]

    figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    for axes, of in zip(panels, ("units", "weights"), strict=True):
        failed = classic.fault_tolerance(model, *test, shares, of, trials=trials)
        curves = {
            "Failed at random": failed["accuracy"].mean(1),
            "Failed and repaired": [after(classic.damage, share, of, True) for share in shares],
            "Pruned": [after(classic.prune, share, of, False) for share in shares],
            "Pruned and retrained": [after(classic.prune, share, of, True) for share in shares],
        }
        for name, curve in curves.items():
            axes.plot(shares, curve, "o-", label=name)
            print(f"{name}, {shares[-1]:.0%} of the {of}: {curve[-1]:.3f}")
        axes.set(xlabel=f"Share of dead {of}", ylabel="Test accuracy")
        axes.legend()
    figure.savefig("fault_tolerance.png")
    plt.close(figure)
    return curves


if __name__ == "__main__":
    main()
