"""Iterables of batches, symbolic batch axes, and the table of per-sample results."""

import csv
import itertools
import tracemalloc
import weakref
from contextlib import contextmanager

import jax
import numpy as np
import onnx
import pytest

import jaxref
from jaxref import JaxrefError, ops, viz
from jaxref.api import stream_check
from jaxref.api.reporting.table import format_csv

W = np.random.default_rng(0).standard_normal((4, 2), np.float32)
DENSE = "g (float[N, 4] x) => (float[N, 2] y) { h = MatMul(x, W) y = Relu(h) }"


def draw_normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def split_at(array, *indices):
    return iter(np.split(array, indices))


def load_onnx(directory, text, **weights):
    proto = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)
    for name, values in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(proto, directory / "model.onnx")
    return jaxref.load(directory / "model.onnx")


@contextmanager
def record_compilations():
    events = []

    def record_event(event, _seconds, **_metadata):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return load_onnx(tmp_path_factory.mktemp("dense"), DENSE, W=W)


@pytest.fixture(scope="module")
def adder():
    example = np.zeros(3, np.int32)
    return jaxref.trace(lambda a, b: ops.add(a, b), example, example)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(stream_check, "get_block_length", lambda *_: 50)


def test_report_equals_that_of_the_concatenated_batch(dense, short_blocks):
    x = draw_normal(201, 4)
    y = np.maximum(x @ W, 0)
    y[[5, 120, 200], 1] += [1, np.inf, 2]
    report = jaxref.check(dense, split_at(x, 4, 70, 200), split_at(y, 1, 133), budget=0)
    assert report.failing_samples == (5, 120, 200)
    assert report.to_json() == jaxref.check(dense, x, y, budget=0).to_json()
    assert report.focus == ("y", 120)
    assert report.explain(sample=200).actual == y[200, 1]
    np.testing.assert_array_equal(report.detail(sample=120).failing, [[False, True]])
    assert "sample 120" in viz.deviation(report).get_suptitle()
    with pytest.raises(JaxrefError, match="sample 199 was not retained"):
        report.detail(sample=199)
    with pytest.raises(JaxrefError, match="needs all 201 samples"):
        report.blind_spots()


def test_cause_is_diagnosed_from_the_retained_samples(short_blocks):
    model = jaxref.trace(lambda x: ops.quantize(x, 1.0, dtype="int8"), np.zeros(8, np.float32))
    x = np.full((160, 8), 0.25, np.float32)
    x[150] = np.arange(-4, 4) + 0.5
    actual = (np.sign(x) * np.floor(np.abs(x) + 0.5)).astype(np.int8)
    report = jaxref.check(model, split_at(x, 7), split_at(actual, 99))
    assert report.failing_samples == (150,)
    assert report.faults[0].cause == jaxref.check(model, x, actual).faults[0].cause is not None
    assert "retained samples" in str(report)
    assert "sample 150" in report.to_html()


def test_vacuous_block_does_not_make_the_stream_inconclusive(dense, short_blocks):
    x = draw_normal(60, 4)
    x[:50] = np.nan
    y = np.maximum(x @ W, 0)
    assert jaxref.check(dense, split_at(x), split_at(y)).passed
    assert jaxref.check(dense, split_at(x[:50]), split_at(y[:50])).verdict == "inconclusive"


def test_data_loader_items_may_be_tensors_tuples_or_dicts(dense, adder, peer):
    torch = peer("torch")
    make_loader = torch.utils.data.DataLoader
    x = draw_normal(9, 4)
    y = np.maximum(x @ W, 0)
    jaxref.assert_conforms(dense, make_loader(x, 4), make_loader([{"y": row} for row in y], 8))
    records = [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]
    shuffled = make_loader(records, 4, shuffle=True)
    jaxref.assert_conforms(dense, shuffled, shuffled)
    a = torch.arange(27, dtype=torch.int32).reshape(9, 3)
    pairs = make_loader(torch.utils.data.TensorDataset(a, 2 * a), 4)
    jaxref.assert_conforms(adder, pairs, make_loader(3 * a, 2))
    with pytest.raises(JaxrefError, match=r"batch 0 of `inputs`: has 2 entries.*label"):
        jaxref.check(dense, pairs, make_loader(y))


def test_reused_buffers_and_changing_shared_inputs(adder):
    def generate_inputs():
        a, b = np.empty((2, 3), np.int32), np.empty(3, np.int32)
        for value in range(3):
            a[:], b[:] = value, 10 * value
            yield a, b

    actual = np.repeat(np.int32([0, 11, 23]), 6).reshape(6, 3)
    report = jaxref.check(adder, generate_inputs(), actual)
    assert report.failing_samples == (4, 5)
    assert [report.detail(sample=s).expected[0] for s in (0, 2, 4)] == [0, 11, 22]


@pytest.mark.parametrize(
    ("inputs", "actual", "message"),
    [
        ([(3, 4)], [(2, 2)], "`actual` ends after 2 samples, but `inputs` has more"),
        ([(3, 4)], [(3, 2), (1, 2)], "`inputs` ends after 3 samples, but `actual` has more"),
        ([], [(3, 2)], "`inputs` yielded no batch"),
        ([(3, 4)], [], "`actual` yielded no batch"),
        ([(3, 4), (3, 5)], [(6, 2)], r"batch 1 of `inputs`: input 'x': has shape \[3, 5\]"),
        ([(3, 4)], [(1, 2), (2, 3)], r"batch 1 of `actual`: actual 'y': has shape \[2, 3\]"),
        ([(3, 4), None], [(6, 2)], "batch 1 of `inputs`: expected an array.*NoneType"),
    ],
)
def test_invalid_streams_are_rejected(dense, inputs, actual, message):
    streams = [(x and np.zeros(x, np.float32) for x in shapes) for shapes in (inputs, actual)]
    with pytest.raises(JaxrefError, match=message):
        jaxref.check(dense, *streams)


def test_run_to_folder_rejects_an_iterator(dense, tmp_path):
    with pytest.raises(JaxrefError, match="take an iterable of batches"):
        dense.run_to_folder(tmp_path, split_at(draw_normal(3, 4)))


def test_memory_does_not_grow_with_the_stream(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "1")
    x = np.ones((8, 1 << 14), np.int32)
    model = jaxref.trace(lambda x: ops.add(x, x), x[0])

    def measure_peak(batch_count):
        inputs, actual = (x * 1 for _ in range(batch_count)), (x * 2 for _ in range(batch_count))
        tracemalloc.start()
        try:
            assert jaxref.check(model, inputs, actual).passed
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(1)
    assert measure_peak(200) < 1.2 * measure_peak(50) < 200 * x.nbytes


def test_run_is_lazy_and_keeps_no_batch(dense):
    references = []

    def generate_batches():
        for length in itertools.cycle([1, 5, 3]):
            references.append(weakref.ref(x := draw_normal(length, 4).copy()))
            yield x

    for index, outputs in zip(range(6), dense.run(generate_batches()), strict=False):
        assert len(references) == index + 1
        np.testing.assert_allclose(outputs["y"], np.maximum(references[-1]() @ W, 0), atol=1e-5)
    assert not any(reference() is not None for reference in references[:-1])


def test_batch_lengths_do_not_recompile(tmp_path):
    model, x = load_onnx(tmp_path, DENSE, W=W), draw_normal(300, 4)
    expected = model.run(x)["y"]

    with record_compilations() as compilations:
        outputs = model.run(split_at(x, 8, 9, 299))
        first_output = next(outputs)
        assert jaxref.check(model, x[:8], first_output).passed
        assert compilations
        compilations.clear()
        for length in (1, 2, 300):
            assert jaxref.check(model, x[:length], expected[:length]).passed
        all_outputs = itertools.chain([first_output], outputs)
        assert jaxref.check(model, split_at(x, 3, 299), all_outputs).passed
        assert not compilations


def test_stream_compiles_only_for_its_first_batch():
    model = jaxref.trace(lambda x: ops.add(x, x), np.zeros(2, np.int32))
    x = np.arange(1000, dtype=np.int32).reshape(500, 2)
    results = model.run(split_at(x, 3, 499))
    outputs = [next(results)]
    with record_compilations() as compilations:
        outputs += results
    assert not compilations
    np.testing.assert_array_equal(np.concatenate([each["output"] for each in outputs]), 2 * x)


def test_intermediates_keep_their_shapes_and_rows_are_samples(tmp_path):
    text = """g (float[N, 2, 4] x) => (float[2, M] y) {
        w = Neg(W) flat = Reshape(x, to) h = MatMul(flat, w) y = Transpose(h)
    }"""
    model, x = load_onnx(tmp_path, text, W=W, to=[-1, 4]), draw_normal(7, 2, 4)
    flat = x.reshape(14, 4)
    tensors = {"w": -W, "flat": flat, "h": flat @ -W, "y": (flat @ -W).T.copy()}
    for name, values in model.run(x, intermediates=["flat", "h"]).items():
        np.testing.assert_allclose(values, tensors[name], atol=1e-5)
    tensors["y"][0, 11] += 1
    report = jaxref.check(model, x, tensors, budget=0)
    assert [(x.sample, x.index) for x in report.tensors["y"].worst] == [(5, (0, 1))]
    assert [fault.tensor for fault in report.faults] == ["y"]


@pytest.mark.parametrize(
    ("body", "compute_expected"),
    [
        ("m = ReduceMax(x, zero) y = Sub(x, m)", lambda x: x - x.max(0)),
        ("y = CumSum(x, scalar)", lambda x: x.cumsum(0)),
        ("s = Shape <end = 1> (x) n = Cast <to = 1> (s) y = Mul(x, n)", lambda x: x * len(x)),
        (
            "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
            lambda x: np.round(x / (x.max() / 255)) * (x.max() / 255),
        ),
    ],
    ids=["reduction", "scan", "row_count", "dynamic_quantization"],
)
def test_rows_that_depend_on_the_batch_are_not_split(tmp_path, body, compute_expected):
    text = f"g (float[N, 4] x) => (float[N, 4] y) {{ {body} }}"
    model, x = load_onnx(tmp_path, text, zero=[0], scalar=0), np.abs(draw_normal(3, 4))
    for rows, outputs in zip((x[:1], x), model.run(iter([x[:1], x])), strict=True):
        np.testing.assert_allclose(outputs["y"], compute_expected(rows), atol=1e-5)
    assert model.parameters == {}
    with pytest.raises(JaxrefError, match=r"batch 1 .* not provably independent"):
        jaxref.check(model, iter([x, x[:2]]), iter([x, x[:2]]))


def test_truncation_that_no_single_row_shows_still_fails(tmp_path):
    text = """g (float16[N, 4] x) => (float16[N, 4] y) {
        a = Mul(x, x) b = Mul(a, a) y = Mul(b, b)
    }"""
    model, x = load_onnx(tmp_path, text), (1 + np.abs(draw_normal(200, 4)) / 4).astype(np.float16)
    exact = x.astype(np.float64) ** 8
    rounded = exact.astype(np.float16)
    truncated = np.where(rounded > exact, np.nextafter(rounded, np.float16(0)), rounded)
    assert jaxref.check(model, x, rounded).passed
    for inputs in (x, split_at(x, 7)):
        report = jaxref.check(model, inputs, truncated, budget=0)
        assert (report.verdict, report.tensors["y"].mismatches) == ("fail", 0)
        assert "over samples 0 to 199 together" in str(report)


def test_target_runs_each_batch_whole(dense, peer):
    peer("onnxruntime")
    report = jaxref.check(dense, split_at(draw_normal(7, 4), 4, 6), target="onnxruntime")
    assert (report.verdict, report.result.samples) == ("pass", 7)


def test_functions_and_gradients_bind_named_dimensions(dense):
    x, dy = draw_normal(5, 4), draw_normal(5, 2)
    dh = dy * (x @ W > 0)
    np.testing.assert_allclose(dense.function(x[:3]), np.maximum(x[:3] @ W, 0), atol=1e-5)
    gradients = jax.jit(jax.grad(lambda p, x: (dense.apply(p, x) * dy).sum()))(dense.parameters, x)
    np.testing.assert_allclose(gradients["W"], x.T @ dh, atol=1e-5)
    np.testing.assert_allclose(dense.vjp(["W"]).run([x, dy])["grad_W"], x.T @ dh, atol=1e-5)
    dx = dh @ W.T
    dx[3] += 1
    assert jaxref.check(dense.vjp(), [x, dy], dx, rtol=1e-3, budget=0).failing_samples == (3,)


def test_table_has_a_row_for_each_sample_and_tensor(dense, adder):
    a = np.zeros((2, 3), np.int32)
    table = jaxref.check(adder, [a, a], np.int32([[0, 0, 0], [2, 0, -7]]), budget=0).to_table()
    assert {name: column.tolist() for name, column in table.items()} == {
        "sample": [0, 1],
        "tensor": ["output", "output"],
        "verdict": ["pass", "fail"],
        "mismatch_count": [0, 2],
        "max_error": [0, 7],
        "error_to_bound_ratio": [0, np.inf],
    }
    actual = {"h": np.zeros((2, 2), np.float32), "y": np.float32([[0.25, 0], [1, 0]])}
    table = jaxref.check(dense, np.zeros((2, 4), np.float32), actual, atol=0.5, budget=0).to_table()
    assert table["tensor"].tolist() == ["h", "y", "h", "y"]
    assert table["verdict"].tolist() == ["pass", "pass", "pass", "fail"]
    assert table["error_to_bound_ratio"].tolist() == [0, 0.5, 0, 2]


def test_unpredictable_sample_is_inconclusive_at_its_index_in_the_stream(tmp_path, short_blocks):
    text = "g (int64[1] i) => (int64[1] y) { y = Gather(table, i) }"
    model, indices = load_onnx(tmp_path, text, table=[0, 1]), np.zeros((60, 1), np.int64)
    indices[57] = 9
    report = jaxref.check(model, split_at(indices, 9), split_at(indices, 20))
    assert report.verdict == "inconclusive"
    assert "for sample 57" in str(report)
    assert np.flatnonzero(report.to_table()["verdict"] != "pass").tolist() == [57]


def test_csv_keeps_names_as_text():
    names = ["=cmd()", " +1", "@a", "-b", "\t=c", "'d", 'e,"f"\n=g', "007"]
    lines = format_csv({"tensor": np.array(names, object)}).splitlines()
    cells = [cell for [cell] in csv.reader(lines[1:], quoting=csv.QUOTE_NONNUMERIC)]
    assert cells == ["'=cmd()", "' +1", "'@a", "'-b", "\\t=c", "''d", 'e,"f"\\n=g', "007"]
