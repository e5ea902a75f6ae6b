import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from kerasish.callbacks import ProgressBar, progress_bar

LINE = "Epoch 2/5 - 64 steps - 1.0s - 16ms/step - loss: 0.2500 - f1: 0.7500 - rate: 1.0000e-05\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def show(monkeypatch):
    """Run steps of 1/64 s on a made-up clock, and return the output and how often the logs were read."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(progress_bar, "time", clock)
    monkeypatch.setenv("COLUMNS", "120")

    def show(stream, verbose, count=64, total=64, has_logs=True):
        monkeypatch.setattr(sys, "stdout", stream)
        reads = []
        with ProgressBar(verbose, total, "Epoch 2/5") as bar:
            for _ in range(count):
                clock.now += 1 / 64
                bar.advance(1, lambda: reads.append(1) or {"loss": 0.5})
            bar.finish({"loss": 0.25, "f1": np.array([0.5, 1]), "rate": 1e-5} if has_logs else None)
        return stream.getvalue(), len(reads)

    return show


@pytest.mark.parametrize("stream, verbose", [(io.StringIO, 1), (io.StringIO, "auto"), (Terminal, 2)])
def test_one_plain_line(show, stream, verbose):
    assert show(stream(), verbose) == (LINE, 0)


@pytest.mark.parametrize("stream", [Terminal, Notebook])
@pytest.mark.parametrize("total, position", [(64, "14/64 |"), (None, "14 steps")])
def test_a_bar_gives_way_to_the_line(show, stream, total, position):
    output, reads = show(stream(), "auto", total=total)
    assert position in output and "loss: 0.5000" in output and "\x1b" not in output
    assert output.rpartition("\r")[2] == (LINE.replace("64 steps", f"64/64 |{'#' * 20}|") if total else LINE)
    assert reads == 9


def test_a_quick_epoch_leaves_a_bar_too(show):
    class UnicodeTerminal(Terminal):
        encoding = "UTF-8"

    output, reads = show(UnicodeTerminal(), 1, count=2, total=4)
    assert output.startswith(f"Epoch 2/5 - 2/4 |{'█' * 10:20}| - 31ms") and reads == 0


def test_a_line_that_is_too_wide_for_the_terminal_is_folded(show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    lines = show(Terminal(), 1, count=2)[0].splitlines()
    assert lines[0].endswith("/step") and lines[1:] == ["  loss: 0.2500 - f1: 0.7500", "  rate: 1.0000e-05"]
    assert show(io.StringIO(), 1)[0] == show(Terminal(), 2)[0] == LINE


def test_silence(show):
    assert show(Terminal(), 0) == ("", 0)
    assert show(io.StringIO(), 1, has_logs=False) == ("", 0)


def test_a_short_job_needs_no_tqdm(show, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert show(Terminal(), 1, count=3, has_logs=False) == ("", 0)


def test_an_unknown_verbosity():
    with pytest.raises(ValueError, match="verbose"):
        ProgressBar("loud", 1)


def test_the_time_per_step_leaves_out_skipped_steps(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    bar = ProgressBar(2, 10)
    bar.skip(8)
    now[0] = 4.0
    bar.advance(2)
    bar.finish({})
    assert capsys.readouterr().out == "10 steps - 4.0s - 2.0s/step\n"


def test_an_output_that_lacks_letters_or_is_absent(monkeypatch):
    for output in None, io.TextIOWrapper(io.BytesIO(), "cp1252"):
        monkeypatch.setattr(sys, "stdout", output)
        ProgressBar(1, 1).finish({"\N{GREEK SMALL LETTER ALPHA}": 1})
    assert output.buffer.getvalue().rstrip().endswith(rb"\u03b1: 1")
