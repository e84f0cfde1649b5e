import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.api.compare import compare
from jaxref.errors import JaxrefError

NAN, INF = np.nan, np.inf
LOOSE = [{"ulp": 1e30}, {"rtol": 1e30, "atol": 1e30}, {"tolerance": 1e30}]
CRITERIA = [{}, {"tolerance": 0}, *LOOSE]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1), ("f4", 1e-30), ("f4", 1e30), ("f8", 1), ("f2", 1), ("bfloat16", 1), ("i2", 999)],
)
def test_the_statistics_match_numpy(rng, dtype, scale):
    reference = rng.normal(size=(7, 203, 301)) * scale
    reference[rng.random(reference.shape) < 0.2] = 0
    actual, expected = (
        (reference * rng.normal(1.001, 0.003, reference.shape)).astype(dtype),
        reference.astype(dtype),
    )
    result = compare(actual, expected, rtol=0.004, atol=0.002 * scale)
    a, e = actual.astype("f8"), expected.astype("f8")
    absolute = np.abs(a - e)
    ulp = 1 if dtype == "i2" else np.spacing(np.abs(expected)).astype("f8")
    is_mismatch = ~np.isclose(a, e, 0.004, 0.002 * scale)
    assert result.mismatches == is_mismatch.sum() > 0
    assert result.first_mismatch.index == tuple(np.argwhere(is_mismatch)[0])
    relative = np.divide(absolute, np.abs(e), out=np.where(absolute > 0, INF, 0), where=e != 0)
    pairs = (result.absolute, absolute), (result.relative, relative), (result.ulp, absolute / ulp)
    for deviation, errors in (*pairs, (result.percent, 100 * relative)):
        assert deviation.value == errors[deviation.index] == pytest.approx(errors.max(), rel=1e-6)
        assert (deviation.actual, deviation.expected) == (a[deviation.index], e[deviation.index])
    assert result.bias == pytest.approx((a - e).mean(), abs=1e-6 * absolute.mean())
    assert result.sqnr == pytest.approx(10 * np.log10((e**2).sum() / (absolute**2).sum()), abs=1e-4)
    cosine = (a * e).sum() / np.sqrt((a**2).sum() * (e**2).sum())
    assert 1 - result.cosine == pytest.approx(1 - cosine, rel=1e-4)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize(
    ("actual", "expected"),
    [(NAN, 1), (1, NAN), (INF, 6e4), (6e4, INF), (INF, -INF), (NAN, INF), (NAN, 0)],
)
def test_nan_and_infinity_never_match_other_values(criterion, actual, expected):
    a, e = np.ones((2, 100_000), "f2")
    a[99_000], e[99_000] = actual, expected
    result = compare(a, e, **criterion)
    assert (result.mismatches, result.not_finite, result.absolute.index) == (1, 1, (99_000,))
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["absolute"]["value"] == "inf"


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_an_integer_never_matches_nan_or_infinity(criterion):
    assert compare(np.int8([0, 127]), np.float32([NAN, INF]), **criterion).mismatches == 2


@pytest.mark.parametrize(
    ("actual", "expected", "criterion", "passes"),
    [
        ([NAN, INF, -0.0], [NAN, INF, 0.0], {}, True),
        ([NAN, INF], [NAN, INF], {"rtol": 0.1}, True),
        ([NAN, INF], [NAN, INF], {"tolerance": 0}, True),
        ([-0.0], [0.0], {"tolerance": 0}, False),
        ([-NAN], [NAN], {"tolerance": 0}, False),
        ([-0.0, 101, -99], [0.0, 100, -100], {"tolerance": 1}, True),
        ([101.01], [100], {"tolerance": 1}, False),
        ([1e-40], [0], {"tolerance": 99}, False),
        ([INF], [INF], {"tolerance": 1}, False),
        ([NAN], [NAN], {"tolerance": 1}, False),
        ([1 + 2**-22, 2**-148], [1, 0], {"ulp": 2}, True),
        ([1 + 2**-22], [1], {"ulp": 1.9}, False),
        ([1 + 2**-23], [1], {}, False),
    ],
)
def test_criteria_at_their_boundaries(actual, expected, criterion, passes):
    assert compare(np.float32(actual), np.float32(expected), **criterion).passed == passes


def test_types_are_compared_by_value_without_rounding():
    assert compare(np.int64([2**62 + 100]), np.int64([2**62]), ulp=99).absolute.value == 100
    assert not compare(np.int64([2**62 + 100]), np.int64([2**62]), ulp=99)
    assert not compare(np.int8([-1]), np.uint8([255]))
    assert not compare(np.float32([0.1]), np.float64([0.1]))
    assert compare(np.float32([0.1]), np.float64([0.1]), ulp=0.5)
    assert compare(np.array([-8, 7], ml_dtypes.int4), np.array([-8, 7], ml_dtypes.bfloat16))
    assert compare([True, False], [True, True]).mismatches == 1
    assert compare(2.0, 3.0).absolute.index == ()


@pytest.mark.parametrize(
    ("actual", "expected", "criterion", "cause"),
    [
        ([1, 1], [1], {}, r"shape \[2\], but expected has \[1\]"),
        ([], [], {}, "nothing to compare"),
        ([1j], [1j], {}, "complex"),
        ([1], [1], {"rtol": NAN}, "finite"),
        ([1], [1], {"ulp": -1}, "negative"),
        ([1], [1], {"ulp": 1, "atol": 1}, "give one"),
    ],
)
def test_an_invalid_comparison_is_rejected(actual, expected, criterion, cause):
    with pytest.raises(JaxrefError, match=cause):
        compare(actual, expected, **criterion)


def test_memory_does_not_grow_with_the_files(tmp_path):
    np.save(tmp_path / "e.npy", np.ones((2048, 4096), ">f4", "F"))
    np.zeros((2048, 4096), "f4").tofile(tmp_path / "a.bin")
    tracemalloc.start()
    result = compare(tmp_path / "a.bin", tmp_path / "e.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.mismatches == 2048 * 4096
    assert peak < 12 << 20


@pytest.mark.parametrize(
    ("ulp_offset", "criterion", "passes"),
    [
        (0, {"exact": True}, True),
        (0, {"tolerance": 0}, True),
        (0, {"ulp": 0.5}, True),
        (1, {"exact": True}, False),
        (1, {"tolerance": 0}, False),
        (2, {"ulp": 1.4}, False),
        (2, {"ulp": 2.5}, True),
        (2, {"tolerance": 0.01}, False),
        (2, {"tolerance": 0.3}, True),
    ],
)
def test_check_applies_a_criterion_to_the_float64_reference(ulp_offset, criterion, passes):
    x = np.linspace(1.1, 1.3, 50).astype("f2")
    actual = ((x.astype("f8") ** 2).astype("f2").view("u2") + ulp_offset).view("f2")
    assert (
        jaxref.check(jaxref.trace(lambda x: ops.multiply(x, x), x), x, actual, **criterion).passed
        == passes
    )


def test_check_keeps_integers_exact_unless_given_ulp():
    x = np.arange(9, dtype="i4")
    model = jaxref.trace(lambda x: ops.add(x, x), x)
    criteria = [{"exact": True}, {"atol": 5}, {"tolerance": 500}, {"ulp": 0.5}, {"ulp": 1}]
    verdicts = [jaxref.check(model, x, 2 * x + (x > 0), **each).passed for each in criteria]
    assert verdicts == [False, False, False, False, True]


def test_an_overflow_does_not_match_a_finite_value():
    assert not jaxref.compare(np.float16([np.inf]), np.float32([1e30]), rtol=1e-3).passed
