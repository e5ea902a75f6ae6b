import torch

from kerasish.utils import Progbar


def test_values_are_averaged_over_steps_unless_stateful(capsys):
    bar = Progbar(4, stateful_metrics=["rate"])
    bar.add(3, [("loss", torch.tensor(1.0, requires_grad=True)), ("rate", 0.5)])
    assert capsys.readouterr().out == ""
    bar.update(4, [("loss", 5), ("rate", 0.25)])
    assert capsys.readouterr().out.endswith("loss: 2.0000 - rate: 0.2500\n")
