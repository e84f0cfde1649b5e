"""A report does not change when the caller reuses the arrays that were checked."""

import tracemalloc

import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops
from jaxref.api import snapshot
from jaxref.api.reporting import report as report_module

SAMPLE_COUNT, WIDTH, FAILING_SAMPLE = 6, 64, 4


@pytest.fixture(scope="module")
def model():
    return jaxref.trace(lambda x: ops.relu(x), np.zeros(WIDTH, "float32"))


@pytest.fixture
def arrays(rng):
    x = rng.standard_normal((SAMPLE_COUNT, WIDTH), "float32")
    y = np.maximum(x, 0)
    y[FAILING_SAMPLE] += 1
    return x, y


@pytest.fixture
def borrow_all_arrays(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(report_module, "MAX_COPY_BYTES", 0)


def test_every_sample_of_a_small_batch_is_unaffected_by_array_reuse(model, arrays):
    x, y = arrays
    original_x, original_y = x.copy(), y.copy()
    report = jaxref.check(model, x, y, budget=0)
    x[...], y[...] = -7, np.nan
    for sample in range(SAMPLE_COUNT):
        assert report.detail(sample=sample).actual.tolist() == original_y[sample].tolist()
        assert (
            report.compute_reference(sample)["output"].tolist()
            == original_x[sample].clip(0).tolist()
        )
    assert report.explain(index=[3], sample=1).actual == original_y[1, 3]


def test_default_views_of_a_large_batch_are_unaffected_by_array_reuse(
    model, arrays, borrow_all_arrays, tmp_path
):
    x, y = arrays
    original_x, original_y = x.copy(), y.copy()
    report = jaxref.check(model, x, y, budget=0)
    x[...], y[...] = -7, np.nan
    report.save_reproducer(tmp_path)
    assert np.load(tmp_path / "x0.npy").tolist() == original_x[FAILING_SAMPLE].tolist()
    assert np.load(tmp_path / "actual.npy").tolist() == original_y[FAILING_SAMPLE].tolist()
    assert "not finite" not in str(report.explain())
    assert "device nan" not in report.to_html()


def test_a_changed_sample_of_a_large_batch_raises(model, arrays, borrow_all_arrays):
    x, y = arrays
    report = jaxref.check(model, x, y, budget=0)
    detail, original = report.detail(sample=1), y[1].copy()
    y[1:3] = -1
    assert detail.actual.tolist() == original.tolist()
    with pytest.raises(JaxrefError, match="actual 'output' has changed in sample 2"):
        report.explain(sample=2)
    assert report.detail(sample=3).actual.tolist() == y[3].tolist()
    x[5] = x[5, ::-1].copy()
    with pytest.raises(JaxrefError, match="input 'x' has changed in sample 5"):
        report.blind_spots()


def test_a_truncated_file_raises(model, arrays, borrow_all_arrays, tmp_path):
    x, y = arrays
    np.save(tmp_path / "y.npy", y)
    report = jaxref.check(model, x, np.load(tmp_path / "y.npy", mmap_mode="r"), budget=0)
    assert report.detail(sample=1).actual.tolist() == y[1].tolist()
    (tmp_path / "y.npy").write_bytes(b"")
    assert report.detail().actual.tolist() == y[FAILING_SAMPLE].tolist()
    with pytest.raises(JaxrefError, match="'output' is in a file that has been truncated"):
        report.detail(sample=2)


def test_a_large_batch_is_not_copied():
    x = np.zeros((512, 1 << 17), "int8")
    model = jaxref.trace(lambda x: ops.negate(x), x[0])
    jaxref.check(model, x[:2], x[:2])
    tracemalloc.start()
    try:
        assert jaxref.check(model, x, x).passed
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < x.nbytes / 2


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 2, 70_001)])
def test_a_checksum_depends_on_the_values_of_its_sample_alone(rng, dtype, shape):
    rows = rng.integers(0, 2, shape).astype(dtype)
    before = snapshot.compute_checksums(rows)
    assert snapshot.compute_checksums(np.asfortranarray(rows[1:])).tolist() == before[1:].tolist()
    last = (1, *[-1] * (len(shape) - 1))
    rows[last] = not rows[last]
    assert (snapshot.compute_checksums(rows) != before).tolist() == [False, True, False]


def test_a_checksum_detects_negation_and_reordering(rng):
    row = rng.standard_normal(64)
    assert len(set(snapshot.compute_checksums(np.stack([row, -row, row[::-1]])))) == 3
