"""Variants of the operators that make up attention and rotary position embeddings."""

import math

from jaxref.ops.arithmetic import add, multiply, negate
from jaxref.ops.catalogue.entry import Call, variant
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import is_integer


def _shift_key_distance(call: Call, shift: int) -> Tensor | None:
    """Shift the integer matrix that is compared with a constant: a key's distance from a query."""
    names = list(call.tensors)
    if len(names) != 1 or len(call.shape) < 2 or not shift:
        return None
    distance = call[names[0]]
    if not is_integer(distance.dtype) or distance.dtype.itemsize < 4 or distance.dtype.kind == "u":
        return None
    return call(**{names[0]: add(distance, -shift)})


@variant("greater_equal", forms=("later", "earlier"))
def mask_off_by_one(call: Call, form: str) -> Tensor | None:
    """The causal or sliding-window mask is shifted by one key."""
    return _shift_key_distance(call, 1 if form == "later" else -1)


@variant("greater_equal", forms=("bottom_right", "top_left"))
def mask_alignment(call: Call, form: str) -> Tensor | None:
    """The causal or sliding-window mask is aligned to the opposite corner of the scores."""
    query_count, key_count = (1, 1, *call.shape)[-2:]
    shift = key_count - query_count
    return _shift_key_distance(call, shift if form == "bottom_right" else -shift)


@variant("log_sum_exp")
def log_sum_exp_base_two(call: Call) -> Tensor:
    """The logarithm is to base 2, as kernels that use exp2 store it."""
    return multiply(call(), math.log2(math.e))


@variant("rotate_pairs")
def rope_pairing(call: Call) -> Tensor | None:
    """The features are paired as neighbours instead of across halves, or the reverse."""
    other = "interleaved" if call["pairing"] == "half" else "half"
    return call(pairing=other) if call["cos"].shape[-1] > 1 else None


@variant("rotate_pairs")
def rope_direction(call: Call) -> Tensor:
    """The pairs are rotated in the opposite direction."""
    return call(sin=negate(call["sin"]))
