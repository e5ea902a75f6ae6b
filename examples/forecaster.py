"""An LSTM forecasts the next value of a series, against the naive forecast that nothing changes."""

import argparse
import csv
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from kerasish import Input, Sequential, callbacks, layers, optimizers, utils

SUNSPOTS = Path(__file__).parent / "data" / "sunspots.csv"


def read_series(path, column=None):
    """Return the name and the values of one column, by default the last, of a CSV file with a header."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        rows, names = list(reader), reader.fieldnames or [""]
    column = column or names[-1]
    if column not in names:
        raise SystemExit(f"{path} has no column {column!r}. It has {names}.")
    try:
        return column, np.asarray_chkfinite([float(row[column]) for row in rows], "float32")
    except ValueError as error:
        raise SystemExit(f"Column {column!r} of {path} needs a number in every row: {error}.") from None


def main(path=SUNSPOTS, column=None, window=20, epochs=200):
    utils.set_random_seed(0)
    name, series = read_series(path, column)
    if len(series) < 5 * window:
        raise SystemExit(f"A window of {window} needs {5 * window} values, but {path} has {len(series)}.")

    # Split by time, and scale by the training part alone, so that nothing of the future leaks in.
    validation_start, test_start = int(0.65 * len(series)), int(0.8 * len(series))
    past = series[:validation_start]
    step = np.diff(past).std() or 1.0
    scaled = ((series - past.mean()) / (past.std() or 1.0))[:, None]
    # The target is the change after each window, so an output of zero is the naive forecast.
    changes = np.diff(series)[window - 1 :, None] / step

    def windows(first_target, end, **options):
        bounds = {"start_index": first_target - window, "end_index": end - 1}
        return utils.timeseries_dataset_from_array(scaled, changes, window, **bounds, **options)

    model = Sequential([Input((window, 1)), layers.LSTM(32), layers.Dense(1)])
    model.compile(optimizers.Adam(0.005), "mse")
    model.fit(
        windows(window, validation_start, batch_size=16, shuffle=True),
        validation_data=windows(validation_start, test_start),
        epochs=epochs,
        callbacks=[callbacks.EarlyStopping(patience=20, restore_best_weights=True)],
        verbose=0,
    )

    truth, naive = series[test_start:], series[test_start - 1 : -1]
    forecast = naive + step * model.predict(windows(test_start, len(series)), verbose=0)[:, 0]
    error, naive_error = np.abs(forecast - truth).mean(), np.abs(naive - truth).mean()
    print(f"Forecasting the column {name!r}")
    print(f"Mean absolute error on the last {len(truth)} values: LSTM {error:.3g}, naive {naive_error:.3g}")

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    axes.plot(range(test_start, len(series)), truth, "k", label="Observed")
    axes.plot(range(test_start, len(series)), forecast, ".-", label="LSTM, one step ahead")
    axes.set_xlabel("Row")
    axes.set_ylabel(name, parse_math=False)
    axes.legend()
    figure.savefig("forecaster.png")
    plt.close(figure)
    print("Saved forecaster.png")
    return error, naive_error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", default=SUNSPOTS, help="a CSV file with a header, oldest row first"
    )
    parser.add_argument("--column", help="the column to forecast (default: the last)")
    parser.add_argument("--window", type=int, default=20, help="how many past values the model sees")
    main(**vars(parser.parse_args()))
