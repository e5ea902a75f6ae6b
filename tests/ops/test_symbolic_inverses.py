import numpy as np
import pytest
import torch

from kerasish import Input, Model, layers, ops


@pytest.mark.parametrize(
    "function, oracle",
    [
        (ops.inv, np.linalg.inv),
        (ops.cholesky, np.linalg.cholesky),
        (lambda a: ops.solve(a, a[..., :1] + 1), lambda a: np.linalg.solve(a, a[..., :1] + 1)),
        (lambda a: layers.Lambda(lambda x: torch.inverse(x))(a), np.linalg.inv),
    ],
)
def test_a_graph_may_invert_its_inputs(function, oracle):
    inputs, matrices = Input((2, 2)), np.array([[[2, 1], [1, 3]]], "float32")
    model = Model(inputs, function(inputs))
    assert model.output_shape == (None, *oracle(matrices).shape[1:])
    np.testing.assert_allclose(model.predict(matrices), oracle(matrices), rtol=1e-5)
    with pytest.raises(torch.linalg.LinAlgError):
        model.predict(0 * matrices)
