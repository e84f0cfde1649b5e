import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.viz.plot_data import get_tensor_spec


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (lambda y: ops.relu(y), "NCX"),
        (lambda y: ops.add(np.float32([1, 2, 3]), y), "NCX"),
        (lambda y: ops.softmax(y, axis=1), "NCX"),
        (lambda y: ops.transpose(y, order=(0, 1, 2, 3)), "NCX"),
        (lambda y: ops.relu(ops.transpose(y, order=(0, 2, 3, 1))), None),
    ],
)
def test_a_layout_propagates_unless_the_axes_are_permuted(function, layout):
    # All extents are equal, so the shape does not show a permutation.
    x = np.zeros((3, 3, 3, 3), "float32")
    model = jaxref.trace(lambda x: function(ops.max_pool(x, kernel=1, data_format="NCX")), x)
    assert get_tensor_spec(model.graph, "output").layout == layout
