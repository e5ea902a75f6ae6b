import numpy as np
import pytest

import kerasish
from kerasish import layers, losses


@pytest.mark.parametrize("name", ["mean_squared_error", "binary_crossentropy", "categorical_crossentropy"])
def test_a_loss_function_is_a_node_of_a_graph_that_can_be_saved(name, keras, tmp_path):
    inputs = kerasish.Input((3,))
    outputs = layers.Dense(3, "softmax")(inputs)
    loss = getattr(losses, name)(inputs, outputs)
    assert loss.shape == (None,)
    kerasish.Model(inputs, [outputs, loss]).save(tmp_path / "model.keras")
    x = np.eye(3, dtype="float32")
    predicted, found = kerasish.models.load_model(tmp_path / "model.keras").predict(x)
    np.testing.assert_allclose(found, getattr(keras.losses, name)(x, predicted), rtol=1e-5)
