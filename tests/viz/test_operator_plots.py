import numpy as np
import pytest
from matplotlib.colors import to_hex

from jaxref import JaxrefError, ops, viz


def get_cell_texts(ax):
    """Return the text in each cell, by row and column."""
    return {text.get_position()[::-1]: text.get_text() for text in ax.texts}


def test_the_taps_are_the_inputs_that_the_convolution_reads(read_texts):
    figure = viz.sliding_window((5, 6), 2, strides=2, dilations=(1, 3), padding=1, at=(1, 0))
    boxes = figure.axes[0].patches
    taps = {(b.get_y() + 0.5, b.get_x() + 0.5) for b in boxes if to_hex(b.get_fc()) == "#f3bf96"}
    assert taps == {(1, -1), (1, 2), (2, -1), (2, 2)}
    assert "output 3\N{MULTIPLICATION SIGN}3" in read_texts(figure)


def test_each_input_shows_how_many_windows_read_it():
    assert list(get_cell_texts(viz.sliding_window((8,), 3, strides=2).axes[0]).values()) == list(
        "11212110"
    )


def test_memory_order_is_numpys(read_texts):
    figure = viz.memory_order((1, 3, 2, 4), "NCHW", "NHWC")
    texts = get_cell_texts(figure.axes[0])
    stored = np.indices((3, 2, 4)).transpose(0, 2, 3, 1).reshape(3, -1)
    assert [[int(texts[row, slot]) for slot in range(24)] for row in range(3)] == stored.tolist()
    assert "NCHW [1, 3, 2, 4] stored as NHWC: strides [24, 1, 12, 3]" in read_texts(figure)


def test_memory_order_of_blocked_layout_leaves_the_padding_empty(read_texts):
    figure = viz.memory_order((1, 3, 2), "NCW", "nCw2c")
    texts = get_cell_texts(figure.axes[0])
    rows = ["".join(texts.get((row, slot), "-") for slot in range(8)) for row in range(2)]
    assert rows == ["01012-2-", "00110-1-"]
    assert "NCW [1, 3, 2] stored as nCw2c: 2 of 8 slots are padding" in read_texts(figure)


def test_the_gaps_that_strides_leave_are_empty():
    texts = get_cell_texts(viz.memory_order((2, 2), "HW", strides=(3, 1)).axes[0])
    assert [texts.get((1, slot)) for slot in range(5)] == ["0", "1", None, "0", "1"]


@pytest.mark.parametrize(
    ("rounding", "expected"), [("half_even", [-2, 0, 0, 2]), ("half_away", [-2, -1, 1, 2])]
)
def test_the_staircase_shows_how_ties_are_rounded(rounding, expected):
    ties = viz.staircase(0.5, 1, rounding=rounding, span=(-1, 1)).axes[0].lines[-1]
    assert ties.get_xdata().tolist() == [-0.75, -0.25, 0.25, 0.75]
    assert (ties.get_ydata() - 1).tolist() == expected


def test_the_sensitivity_of_a_convolution_is_its_kernel():
    w, x = np.float32([2, -3, 5]).reshape(3, 1, 1), np.zeros((1, 6, 1), "float32")
    ax = viz.sensitivity(lambda x: ops.conv(x, w), x, (0, 2, 0), layout="NXC").axes[0]
    assert [get_cell_texts(ax)[0, column] for column in range(6)] == ["0", "0", "2", "-3", "5", "0"]


def test_a_receptive_field_includes_the_inputs_that_a_maximum_does_not_select():
    x = np.zeros((1, 8, 1), "float32")
    ax = viz.receptive_field(lambda x: ops.max_pool(x, kernel=3, strides=2), x, (0, 1, 0)).axes[0]
    assert [column for column in range(8) if get_cell_texts(ax)[0, column] != "0"] == [2, 3, 4]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: viz.sliding_window((500, 500), 3), "at most 32"),
        (lambda: viz.sliding_window((5,), 3, at=(3,)), "outside the output"),
        (lambda: viz.memory_order((100, 100), "HW"), "takes 10,000"),
        (lambda: viz.memory_order((2, 2), "HW", strides=(1,)), "need 2 entries"),
        (lambda: viz.sensitivity(ops.relu, np.float32([1]), (1,)), "outside the output"),
    ],
)
def test_invalid_input_is_rejected(draw, message):
    with pytest.raises(JaxrefError, match=message):
        draw()
