"""Every operator's error rule, against the errors of conforming kernels.

``python -m benchmarks.error_model`` prints the measurements, for every type.
"""

import importlib
import json
import pkgutil

import pytest

import jaxref.ops
from benchmarks.error_model_cases import CASES, OPERATORS_WITHOUT_CASES, PROPAGATED
from benchmarks.error_model_measuring import (
    RECORD_PATH,
    RecordMismatchError,
    find_loose_reason,
    is_too_loose,
    measure_case,
)
from jaxref.ops.core.record import OPERATORS

RECORDED_RATIOS = json.loads(RECORD_PATH.read_text())
SLOW_OPERATORS = """avg_pool broadcast_to concatenate conv conv_transpose dequantize fft2 max_pool
    pad resize tile top_k""".split()
# Gradients share a few rules, so these cover each rule in other types, and each discontinuity.
EXTRA_COLUMNS = {
    "multiply gradient": ("float64", "float16", "bfloat16"),
    "maximum gradient": (PROPAGATED,),
    "exp gradient": ("float64", "bfloat16", PROPAGATED),
    "sqrt gradient": ("float16",),
    "rsqrt gradient": ("float16",),
    "sigmoid gradient": ("bfloat16",),
    "tanh gradient": ("float16",),
    "gather gradient": ("float64", "bfloat16", PROPAGATED),
    "reduce_max gradient": (PROPAGATED,),
    "matmul gradient": ("float64", "bfloat16", PROPAGATED),
    "dequantize": ("float8_e4m3fn", PROPAGATED),
    "conv": ("bfloat16",),
}


def select_columns(case):
    """Return every column, or for a case that is slow to trace, float32 and ``EXTRA_COLUMNS``."""
    if not (case.is_gradient or case.operator in SLOW_OPERATORS):
        return case.columns
    return [x for x in case.columns if x in ("float32", *EXTRA_COLUMNS.get(case.name, ()))]


def test_every_float_operator_and_gradient_has_a_case():
    for module in pkgutil.iter_modules(jaxref.ops.__path__, "jaxref.ops."):
        importlib.import_module(module.name)
    exempt = {name for names in OPERATORS_WITHOUT_CASES.values() for name in names}
    records = [
        record
        for name, record in OPERATORS.items()
        if record.function.__module__.startswith("jaxref.") and name not in exempt
    ]
    expected = {(x.name, False) for x in records}
    expected |= {(x.name, True) for x in records if x.gradient_error or x.vjp_rule}
    assert {(case.operator, case.is_gradient) for case in CASES} == expected


@pytest.mark.parametrize(
    ("case", "column"),
    [(case, x) for case in CASES for x in select_columns(case)],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_rule_accepts_conforming_kernels_and_is_not_much_looser(case, column):
    measurement = measure_case(case, column)
    assert measurement.passes, measurement
    assert find_loose_reason(case, column) or not is_too_loose(measurement, column), measurement
    # Halving or doubling a variance moves these by 40%.
    recorded = RECORDED_RATIOS.get(case.name, {}).get(column)
    if recorded is None or list(measurement[:2]) != pytest.approx(recorded, rel=0.03, abs=1e-6):
        raise RecordMismatchError(
            f"measured {measurement[:2]}, recorded {recorded}; if the rule is meant to change, run"
            " `python -m benchmarks.error_model --record`"
        )
