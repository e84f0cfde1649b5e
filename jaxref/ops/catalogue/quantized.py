"""Variants in integer arithmetic, zero points and scales."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxref.ops.arithmetic import clamp, subtract
from jaxref.ops.catalogue.entry import CONTRACTIONS, Call, variant
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.record import OPERATORS
from jaxref.ops.core.rounding import Operand, Tensor
from jaxref.ops.core.subnormals import FOLLOWS_OPERANDS
from jaxref.ops.core.summation import use_pair_saturation
from jaxref.ops.error_bounds.rules import bound_exact
from jaxref.ops.movement import pad, reshape, strided_slice, tile
from jaxref.ops.quantization import cast
from jaxref.tensors import bit_width, expand_layout, is_integer, limits

_SCALING_OPERATORS = ("quantize", "dequantize")


@operator(error=bound_exact, underflow=FOLLOWS_OPERANDS)
def contract_in_pairs(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    x_zero_point: Operand,
    w_zero_point: Operand,
    *,
    of: str,
    settings: Sequence[Sequence[Any]],
) -> Array:
    """Run the 8-bit convolution or matmul ``of`` as x86's ``vpmaddubsw`` does.

    Neighbouring products of unsigned data and signed weights are added in saturating int16. Signed
    data is first shifted by 128. ``settings`` pairs the names of the attributes with their values.

    >>> x, w = jnp.array([255, 255], "uint8"), jnp.array([127, 127], "int8")
    >>> contract_in_pairs(x, w, None, 0, 0, of="matmul", settings=[])
    Array(32767, dtype=int32)
    """
    with use_pair_saturation():
        return OPERATORS[of].function(
            x, w, bias, x_zero_point, w_zero_point, **dict(map(tuple, settings))
        )


def _pad_to_even_extent(x: Tensor, layout: str, letter: str) -> Tensor:
    return pad(x, padding=[(0, each == letter) for each in expand_layout(layout, x.ndim)])


@variant(*CONTRACTIONS, forms=("flat", "per_tap"), needs_quantized_operands=True)
def pair_saturation(call: Call, form: str) -> Tensor | None:
    """Neighbouring u8 x s8 products are added in saturating int16, as on x86 without VNNI."""
    operands = OPERATORS[call.operator].operands
    x, w, *rest = (call[name] for name in operands)
    if x.dtype not in (np.uint8, np.int8) or w.dtype != np.int8:
        return None
    if form == "per_tap":
        # Each tap pairs its own channels, so with an odd count the last one is unpaired.
        if (
            call.operator != "conv"
            or call["groups"] > 1
            or not isinstance(call["w_zero_point"], int)
        ):
            return None
        channels = x.shape[expand_layout(call["data_format"], x.ndim).index("C")]
        if channels % 2 == 0 or call["w_zero_point"]:
            return None
        x, w = (
            _pad_to_even_extent(x, call["data_format"], "C"),
            _pad_to_even_extent(w, call["weights_format"], "I"),
        )
    settings = [pair for pair in call.arguments.items() if pair[0] not in operands]
    return contract_in_pairs(x, w, *rest, of=call.operator, settings=settings)


@variant("quantize", "rescale")
def early_saturation(call: Call) -> Tensor | None:
    """Values are clamped to the result's range before they are scaled, not after."""
    quantized_dtype, x = call.arguments.get("codes") or call.dtype, call["x"]
    if not is_integer(quantized_dtype) or bit_width(x.dtype) <= bit_width(quantized_dtype):
        return None
    return call(x=clamp(x, *limits(quantized_dtype)))


def _find_zero_point_operands(call: Call) -> tuple[str, str] | None:
    """Return the names of the 8-bit data operand and of its zero point, unless that is 0."""
    data = OPERATORS[call.operator].operands[0]
    zero = "zero_point" if call.operator == "dequantize" else f"{data}_zero_point"
    has_no_zero_point = isinstance(call[zero], int) and not call[zero]
    return (
        None if has_no_zero_point or call[data].dtype not in (np.int8, np.uint8) else (data, zero)
    )


@variant(*CONTRACTIONS, "dequantize", "rescale", forms=("int8", "uint8"))
def zero_point_wraps(call: Call, form: str) -> Tensor | None:
    """The zero point is subtracted in 8 bits, where the difference wraps around."""
    if (names := _find_zero_point_operands(call)) is None or max(
        np.shape(call[names[1]]), default=1
    ) > 1:
        return None
    data, zero = names
    if form == "uint8" and call[data].dtype != np.uint8:
        return None
    difference = subtract(cast(call[data], dtype="int32"), cast(call[zero], dtype="int32"))
    return call(**{data: cast(difference, dtype=form), zero: 0})


@variant(*CONTRACTIONS, "dequantize", "rescale")
def zero_point_ignored(call: Call) -> Tensor | None:
    """The input's zero point is not subtracted."""
    return None if (names := _find_zero_point_operands(call)) is None else call(**{names[1]: 0})


@variant(*_SCALING_OPERATORS, "rescale", forms=tuple("012345"))
def scale_axis(call: Call, form: str) -> Tensor | None:
    """Per-channel scales are applied along a different axis."""
    axis, scale = call["axis"], call["multiplier" if call.operator == "rescale" else "scale"]
    if axis is None or int(form) >= len(call.shape) or np.shape(scale) != (call.shape[int(form)],):
        return None
    return (
        None if axis % len(call.shape) == int(form) or scale.shape == (1,) else call(axis=int(form))
    )


@variant(*_SCALING_OPERATORS)
def scales_tiled(call: Call) -> Tensor | None:
    """The scales of the groups are tiled along the axis, not repeated within each group."""
    if call["group"] is None or np.ndim(call["scale"]) != len(call.shape):
        return None

    def tile_values(values: Tensor) -> Tensor:
        if np.shape(values) != call["scale"].shape:
            return values
        multiples = [
            -(-extent // values_extent)
            for extent, values_extent in zip(call.shape, values.shape, strict=True)
        ]
        return strided_slice(
            tile(values, multiples=multiples), starts=[0] * values.ndim, stops=call.shape
        )

    return call(
        scale=tile_values(call["scale"]),
        zero_point=tile_values(call["zero_point"]),
        group=(1,) * len(call.shape),
    )


@variant(*_SCALING_OPERATORS, "rescale")
def first_scale_only(call: Call) -> Tensor | None:
    """The first channel's scale is used for every channel."""
    names = ("multiplier", "shift") if call.operator == "rescale" else ("scale",)
    per_channel_names = [name for name in names if max(np.shape(call[name]), default=1) > 1]
    first_values = {
        n: strided_slice(reshape(call[n], shape=[-1]), starts=[0], stops=[1])
        for n in per_channel_names
    }
    return call(**first_values) if first_values else None
