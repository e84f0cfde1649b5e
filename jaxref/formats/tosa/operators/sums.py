"""MATMUL, the Fourier transforms, ARGMAX and the reductions."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxref import ops
from jaxref.formats.tosa.call import Call, Lowering
from jaxref.formats.tosa.elements import RANGES
from jaxref.formats.tosa.operators.overflow import (
    get_max_magnitude,
    get_max_weight_sum,
    get_zero_point,
    require_sums_fit,
    subtract_zero_point,
)
from jaxref.formats.tosa.signature import FLOATS, FP8, INTEGERS, Kind, expand_types
from jaxref.formats.tosa.value import Value, fits_type, is_in_range
from jaxref.ops.fourier import fft2
from jaxref.ops.partial_sums import running_sum, sums_fit


def _check_matmul(call: Call) -> None:
    a, b, *zero_points = call.inputs
    for zero_point in zero_points:
        call.check_zero_point(zero_point, "input")
    call.check_error_if(
        a.shape[0] != b.shape[0], "BatchMismatch", f"the batches of {a} and {b} differ"
    )
    cause = f"{a} has {a.shape[2]} columns, but {b} has {b.shape[1]} rows"
    call.check_error_if(a.shape[2] != b.shape[1], "ChannelMismatch", cause)
    call.check_output_shape((*a.shape[:2], b.shape[2]), "WrongOutputShape")


def _lower_matmul(call: Call) -> Any:
    a, b, a_zero_point, b_zero_point = call.inputs
    zero_points = get_zero_point(a_zero_point), get_zero_point(b_zero_point)
    y = ops.matmul(a.symbol, b.symbol, None, *zero_points, accumulator=call.dtype, dtype=call.dtype)
    if not a.is_integer:
        return y

    def build_check(bits: int) -> Array:
        # Each matrix of the batch is a group of a convolution with one tap.
        rows, columns = (
            ops.reshape(ops.transpose(x, order=(1, 0, 2)), shape=(1, x.shape[1], -1))
            for x in (subtract_zero_point(a, a_zero_point), subtract_zero_point(b, b_zero_point))
        )
        return sums_fit(rows, columns, bits=bits, groups=a.shape[0])

    max_sum = get_max_magnitude(a, a_zero_point) * get_max_weight_sum(b, b_zero_point, (1,))
    require_sums_fit(call, call.output.element, max_sum, build_check)
    return call.create_result(y, (-max_sum, max_sum))


def _check_fft(call: Call) -> None:
    x, (batch, height, width) = call.inputs[0], call.inputs[0].shape
    has_invalid_size = height.bit_count() != 1 or width.bit_count() != 1
    call.check_error_if(
        has_invalid_size, "KernelNotPowerOfTwo", f"H and W of {x} must be powers of two"
    )
    cause = f"the real part is {x}, but the imaginary part {call.inputs[-1]}"
    call.check_error_if(x.shape != call.inputs[-1].shape, "FFTInputShapeMismatch", cause)
    has_batch_mismatch = any(output.shape[0] != batch for output in call.outputs)
    call.check_error_if(
        has_batch_mismatch, "BatchMismatch", f"an output's batch is not that of {x}"
    )
    call.raise_violations()
    columns = width // 2 + 1 if call.kind == "RFFT2D" else width
    call.check_output_shape((batch, height, columns), "FFTOutputShapeMismatch")
    call.check_limit("kernel", "H or W", height, width)


def _lower_fft(call: Call) -> list[Array]:
    parts, inverse = [x.symbol for x in call.inputs], call.attributes.inverse
    return [fft2(*parts, part="real", inverse=inverse), fft2(*parts, part="imag", inverse=inverse)]


def _check_argmax(call: Call) -> None:
    call.check_axis()
    [x], axis = call.inputs, call.attributes.axis
    same_rank = len(call.output.shape) == x.rank - 1
    rule = "ArgmaxOutputShapeMismatch" if same_rank else "ArgmaxOutputRankMismatch"
    call.check_output_shape(x.shape[:axis] + x.shape[axis + 1 :], rule)


def _lower_argmax(call: Call) -> Value:
    [x], axis = call.inputs, call.attributes.axis
    return call.create_result(ops.argmax(x.symbol, axis=axis, nan=call.nan), (0, x.shape[axis] - 1))


def _check_reduction(call: Call) -> None:
    call.check_axis()
    [x], axis = call.inputs, call.attributes.axis
    rule = "WrongOutputShape" if call.output.shape[axis : axis + 1] == (1,) else "ShapeOfAxisNotOne"
    call.check_output_shape((*x.shape[:axis], 1, *x.shape[axis + 1 :]), rule)


def _create_reduction_lowering(function: Callable[..., Array]) -> Lowering:
    def lower(call: Call) -> Value:
        [x] = call.inputs
        nan = {} if call.attributes.nan_mode == "UNKNOWN" else {"nan": call.nan}
        y = function(x.symbol, axis=call.attributes.axis, keepdims=True, **nan)
        return call.create_result(y, x.bounds)

    return lower


def _lower_sum(call: Call) -> Value:
    [x], axis = call.inputs, call.attributes.axis
    bounds = [bound * x.shape[axis] for bound in x.bounds]
    if x.is_integer and not fits_type(bounds, "i32"):
        sums = running_sum(x.cast("int64"), axis=axis)
        in_range = is_in_range(Value(sums, "i32", x.shape, *bounds), *RANGES["i32"])
        call.require(in_range, "a partial sum overflows i32")
    accumulator = "float32" if x.element == "bf16" else call.dtype
    y = ops.reduce_sum(x.symbol, axis=axis, keepdims=True, accumulator=accumulator)
    return call.create_result(y, bounds)


def _declare_reduction(elements: str, lower: Lowering, attributes: str = "") -> Kind:
    return Kind(
        "input T 1+ -> output T", expand_types(elements), lower, _check_reduction, attributes
    )


KINDS = {
    "ARGMAX": Kind(
        "input T 1+ -> output i32",
        expand_types(f"i8 i16 {FLOATS} {FP8}"),
        _lower_argmax,
        _check_argmax,
        "nan_mode",
    ),
    "MATMUL": Kind(
        "A T 3, B T 3, A_zp T [1], B_zp T [1] -> output O 3",
        [
            "i8 i32",
            "i16 i48",
            *expand_types(FLOATS, "{} f32"),
            *expand_types(f"f16 {FP8}", "{} f16"),
        ],
        _lower_matmul,
        _check_matmul,
    ),
    "FFT2D": Kind("real T 3, imag T 3 -> real T 3, imag T 3", ["f32"], _lower_fft, _check_fft),
    "RFFT2D": Kind("real T 3 -> real T 3, imag T 3", ["f32"], _lower_fft, _check_fft),
    "REDUCE_ALL": _declare_reduction("bool", _create_reduction_lowering(ops.reduce_min)),
    "REDUCE_ANY": _declare_reduction("bool", _create_reduction_lowering(ops.reduce_max)),
    "REDUCE_MAX": _declare_reduction(
        f"{INTEGERS} {FLOATS}", _create_reduction_lowering(ops.reduce_max), "nan_mode"
    ),
    "REDUCE_MIN": _declare_reduction(
        f"{INTEGERS} {FLOATS}", _create_reduction_lowering(ops.reduce_min), "nan_mode"
    ),
    "REDUCE_PRODUCT": _declare_reduction(FLOATS, _create_reduction_lowering(ops.reduce_product)),
    "REDUCE_SUM": _declare_reduction(f"i32 {FLOATS}", _lower_sum),
}
