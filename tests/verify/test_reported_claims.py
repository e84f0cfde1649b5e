"""A verdict needs numbers to compare, and a report gives the bound that determined it."""

import numpy as np
import pytest

import jaxref
from jaxref import ops


def test_an_all_nan_output_has_no_verdict_unless_some_sample_has_numbers():
    x = np.float32([[-1, -2], [-3, 4]])
    model = jaxref.trace(lambda x: ops.sqrt(x), x[0])
    actual = np.float32([[np.nan, np.nan], [np.nan, 2]])
    report = jaxref.check(model, x[0], actual[0])
    assert (report.verdict, report.result.settled_by) == ("inconclusive", ())
    assert "no number was compared" in str(report)
    assert jaxref.check(model, x[0], actual[0], atol=1).verdict == "inconclusive"
    assert jaxref.check(model, x, actual).verdict == "pass"
    assert jaxref.check(model, x[0], np.float32([1, 2]), budget=0).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_empty_outputs_have_no_verdict_unless_another_has_elements(dtype):
    empty, full = np.zeros((0, 4), dtype), np.ones(3, dtype)
    model = jaxref.trace(lambda a, b: (ops.relu(a), ops.relu(b)), empty, full)
    assert jaxref.check(model, [empty, full], [empty, full]).verdict == "pass"
    report = jaxref.check(model, [empty, full], empty, outputs="output_0")
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize("factor", [1.02, 3])
def test_a_failure_reports_the_bound_widened_by_the_replay(factor):
    x = np.full((2, 1 << 16), 0.1, np.float32)
    model, mean = jaxref.trace(lambda x: ops.reduce_mean(x, axis=1), x), x[:, 0]
    report = jaxref.check(model, x, mean * np.float32(factor), budget=0)
    bound = report.tensors["output"].worst[0].bound
    assert bound == report.detail().bound.max()
    errors = [np.float32([0, scale * bound]) for scale in (0.9, 1.1)]
    verdicts = [jaxref.check(model, x, mean + error, budget=0).verdict for error in errors]
    assert verdicts == ["pass", "fail"]
