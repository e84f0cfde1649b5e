"""Variants in how a value is rounded to an integer."""

from jaxref.ops.arithmetic import add, clamp, subtract
from jaxref.ops.catalogue.entry import Call, variant
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.quantization import cast
from jaxref.tensors import is_float, is_integer, limits

_ROUNDING_OPERATORS = ("quantize", "rescale", "avg_pool", "cast", "round_whole")
_NEAREST_MODES = (
    "half_even",
    "half_away",
    "half_up",
    "half_down",
    "single",
    "double",
    "reciprocal",
)


def _replace_rounding(call: Call, rounding: str) -> Tensor | None:
    to_integers = is_integer(call.arguments.get("codes") or call.dtype)
    if call.operator == "cast":
        to_integers = to_integers and is_float(call["x"].dtype)
    if (
        not (to_integers or call.operator == "round_whole")
        or call["rounding"] not in _NEAREST_MODES
    ):
        return None
    # A single rounding already rounds ties upwards.
    return (
        None
        if (call["rounding"], rounding) == ("single", "half_up")
        else call.call_if_changed(rounding=rounding)
    )


@variant("rescale")
def double_rounding(call: Call) -> Tensor | None:
    """The product is rounded to 31 bits and then again by the shift, as gemmlowp does."""
    return call.call_if_changed(rounding="double")


@variant("rescale")
def single_rounding(call: Call) -> Tensor | None:
    """The product is rounded once, with ties upwards."""
    return call.call_if_changed(rounding="single")


@variant(*_ROUNDING_OPERATORS)
def ties_away(call: Call) -> Tensor | None:
    """Ties are rounded away from zero."""
    return _replace_rounding(call, "half_away")


@variant(*_ROUNDING_OPERATORS)
def ties_up(call: Call) -> Tensor | None:
    """Ties are rounded upwards."""
    return _replace_rounding(call, "half_up")


@variant(*_ROUNDING_OPERATORS)
def ties_even(call: Call) -> Tensor | None:
    """Ties are rounded to even."""
    return _replace_rounding(call, "half_even")


@variant("rescale")
def float_rescale(call: Call) -> Tensor | None:
    """The accumulator is scaled in float32 and rounded with ties to even, as XNNPACK does."""
    return call.call_if_changed(rounding="float32")


@variant(*_ROUNDING_OPERATORS)
def truncation(call: Call) -> Tensor | None:
    """Values are truncated toward zero, not rounded."""
    return _replace_rounding(call, "toward_zero")


@variant(*_ROUNDING_OPERATORS)
def round_down(call: Call) -> Tensor | None:
    """Values are rounded down, as by an arithmetic right shift."""
    return _replace_rounding(call, "down")


@variant("quantize", "avg_pool", forms=("half_even", "half_away"))
def zero_point_side(call: Call, form: str) -> Tensor | None:
    """The zero point is applied on the other side of the rounding, which changes ties."""
    if call.operator == "quantize":
        return call(zero_point_first=not call["zero_point_first"], rounding=form)
    if is_float(call.dtype) or call["divisor"] != "inside":
        return None
    means = call(x_zero_point=0, y_zero_point=0, rounding=form)
    if call["y_zero_point"] is None:
        return means
    x_zero, y_zero = (cast(call[name], dtype="int32") for name in ("x_zero_point", "y_zero_point"))
    shifted = add(subtract(cast(means, dtype="int32"), x_zero), y_zero)
    return cast(clamp(shifted, *limits(call.dtype)), dtype=call.dtype)


@variant("pullback")
def gradient_mask_side(call: Call) -> Tensor | None:
    """A quantizer's gradient tests for saturation on the other side of the rounding, which
    matters within half an LSB outside the range. PyTorch tests after it."""
    if call["of"] != "quantize":
        return None
    settings = dict(call["settings"])
    is_after = settings["gradient_mask"] == "after_rounding"
    settings["gradient_mask"] = "before_rounding" if is_after else "after_rounding"
    return call(settings=list(settings.items()))
