"""Variants in padding, window placement and sampling positions."""

from typing import get_args

import numpy as np

from jaxref.ops.catalogue.entry import CONVOLUTIONS, Call, variant
from jaxref.ops.convolution import get_conv_window
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.core.windows import Pads, resolve_padding
from jaxref.ops.movement import pad, reverse
from jaxref.ops.pooling import Divisor, Overhang, get_pool_window
from jaxref.tensors import expand_layout, is_float

_POOLS = ("max_pool", "avg_pool")


def _get_pads(call: Call) -> Pads:
    if call.operator in _POOLS:
        return get_pool_window(call.arguments)[0].pads
    window = get_conv_window(call.arguments)
    if call.operator == "conv":
        return window.pads
    return resolve_padding(call["padding"], np.subtract(window.spans, window.strides).tolist())


def _pad_with_zeros(call: Call) -> Tensor | None:
    pads, x = _get_pads(call), call["x"]
    if not np.any(pads) or np.min(pads) < 0:
        return None
    spatial = iter(pads)
    letters = expand_layout(call["data_format"], x.ndim)
    padding = [(0, 0) if letter in "NC" else next(spatial) for letter in letters]
    return call(x=pad(x, padding=padding), padding="VALID")


@variant("conv", "avg_pool", needs_quantized_operands=True)
def pad_with_zero(call: Call) -> Tensor | None:
    """Padding holds the quantized value 0, not the zero point."""
    has_no_zero_point = isinstance(call["x_zero_point"], int) and not call["x_zero_point"]
    return None if is_float(call["x"].dtype) or has_no_zero_point else _pad_with_zeros(call)


@variant("max_pool")
def max_pool_pads_zero(call: Call) -> Tensor | None:
    """Padding holds 0 and is included in the maximum."""
    return _pad_with_zeros(call)


@variant(*CONVOLUTIONS, *_POOLS)
def padding_swapped(call: Call) -> Tensor | None:
    """The odd element of padding is on the other side: SAME_UPPER and SAME_LOWER are swapped."""
    pads = _get_pads(call)
    swapped = tuple((after, before) for before, after in pads)
    return None if swapped == pads else call(padding=swapped)


@variant("avg_pool", forms=get_args(Divisor))
def average_divisor(call: Call, form: str) -> Tensor | None:
    """The divisor differs: it counts input elements, input and padding elements, or all taps."""
    return (
        call.call_if_changed(divisor=form)
        if np.any(get_pool_window(call.arguments)[1].pads)
        else None
    )


@variant(*_POOLS, forms=get_args(Overhang))
def last_window(call: Call, form: str) -> Tensor | None:
    """A last window that overhangs the input is kept or dropped by a different ceil rule."""
    outputs = [
        get_pool_window({**call.arguments, "overhang": rule})[1].outputs
        for rule in (form, call["overhang"])
    ]
    return None if outputs[0] == outputs[1] else call(overhang=form)


@variant(*CONVOLUTIONS)
def kernel_flipped(call: Call) -> Tensor | None:
    """The kernel is flipped, as in a true convolution."""
    w = call["w"]
    letters = enumerate(expand_layout(call["weights_format"], w.ndim))
    axes = [axis for axis, letter in letters if letter not in "IO" and w.shape[axis] > 1]
    return call(w=reverse(w, axis=axes)) if axes else None


@variant("resize", forms=("half_pixel", "asymmetric", "align_corners"))
def resize_coordinates(call: Call, form: str) -> Tensor | None:
    """Outputs are mapped to input positions by a different convention."""
    return (
        call.call_if_changed(coordinates=form)
        if is_float(call.dtype) or call["method"] == "nearest"
        else None
    )


@variant("resize", forms=("down", "half_up", "half_down", "asymmetric_down"))
def nearest_neighbour(call: Call, form: str) -> Tensor | None:
    """The nearest neighbour is selected by a different rounding rule."""
    if call["method"] != "nearest":
        return None
    if form == "asymmetric_down":
        return call.call_if_changed(coordinates="asymmetric", rounding="down")
    return call.call_if_changed(rounding=form)
