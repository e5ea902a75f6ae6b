"""Steepest descent and Newton's method on two functions, drawn on their contours."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.optimizers import SGD, Newton, minimize


def bowl(x):
    return x[0] ** 2 + 25 * x[1] ** 2


def quartic(x):
    """Two minima, with a saddle between them."""
    return (x[1] - x[0]) ** 4 + 8 * x[0] * x[1] - x[0] + x[1] + 3


def draw(axes, f, reach, resolution, runs, steps):
    grid = np.meshgrid(*[np.linspace(-reach, reach, resolution)] * 2)
    heights = f(grid)
    axes.contour(*grid, heights, np.quantile(heights, np.linspace(0.08, 0.95, 14) ** 2), colors="0.8")
    ends = {}
    for name, (start, optimizer) in runs.items():
        path = minimize(f, start, optimizer, steps)
        (line,) = axes.plot(*path.T, ".-", linewidth=1, label=name)
        axes.plot(*path[-1], "*", markersize=12, color=line.get_color())
        print(f"{f.__name__}, {name}: {path[0]} -> {path[1].round(6)} -> ... -> {path[-1].round(6)}")
        ends[name] = path[-1]
    axes.set(xlabel="$x_1$", ylabel="$x_2$", aspect="equal")
    axes.legend(loc="lower left", fontsize="small")
    return ends


def main(steps=60, resolution=200):
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5.5), layout="constrained")
    on_bowl = {
        "Steepest descent, rate 0.038": ((0.5, 0.5), SGD(0.038)),
        "Steepest descent, rate 0.01": ((0.5, 0.5), SGD(0.01)),
        "Newton": ((0.5, 0.5), Newton()),
    }
    on_quartic = {
        "Steepest descent": ((1.5, 0), SGD(0.02)),
        "Pure Newton, to a minimum": ((-1.5, 0), Newton(damped=False)),
        "Pure Newton, to the saddle": ((0.75, 0.75), Newton(damped=False)),
        "Damped Newton": ((0.75, 0.75), Newton()),
    }
    ends = draw(left, bowl, 0.7, resolution, on_bowl, steps)
    ends |= draw(right, quartic, 1.7, resolution, on_quartic, steps)
    left.set_title("$x_1^2 + 25 x_2^2$")
    right.set_title("$(x_2 - x_1)^4 + 8 x_1 x_2 - x_1 + x_2 + 3$")
    figure.savefig("descent_paths.png")
    plt.close(figure)
    print("Saved descent_paths.png")
    return ends


if __name__ == "__main__":
    main()
