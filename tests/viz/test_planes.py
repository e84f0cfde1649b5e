import numpy as np

from jaxref import TensorSpec
from jaxref.viz.planes import select_planes

LAYOUTS = {2: ["NC"], 3: ["NXC", "NCX"], 4: ["NXC", "NCX", "XIO"], 5: ["NXC", "OIX"]}


def generate_spec(rng, max_extent):
    shape = rng.integers(1, max_extent, rng.integers(6)).tolist()
    layouts = [None, *LAYOUTS.get(len(shape), [])]
    return TensorSpec("x", shape, "f32", layouts[rng.integers(len(layouts))])


def test_the_highest_score_is_kept_by_any_downsampling(rng):
    for _ in range(300):
        spec = generate_spec(rng, 12)
        score = np.asarray(rng.random(spec.shape))
        selection = select_planes(spec, score, rng.integers(1, 9), rng.integers(1, 12))
        assert selection.take(score).max() == score.max()


def test_a_tensor_that_fits_shows_each_element_once(rng):
    for _ in range(100):
        spec = generate_spec(rng, 4)
        selection = select_planes(spec, np.zeros(spec.shape), 64, 1000)
        assert sorted(selection.flat_indices.flat) == list(range(spec.size))
        assert selection.describe_omissions("worst") == []


def test_a_plane_is_one_channel_in_either_layout(rng):
    channels_first = rng.random((2, 3, 4, 5))
    for layout, values in (("NCX", channels_first), ("NXC", channels_first.transpose(0, 2, 3, 1))):
        selection = select_planes(TensorSpec("x", values.shape, "f64", layout), values, 16, 100)
        assert selection.labels[4] == "N1 C1"
        np.testing.assert_array_equal(selection.take(values), channels_first.reshape(6, 4, 5))
