"""Reproducers and diagrams of a user's operator that has two results."""

import runpy
import sys
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest

import jaxref
from jaxref import ops, viz
from jaxref.ops.core.record import OPERATORS

MODULE_SOURCE = """
from jaxref.extend import operator

@operator()
def split_digits(x, *, base=10):
    return x // base, x % base
"""
X = np.int32([17, 42, 255, 8])
HIGH, LOW = np.divmod(X, 16)


@pytest.fixture(scope="module")
def split_digits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    (directory / "digit_plugin.py").write_text(MODULE_SOURCE)
    with patch.dict(OPERATORS), patch.object(sys, "path", [str(directory), *sys.path]):
        yield import_module("digit_plugin").split_digits
    del sys.modules["digit_plugin"]


@pytest.fixture(scope="module")
def report(split_digits):
    """The second result fails in one element."""

    def compute_digits(x):
        return dict(zip(("high", "low"), split_digits(x, base=16), strict=True))

    actual = {"high": HIGH, "low": LOW + (X == 42)}
    return jaxref.check(jaxref.trace(compute_digits, X), X, actual, budget=0)


def test_the_reproducer_imports_the_operator_and_checks_the_failing_result(
    report, tmp_path, capsys
):
    report.save_reproducer(tmp_path)
    assert "y0, y1 = custom_split_digits(" in (tmp_path / "reproduce.py").read_text()
    variables = runpy.run_path(str(tmp_path / "reproduce.py"))
    assert variables["expected"].tolist() == LOW.tolist()
    assert "1 of 4 elements fail" in capsys.readouterr().out


def test_the_reproducer_saves_every_result_that_the_failing_tensor_depends_on(
    split_digits, tmp_path, capsys
):
    model = jaxref.trace(lambda x: ops.add(*split_digits(x, base=16)), X)
    report = jaxref.check(model, X, HIGH + LOW + 1, budget=0)
    [fault] = report.faults
    report.save_reproducer(tmp_path, replace(fault, node=fault.region[0]))
    variables = runpy.run_path(str(tmp_path / "reproduce.py"))
    np.testing.assert_array_equal(variables["expected"], [HIGH, LOW])
    assert capsys.readouterr().out.startswith("PASS")


def test_an_operator_that_cannot_be_imported_is_rejected(report, tmp_path, monkeypatch):
    monkeypatch.delattr("digit_plugin.split_digits")
    with pytest.raises(jaxref.UnsupportedError, match="cannot import the operator 'split_digits'"):
        report.save_reproducer(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_diagram_has_one_row_for_both_results(report):
    texts = [text.get_text() for text in viz.graph(report).axes[0].texts]
    assert texts[3:] == [
        "split_digits_1 (split_digits)",
        "low: int32[4] (+1)",
        "\N{BALLOT X} at fault",
    ]
