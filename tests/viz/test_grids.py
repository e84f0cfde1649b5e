import numpy as np
import pytest

from jaxref import JaxrefError, Quantization, TensorSpec, viz
from jaxref.tensors.dtypes import ELEMENT_TYPES


def find_marker(ax, gid):
    [line] = [line for line in ax.lines if line.get_gid() == gid]
    return line


@pytest.mark.parametrize("shape", [(10**7,), (2500, 4000), (10, 400, 50, 50)])
def test_one_bad_value_in_ten_million_is_visible(shape, rng, read_pixels):
    expected = rng.random(shape, "float32")
    actual = expected.copy()
    actual.flat[7_654_321] += 0.01
    ax = viz.deviation(viz.pair(actual, expected, 1e-5)).axes[2]
    find_marker(ax, "worst").remove()
    ax.collections[0].remove()
    image = read_pixels(ax)
    is_positive_color = image[..., 0] - image[..., 2] > 100
    assert 4 <= is_positive_color.sum() < 200
    if len(shape) < 3:
        position = np.array(np.unravel_index(7_654_321, shape)) / shape
        centroid = np.argwhere(is_positive_color).mean(0) / is_positive_color.shape
        np.testing.assert_allclose(centroid[-len(shape) :], position, atol=0.03)


def test_a_failing_element_outranks_a_larger_error_that_is_allowed():
    expected, bound = np.zeros((600, 600)), np.ones((600, 600))
    actual = np.full_like(expected, 0.5)
    actual[300, 100], bound[300, 100] = -0.01, 0.001
    ax = viz.deviation(viz.pair(actual, expected, bound)).axes[2]
    np.testing.assert_allclose(find_marker(ax, "worst").get_xydata(), [[100, 300]], atol=6)


def test_failing_elements_are_outlined_and_the_scale_is_centred():
    actual = np.zeros((4, 5), "int8")
    actual[1, 3] = 7
    figure = viz.deviation(viz.pair(actual, np.zeros_like(actual)))
    corners = {tuple(p) for line in figure.axes[2].collections[0].get_segments() for p in line}
    assert corners == {(2.5, 0.5), (3.5, 0.5), (2.5, 1.5), (3.5, 1.5)}
    assert figure.axes[-1].get_xlim() == (-7, 7)


def test_nan_and_infinities_are_marked_at_their_positions(rng, read_texts):
    values = rng.random((900, 900))
    positions = {"NaN": (10, 800), "+inf": (450, 450), "-inf": (880, 20)}
    for name, position in positions.items():
        values[position] = float(name)
    figure = viz.tensor(values)
    legend = "".join(read_texts(figure))
    for name, position in positions.items():
        assert name in legend
        np.testing.assert_allclose(
            find_marker(figure.axes[0], name).get_xydata(), [position[::-1]], atol=5
        )


def test_a_nan_that_the_reference_has_too_is_no_deviation():
    values = np.float32([[1, np.nan], [np.inf, 2]])
    figure = viz.deviation(viz.pair(values, values))
    assert [text.get_text() for text in figure.axes[2].texts if text.get_text()] == ["0"] * 4


def test_quantized_values_are_printed_and_coloured_by_their_real_values(read_texts):
    quantization = Quantization((1.0, 10.0), (0, 3), axis=0)
    figure = viz.tensor(np.int8([[-4, 9], [5, 7]]), quantization=quantization)
    assert {"-4", "9", "5", "7"} <= set(read_texts(figure))
    assert figure.axes[1].get_xlim() == (-4, 40)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_element_type_is_drawn(dtype):
    expected, actual = (np.array(x).astype(dtype) for x in ([0, 1, 1], [0, 0, 1]))
    figure = viz.deviation(viz.pair(actual, expected))
    assert "1 of 3 elements fail" in figure.get_suptitle()


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((), None),
        ((1, 10), None),
        ((1, 300, 3), "NXC"),
        ((1, 8, 8, 16), "NXC"),
        ((3, 40, 20, 20), "NCX"),
        ((2, 3, 4, 5, 6), "NCX"),
        ((1, 64, 200, 3), "NCX"),
        ((12, 11, 10, 2, 3, 2), None),
    ],
)
def test_no_texts_overlap_and_every_colour_has_a_scale(shape, layout, rng, read_texts):
    expected = np.asarray(1000 * rng.normal(size=shape))
    actual = np.where(rng.random(shape) < 0.01, np.nan, expected * 1.001)
    pair = viz.pair(actual, expected, 1.0, layout=layout)
    for figure, panel_count in ((viz.deviation(pair), 3), (viz.tensor(actual, layout=layout), 1)):
        read_texts(figure)
        assert sum(ax.get_label() == "<colorbar>" for ax in figure.axes) == panel_count


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: viz.tensor(np.zeros((0, 3))), "nothing to draw"),
        (lambda: viz.tensor(np.zeros(3), layout="NCHW"), "has 4 axes"),
        (lambda: viz.tensor(np.zeros(3), TensorSpec("x", (4,), "f32")), r"'x' is float32\[4\]"),
        (lambda: viz.pair(np.zeros(3), np.zeros(4)), r"expected is \[4\]"),
        (lambda: viz.deviation(viz.pair(np.eye(2), np.eye(2)), channel=2), "no channel 2"),
    ],
)
def test_invalid_input_is_rejected(draw, message):
    with pytest.raises(JaxrefError, match=message):
        draw()
