"""Variants that permute the elements of an operand or of the result."""

import math
from collections.abc import Sequence

import numpy as np

from jaxref.ops.catalogue.entry import CONVOLUTIONS, Call, variant
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.movement import reshape, reverse, transpose
from jaxref.tensors import expand_layout, get_element_type, layout_permutation

_DIRECTIONS = ("read_as", "stored_as")
_DATA_FORMS = tuple(f"{way}_{layout}" for way in _DIRECTIONS for layout in ("NCX", "NXC"))
_WEIGHT_FORMS = tuple(
    f"{way}_{name}" for way in _DIRECTIONS for name in ("OIX", "XIO", "OXI", "IOX", "XOI", "IXO")
)


def _reinterpret_layout(x: Tensor, order: Sequence[int], form: str) -> Tensor | None:
    """Reinterpret ``x`` as stored in axis ``order``, or store it so under its original shape."""
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return None
    if form.startswith("stored_as"):
        return reshape(transpose(x, order=order), shape=x.shape)
    return transpose(
        reshape(x, shape=[x.shape[axis] for axis in order]), order=np.argsort(order).tolist()
    )


def _move_channel_axis(x: Tensor, form: str) -> Tensor | None:
    if not 3 <= x.ndim <= 5:
        return None
    target = form[-3:]
    return _reinterpret_layout(
        x, layout_permutation("NXC" if target == "NCX" else "NCX", target, x.ndim), form
    )


@variant(forms=_DATA_FORMS[::-1], edge="output")
def output_layout(call: Call, form: str) -> Tensor | None:
    """The result is stored channels-first instead of channels-last, or the reverse."""
    return _move_channel_axis(call(), form) if 3 <= len(call.shape) <= 5 else None


@variant(forms=_DATA_FORMS, edge="input")
def input_layout(call: Call, form: str) -> Tensor | None:
    """The input is read as channels-first instead of channels-last, or the reverse."""
    name = next(iter(call.tensors), None)
    permuted = None if name is None else _move_channel_axis(call[name], form)
    return None if name is None or permuted is None else call(**{name: permuted})


@variant(*CONVOLUTIONS, forms=_WEIGHT_FORMS)
def weights_layout(call: Call, form: str) -> Tensor | None:
    """The weights are read in a different layout."""
    w = call["w"]
    permuted = _reinterpret_layout(
        w, layout_permutation(call["weights_format"], form[-3:], w.ndim), form
    )
    return None if permuted is None else call(w=permuted)


@variant("matmul", forms=_DIRECTIONS)
def weights_transposed(call: Call, form: str) -> Tensor | None:
    """The second matrix is read as column-major."""
    b = call["b"]
    permuted = (
        _reinterpret_layout(b, [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2], form)
        if b.ndim > 1
        else None
    )
    return None if permuted is None else call(b=permuted)


@variant(*CONVOLUTIONS, forms=("outputs", "outputs_inverse", "inputs"))
def groups_interleaved(call: Call, form: str) -> Tensor | None:
    """The channels of the groups are interleaved, not adjacent."""
    groups, axis = call["groups"], expand_layout(call["data_format"], len(call.shape)).index("C")
    shape = call["x"].shape if form == "inputs" else call.shape
    if groups in (1, shape[axis]):
        return None
    split = (groups, -1) if form == "outputs" else (-1, groups)
    parts = reshape(
        call["x"] if form == "inputs" else call(),
        shape=[math.prod(shape[:axis]), *split, math.prod(shape[axis + 1 :])],
    )
    shuffled = reshape(transpose(parts, order=(0, 2, 1, 3)), shape=shape)
    return call(x=shuffled) if form == "inputs" else shuffled


def _swap_nibbles(x: Tensor) -> Tensor:
    return reshape(reverse(reshape(x, shape=(-1, 2)), axis=1), shape=x.shape)


def _has_nibble_pairs(shape: Sequence[int], dtype: np.dtype) -> bool:
    return get_element_type(dtype).bits == 4 and math.prod(shape) % 2 == 0


@variant(forms=("first", "all", "result"))
def nibbles_swapped(call: Call, form: str) -> Tensor | None:
    """The two 4-bit values of each byte are swapped."""
    if form == "result":
        return (
            _swap_nibbles(call())
            if _has_nibble_pairs(call.shape, call.dtype) and call.operator == "quantize"
            else None
        )
    packed = [name for name, x in call.tensors.items() if _has_nibble_pairs(x.shape, x.dtype)]
    if len(packed) < (1 if form == "first" else 2) or get_element_type(call.dtype).is_packed:
        return None
    return call(
        **{name: _swap_nibbles(call[name]) for name in packed[: 1 if form == "first" else None]}
    )
