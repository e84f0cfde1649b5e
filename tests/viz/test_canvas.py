import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxref import JaxrefError, viz
from jaxref.viz.canvas import MAGNITUDE_COLORMAP, SIGNED_COLORMAP, VALUE_COLORMAP

# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def convert_to_lab(colors, vision="normal"):
    rgb = colors[:, :3]
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    linear = np.clip(linear @ np.transpose(VISION_MATRICES[vision]), 0, 1)
    to_xyz = [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
    x, y, z = np.cbrt(linear @ np.transpose(to_xyz) / [0.95047, 1, 1.08883]).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


@pytest.mark.parametrize(
    ("colors", "start", "stop"),
    [
        (VALUE_COLORMAP, 0, 1),
        (MAGNITUDE_COLORMAP, 0, 1),
        (SIGNED_COLORMAP, 0, 0.5),
        (SIGNED_COLORMAP, 0.5, 1),
    ],
)
def test_lightness_changes_in_even_steps(colors, start, stop):
    steps = np.diff(convert_to_lab(colors(np.linspace(start, stop, 9)))[:, 0])
    assert np.abs(steps / steps.mean() - 1).max() < 0.2


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_the_sign_of_an_error_is_distinguishable_with_any_colour_vision(vision):
    low, middle, high = convert_to_lab(SIGNED_COLORMAP(np.array([0.25, 0.5, 0.75])), vision)
    assert np.linalg.norm(low - high) > 30
    assert min(middle[0] - low[0], middle[0] - high[0]) > 20


@pytest.mark.parametrize("name", ["$x_$", "<script>", r"a\$b$c$", "$", "_hidden", r"$\frac$"])
def test_a_name_is_shown_as_its_text(name, read_texts):
    assert f"{name}  int8[2]" in read_texts(viz.tensor(np.int8([1, 2]), name=name))
    assert f" {name}" in read_texts(viz.curves([0, 1], {name: [0, 1]}))


def test_a_figure_is_drawn_on_the_callers_axes():
    figure = Figure()
    axes = figure.subplots(2, 2)
    pair = viz.pair(np.eye(3), np.ones((3, 3)))
    assert viz.deviation(pair, ax=axes.flat[:3]) is figure
    assert viz.error_histogram(pair, ax=axes[1, 1]) is figure
    assert [ax.get_title() for ax in axes.flat[:3]] == ["reference", "actual", "deviation"]
    with pytest.raises(JaxrefError, match="3 axes, not 2"):
        viz.deviation(pair, ax=axes[0])


def test_matplotlib_is_imported_only_for_a_figure_and_pyplot_never():
    script = """
import sys, numpy as np, jaxref
x = np.float32([1, -1])
report = jaxref.check(jaxref.trace(lambda x: jaxref.ops.relu(x), x), x, x)
assert "FAIL" in str(report) and "matplotlib" not in sys.modules
assert "<img" in report.to_html() and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
