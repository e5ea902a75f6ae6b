import pytest
from torch import nn

from examples import character_gpt, transfer_learning, translate_dates


def test_the_gpt_learns_a_text_that_needs_context(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("aabbab" * 200)
    loss, text = character_gpt.main(path, steps=300, layers=1, heads=2, width=32, context=8, written=20)
    assert loss < 0.3 and len(text) == 28 and text.startswith("aabbab" * 2)
    with pytest.raises(SystemExit, match="needs more than 2000"):
        character_gpt.main(path, context=200)


def test_the_translator_reads_the_year_from_the_words():
    right = translate_dates.main(rows=3200, epochs=8, width=32, depth=1, held_out=50)
    assert right[:, :4].mean() > 0.8  # A guess gets 0.3.


class Pooled(dict):
    pooler_output = property(lambda self: self["pooled"])


class SmallBackbone(nn.Module):
    """Has the parts of transformers's ResNetModel that the example names."""

    def __init__(self):
        super().__init__()
        self.embedder = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.BatchNorm2d(32))
        self.encoder = nn.Module()
        self.encoder.stages = nn.Sequential(nn.ReLU(), nn.Conv2d(32, 256, 4))

    def forward(self, x):
        return Pooled(pooled=self.encoder.stages(self.embedder(x)))


def test_transfer_trains_the_head_and_then_the_last_stage(capsys):
    accuracies = transfer_learning.main(SmallBackbone, rows=640, test_rows=200, side=16, epochs=2)
    printed = capsys.readouterr().out
    assert "New head: 2,570 trainable" in printed and "Fine-tuned: 133,898 trainable" in printed
    assert 0.4 < accuracies[0] < accuracies[1]
