"""Float attributes that a dump rounded to six significant digits."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from jaxref.formats.onednn.dump import Op


def list_inexact_values(ops: Iterable[Op]) -> tuple[tuple[float, ...], ...]:
    """Return the distinct values of each attribute that the dump may have rounded.

    A binary fraction of at most 8 significant bits, such as 0.5, 6 or 255, is assumed exact:
    other values rarely print as one, and an inexact power of two would make every tie ambiguous.
    """
    inexact_values = set()
    for op in ops:
        for name in op.six_digit_attributes:
            values = np.unique(np.array(op.attributes[name], np.float32))
            if not np.array_equal(values.astype(ml_dtypes.bfloat16), values, equal_nan=True):
                inexact_values.add(tuple(values.tolist()))
    return tuple(sorted(inexact_values))


def restore_interpolate_scales(
    op: Op, src_shape: Sequence[int], dst_shape: Sequence[int] | None, data_format: str
) -> Op:
    """Replace each scale by a float32 that prints the same and gives the intended extent.

    The extent is truncated, so 9 * 0.333333 would be 2, where the library had 9 * (1 / 3) = 3.
    """
    scales, first_axis = op.attributes.get("scales", ()), data_format.index("X")
    if "scales" not in op.six_digit_attributes or len(scales) != len(src_shape) - 2:
        return op
    if dst_shape is None or len(dst_shape) != len(src_shape):
        dst_shape = [-1] * len(src_shape)
    axes = zip(scales, src_shape[first_axis:], dst_shape[first_axis:], strict=False)
    restored = tuple(_restore_scale(*axis) for axis in axes)
    return replace(op, attributes={**op.attributes, "scales": restored})


def _restore_scale(scale: float, src_extent: int, dst_extent: int) -> float:
    """``dst_extent`` is negative if unknown. The likeliest scale is then a ratio of extents."""
    with np.errstate(all="ignore"):
        ratio = np.float32(np.rint(scale * src_extent) / np.float64(src_extent))
        nearby = [ratio + np.float32(ulps) * np.spacing(ratio) for ulps in (0, 1, -1, -2)]
        for candidate in nearby:
            extent = np.trunc(np.float32(src_extent) * candidate)
            if f"{candidate:.6g}" == f"{scale:.6g}" and (dst_extent < 0 or extent == dst_extent):
                return float(candidate)
    return scale
