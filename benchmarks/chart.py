"""Draw the README's chart from what `run.py --json` wrote.

python benchmarks/chart.py figures.json docs/speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from run import speedup


def main(figures, picture):
    ratios = {name: speedup(peers, "step") for name, peers in json.loads(Path(figures).read_text()).items()}
    figure, axes = plt.subplots(figsize=(7, 2.9), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2a6f97", height=0.65)
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="0.3", linewidth=1, linestyle=":")
    axes.invert_yaxis()
    axes.set_title(
        "Training speed over the best Keras back end (dotted line), two CPU cores", fontsize=10, loc="left"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
