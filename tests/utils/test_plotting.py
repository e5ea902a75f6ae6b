import itertools
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kerasish import Input, Model, Sequential, layers
from kerasish.utils import plot_model
from kerasish.utils.graph_layout import lay_out

SIZES = st.lists(st.tuples(st.integers(10, 200), st.integers(10, 90)), min_size=10, max_size=10)
EDGES = st.sets(st.sampled_from(list(itertools.combinations(range(10), 2))), min_size=5, max_size=20)


def overlap(first, second):
    return all(first[i] < second[i + 2] - 1e-6 and second[i] < first[i + 2] - 1e-6 for i in (0, 1))


@given(SIZES, EDGES.map(sorted))
def test_edges_join_their_boxes_and_nothing_runs_through_a_box(sizes, edges):
    layout = lay_out(sizes, edges)
    boxes = [
        (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
        for (x, y), (w, h) in zip(layout.centres, sizes, strict=True)
    ]
    assert not any(itertools.starmap(overlap, itertools.combinations(boxes, 2)))
    for (source, target), route in zip(edges, layout.routes, strict=True):
        for (x, y), box, side in ((route[0], boxes[source], 3), (route[-1], boxes[target], 1)):
            assert box[0] < x < box[2] and y == pytest.approx(box[side])
        for (x0, y0), (x1, y1) in itertools.pairwise(route):
            assert not any(overlap((min(x0, x1), y0, max(x0, x1), y1), box) for box in boxes)


def texts(picture):
    return [text.get_text() for text in picture.figure.axes[0].texts]


def nested():
    inner = Sequential(
        [Input((3,)), layers.Dense(3, "relu", trainable=False, name="$\\bad{ <b>")], name="inner"
    )
    x = Input((3,), name="x")
    return Model(x, [inner(inner(x)) + x, torch.nn.Linear(3, 2)(x)])


def test_options_decide_the_text():
    bare = texts(plot_model(nested(), None, show_layer_names=False))
    assert sorted(bare) == ["InputLayer", "Linear", "Sequential", "Sequential", "add"]
    options = {"expand_nested": True, "show_layer_activations": True, "show_trainable": True}
    full = "|".join(texts(plot_model(nested(), None, True, True, **options)))
    assert "<b> (Dense)|activation: relu|in: (None, 3)|out: (None, 3)|dtype: float32|not trainable" in full


def test_files_and_notebooks(tmp_path):
    picture = plot_model(nested(), tmp_path / "a.png", rankdir="LR", expand_nested=True, dpi=30)
    with Image.open(tmp_path / "a.png") as image:
        assert image.width > 2 * image.height
    assert picture._repr_png_().startswith(b"\x89PNG")
    plot_model(nested(), tmp_path / "a.svg", expand_nested=True)
    assert not [part for part in ElementTree.parse(tmp_path / "a.svg").iter() if part.tag.endswith("}b")]


def test_models_without_a_graph():
    class Plain(Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1, name="only")

        def call(self, x):
            return self.dense(x)

    model = Plain()
    with pytest.raises(ValueError, match="not built"):
        plot_model(model, None)
    model(torch.ones(1, 2))
    assert texts(plot_model(model, None, show_shapes=True)) == ["only (Dense)"]
