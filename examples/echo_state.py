"""An echo state network learns the chaotic Mackey-Glass series, and then continues it from its own outputs."""

import matplotlib.pyplot as plt
import numpy as np

from kerasish.classic import EchoStateNetwork


def mackey_glass(length, delay=17, substeps=10):
    """dx/dt = 0.2 x(t - delay) / (1 + x(t - delay)^10) - 0.1 x, sampled once a unit of time and centered."""
    x = [1.2] * (delay * substeps + 1)
    for _ in range((length + 500) * substeps):
        past = x[-1 - delay * substeps]
        x.append(x[-1] + (0.2 * past / (1 + past**10) - 0.1 * x[-1]) / substeps)
    return np.array(x[::substeps][-length:]) - 0.9


def main(units=500, steps=4000, horizon=1500):
    series = mackey_glass(steps + horizon)
    network = EchoStateNetwork(units, spectral_radius=1.25, leak_rate=0.3, ridge=1e-8, washout=200, seed=0)
    network.fit(series[:steps], series[1 : steps + 1])
    truth, forecast = series[steps:], network.forecast(horizon)
    one_step = network.predict(series[:-1])[steps - 1 :]
    errors = [np.sqrt(np.mean(gap**2)) / truth.std() for gap in (one_step - truth, (forecast - truth)[:84])]
    print("NRMSE one step ahead: {:.1e}; over 84 steps of running freely: {:.1e}".format(*errors))

    figure, (top, bottom) = plt.subplots(2, figsize=(11, 5), sharex=True, layout="constrained")
    top.plot(truth, color="0.7", linewidth=3, label="Mackey-Glass")
    top.plot(forecast, linewidth=1, label="Running freely")
    top.legend(loc="lower left", ncols=2)
    bottom.semilogy(abs(forecast - truth))
    bottom.set(xlabel="Steps after training", ylabel="Error")
    figure.savefig("echo_state.png")
    plt.close(figure)
    return errors


if __name__ == "__main__":
    main()
