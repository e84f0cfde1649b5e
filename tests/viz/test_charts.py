from types import SimpleNamespace

import numpy as np
import pytest

import jaxref
from jaxref import ops, viz
from jaxref.graph.builder import GraphBuilder
from jaxref.verify.results import Fault, Result

CHARTS = [viz.error_against_bound, viz.error_histogram, viz.error_by_channel, viz.error_by_position]


def get_series(figure, label):
    [line] = [line for line in figure.axes[0].lines if line.get_label() == label]
    return line.get_xydata()


def get_bar_counts(figure):
    """Return how many elements are drawn at the middle of each bar."""
    bars = [bar for bar in figure.axes[0].patches if bar.get_height()]
    return {round(bar.get_x() + bar.get_width() / 2, 6): bar.get_height() for bar in bars}


@pytest.fixture(scope="module")
def report():
    """Three layers. In sample 2 of 4, the second makes its values a tenth too large."""

    def compute_layers(x):
        a = ops.add(x, 1.0)
        b = ops.multiply(a, 2.0)
        return {"$x_$": a, "<script>": b, "c": ops.add(ops.negate(b), a)}

    x = np.ones((4, 6), "float32")
    b = np.full_like(x, 4)
    b[2] = 4.4
    actual = {"$x_$": x + 1, "<script>": b, "c": 2 - b}
    return jaxref.check(jaxref.trace(compute_layers, x[0]), x, actual, budget=0)


def test_floats_are_counted_in_ulp():
    expected = np.float16([1, 1, 1000, 3e-7, 0])
    actual = (expected.view("int16") + np.int16([1, 1, -2, 3, 0])).view("float16")
    assert get_bar_counts(viz.error_histogram(viz.pair(actual, expected))) == {
        -2: 1,
        0: 1,
        1: 2,
        3: 1,
    }


def test_integers_are_counted_in_lsb_and_do_not_wrap():
    figure = viz.error_histogram(viz.pair(np.uint8([0, 5, 9, 9]), np.uint8([3, 5, 8, 8])))
    assert get_bar_counts(figure) == {-3: 1, 0: 1, 1: 2}


def test_every_element_is_counted_regardless_of_its_error(rng):
    expected = rng.normal(size=1000)
    actual = (expected + 10.0 ** rng.integers(-9, 30, 1000)).astype("float32")
    actual[:3] = np.nan
    ax = viz.error_histogram(viz.pair(actual, expected)).axes[0]
    assert sum(bar.get_height() for bar in ax.patches) == 997
    assert "3 more not finite" in ax.get_xlabel()


def test_one_failure_among_many_keeps_its_position_in_every_chart(rng):
    expected = rng.random((1, 700, 12, 20))
    actual = expected + 1e-3 * rng.random(expected.shape)
    actual[0, 567, 3, 17] = expected[0, 567, 3, 17] - 0.25
    pair = viz.pair(actual, expected, 0.01, layout="NCX")
    np.testing.assert_allclose(get_series(viz.error_by_channel(pair), "fails"), [[567, 0.25]])
    points = get_series(viz.error_against_bound(pair), "fails")
    np.testing.assert_allclose(points, [[expected[0, 567, 3, 17], 0.25]])
    outline = viz.error_by_position(pair).axes[0].collections[0].get_segments()
    np.testing.assert_allclose(np.mean(outline, (0, 1)), [17, 3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", CHARTS)
@pytest.mark.parametrize("actual", [2.0, [2.0, 2.0], [np.nan, np.inf], [2.0, -1e30]], ids=str)
def test_scalars_exact_results_and_outliers_are_drawn(draw, actual, read_texts):
    pair = viz.pair(np.float32(actual), np.full(np.shape(actual), 2.0), 1e-6, name="$x_$")
    assert any(text.endswith(": $x_$") for text in read_texts(draw(pair)))


def test_the_failing_sample_is_marked(report, read_texts):
    figure = viz.error_by_sample(report)
    assert get_series(figure, "fails")[:, 0].tolist() == [2]
    assert "<script>: 1 of 4 samples fail" in read_texts(figure)


def test_growth_separates_added_from_propagated_error(report, read_texts):
    figure = viz.error_growth(report)
    np.testing.assert_allclose(get_series(figure, "accumulated")[:, 1], [0, 0.1, 0.2], atol=1e-6)
    np.testing.assert_allclose(get_series(figure, "added here, fails"), [[1, 0.1]], atol=1e-6)
    np.testing.assert_allclose(get_series(figure, "added here, within bounds")[:, 1], 0, atol=1e-6)
    assert {"$x_$", "<script>"} <= set(read_texts(figure))


def test_the_graph_marks_each_operator(report, read_texts):
    texts = read_texts(viz.graph(report))
    verdicts = [text[2:] for text in texts if text[0] in "\N{CHECK MARK}\N{BALLOT X}?"]
    assert verdicts == ["pass", "at fault", "on failing inputs"]
    assert texts.count("not checked directly") == 1
    assert "$x_$: float32[6]" in texts


def test_an_input_is_drawn_just_above_its_first_reader(read_texts):
    model = jaxref.trace(lambda a, b: ops.add(ops.negate(a), b), *np.zeros((2, 3), "int32"))
    boxes = [text for text in read_texts(viz.graph(model.graph)) if "int32" not in text]
    assert boxes[:4] == ["input a", "negate_1 (negate)", "input b", "add_1 (add)"]


def test_an_operator_with_no_verdict_shows_the_reason(read_texts):
    def compute_chain(x):
        return {"y": (y := ops.absolute(ops.negate(x))), "z": ops.sign(y)}

    graph = jaxref.trace(compute_chain, np.zeros(2, "int32")).graph
    region = tuple(node.source for node in graph.nodes[:2])
    result = Result("fail", None, {}, (Fault("y", region, region[0]),))
    texts = read_texts(viz.graph(SimpleNamespace(graph=graph, result=result)))
    statuses = [texts[index + 2] for index, text in enumerate(texts) if text.endswith(")")]
    assert statuses == ["\N{BALLOT X} at fault", "not the cause", "not checked"]


def test_a_long_graph_is_collapsed_around_its_fault(read_texts):
    def compute_chain(x):
        return {f"t{index}": (x := ops.add(x, 1)) for index in range(120)}

    x = np.zeros(2, "int32")
    actual = {f"t{index}": x + index + 1 + (index >= 70) for index in range(120)}
    texts = read_texts(viz.graph(jaxref.check(jaxref.trace(compute_chain, x), x, actual, budget=0)))
    assert texts[texts.index("\N{BALLOT X} at fault") - 1] == "t70: int32[2]"
    collapsed_counts = [int(text.split()[1]) for text in texts if text.startswith("…")]
    assert sum(collapsed_counts) + sum(text.endswith("(add)") for text in texts) == 120
    assert len(texts) < 100


def test_an_operator_on_constants_is_drawn_only_if_it_is_at_fault(read_texts):
    builder = GraphBuilder()
    x = builder.add_input(jaxref.TensorSpec("x", (2,), "int32"))
    w = builder.name(ops.negate(builder.add_constant(np.int32([1, 2]))), "w")
    output = builder.name(ops.add(x, w), "y")
    graph = builder.finish([output], name="weights", format="jaxref")
    source = graph.producers["w"].source
    result = Result("fail", None, {}, (Fault("y", (source,), source),))
    assert "w: int32[2]" not in read_texts(viz.graph(graph))
    texts = read_texts(viz.graph(SimpleNamespace(graph=graph, result=result)))
    assert texts[texts.index("\N{BALLOT X} at fault") - 1] == "w: int32[2]"
