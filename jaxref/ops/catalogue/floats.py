"""Variants in floating-point formulas and precision."""

import math
from collections.abc import Callable

import numpy as np

from jaxref.ops.arithmetic import absolute, add, divide, multiply, subtract
from jaxref.ops.catalogue.entry import CONTRACTIONS, Call, variant
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.record import OPERATORS
from jaxref.ops.core.rounding import F32, Rounding, Tensor, get_working_type
from jaxref.ops.functions import sqrt
from jaxref.ops.logic import greater, select
from jaxref.ops.quantization import cast, round_fraction
from jaxref.ops.reduction import reduce_mean
from jaxref.tensors import get_element_type, is_float

TF32_ADVICE = (
    "On an NVIDIA GPU, turn TF32 off with torch.backends.cuda.matmul.allow_tf32 = False and"
    " torch.backends.cudnn.allow_tf32 = False in PyTorch, input_precision='ieee' in Triton's"
    " tl.dot, or jax_default_matmul_precision='highest' in JAX; or accept it with allow=['tf32']"
)


def _computes_floats(call: Call) -> bool:
    is_copy = OPERATORS[call.operator].category in ("movement", "selection")
    return is_float(call.dtype) and get_element_type(call.dtype).bits > 8 and not is_copy


def _compute_in_float32(call: Call) -> Tensor:
    narrow = {
        n: x
        for n, x in call.tensors.items()
        if is_float(x.dtype) and get_element_type(x.dtype).bits < 32
    }
    dtype_argument = {"dtype": F32} if "dtype" in call.arguments else {}
    return call(**{name: cast(x, dtype=F32) for name, x in narrow.items()}, **dtype_argument)


@variant()
def float_truncation(call: Call) -> Tensor | None:
    """The result is narrowed to 16 bits by truncation, not by rounding."""
    if not _computes_floats(call) or get_element_type(call.dtype).bits != 16:
        return None
    wide = call["x"] if call.operator == "cast" else _compute_in_float32(call)
    return cast(wide, dtype=call.dtype, rounding="toward_zero")


def _flush_subnormals(x: Tensor) -> Tensor:
    element_type = get_element_type(x.dtype)
    if element_type.kind != "float" or element_type.bits <= 8:
        return x
    return select(greater(element_type.smallest_normal, absolute(x)), 0.0, x)


@variant(forms=("both", "results", "operands"))
def subnormals_flushed(call: Call, form: str) -> Tensor | None:
    """Subnormal values are flushed to zero."""
    if not is_float(call.dtype) or not (_computes_floats(call) or "pool" in call.operator):
        return None
    result = (
        call()
        if form == "results"
        else call(**{n: _flush_subnormals(x) for n, x in call.tensors.items()})
    )
    return result if form == "operands" else _flush_subnormals(result)


def _describe_narrowing(form: str, _dtypes: list[np.dtype], _bit_exact: bool) -> str:
    kind = "TF32" if form.startswith("tf32") else "bfloat16"
    summary = f"The float32 factors are rounded to {kind} before they are multiplied ({form})"
    return f"{summary}. {TF32_ADVICE}" if kind == "TF32" else summary


@variant(
    *CONTRACTIONS,
    "pullback",
    forms=("tf32", "tf32_ties_away", "tf32_truncated", "bf16", "bf16_truncated"),
    allow={"float32_tensor_cores": True},
    describe=_describe_narrowing,
)
def narrow_operands(call: Call, form: str) -> Tensor | None:
    """The float32 factors are rounded to a narrower type before they are multiplied."""
    if call.operator == "pullback" and call["of"] not in CONTRACTIONS:
        return None
    # A gradient multiplies dy by one of the two forward factors.
    names = list(call.tensors)[: 3 if call.operator == "pullback" else 2]
    if any(call[name].dtype != F32 for name in names):
        return None
    rules: dict[str, Rounding] = {
        "": "half_even",
        "ties_away": "half_away",
        "truncated": "toward_zero",
    }
    bits, rounding = 7 if form.startswith("bf16") else 10, rules[form[5:]]
    return call(
        **{name: round_fraction(call[name], bits=bits, rounding=rounding) for name in names}
    )


@variant("normalize")
def epsilon_lost(call: Call) -> Tensor | None:
    """Epsilon is not added to the variance, or is too small to detect."""
    return call.call_if_changed(epsilon=0.0)


@variant("normalize", forms=("1e-6", "1e-5", "1e-4", "1e-3"))
def other_epsilon(call: Call, form: str) -> Tensor | None:
    """Epsilon has a different common value."""
    return (
        None
        if "epsilon" in call.tensors or math.isclose(call["epsilon"], float(form), rel_tol=1e-6)
        else call.call_if_changed(epsilon=float(form))
    )


def _normalize_with(call: Call, compute_deviation: Callable[[Tensor], Tensor]) -> Tensor:
    x, gamma, beta, mean, variance = (
        cast(call[name], dtype=get_working_type(call.dtype)) if name in call.tensors else call[name]
        for name in OPERATORS["normalize"].operands
    )
    if mean is None and call["center"]:
        mean = reduce_mean(x, axis=call["axis"], keepdims=True)
    x = x if mean is None else subtract(x, mean)
    if variance is None:
        variance = reduce_mean(multiply(x, x), axis=call["axis"], keepdims=True)
    y = divide(x, compute_deviation(variance))
    y = y if gamma is None else multiply(y, gamma)
    return cast(y if beta is None else add(y, beta), dtype=call.dtype)


@variant("normalize")
def epsilon_outside_root(call: Call) -> Tensor:
    """Epsilon is added to the standard deviation, not to the variance."""
    return _normalize_with(call, lambda variance: add(sqrt(variance), call["epsilon"]))


@variant("normalize")
def unbiased_variance(call: Call) -> Tensor | None:
    """The variance is divided by N - 1, not by N."""
    count = math.prod(call.shape[axis] for axis in resolve_axes(call["axis"], len(call.shape)))
    if call["variance"] is not None or count < 2:
        return None
    factor = count / (count - 1)
    return _normalize_with(
        call, lambda variance: sqrt(add(multiply(variance, factor), call["epsilon"]))
    )


@variant("gelu")
def gelu_by_tanh(call: Call) -> Tensor | None:
    """GELU is approximated with tanh, where the graph specifies erf."""
    return call.call_if_changed(form="tanh")


@variant("gelu")
def gelu_by_erf(call: Call) -> Tensor | None:
    """GELU is computed with erf, where the graph specifies the tanh approximation."""
    return call.call_if_changed(form="erf")
