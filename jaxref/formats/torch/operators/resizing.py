"""The operators behind ``torch.nn.functional.interpolate``."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import Call, register_lowering
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.interpolation import Line, get_sampling_line

_MAX_DENOMINATOR = 1 << 30
"""A scale becomes the nearest such fraction, so that 0.6 is 3/5."""


def _list_ratios(call: Call, x: Tensor, arguments: Sequence[Any]) -> list[Fraction]:
    """Return the input positions per output position, on each spatial axis.

    ``arguments`` is one list of scales or None in a ``.vec`` overload, else one value an axis.
    """
    scales = arguments[0] if isinstance(arguments[0], list) else arguments
    scales = list(scales) * (x.ndim - 2 if len(scales) == 1 else 1)
    return [
        1 / Fraction(scale).limit_denominator(_MAX_DENOMINATOR) if scale else Fraction(old, new)
        for scale, old, new in zip(scales, x.shape[2:], call.shape[2:], strict=True)
    ]


def _lower_nearest(is_centered: bool, call: Call, x: Tensor, _sizes: Any, *scales: Any) -> Tensor:
    lines, is_inexact = [], []
    for ratio, size in zip(_list_ratios(call, x, scales), call.shape[2:], strict=True):
        step, offset, unit = 2 * ratio.numerator, ratio.numerator * is_centered, ratio.denominator
        lines.append((step, offset, 2 * unit))
        # Kernels compute positions in float32. Where that selects another element, both conform.
        outputs = np.arange(size)
        rounded = (outputs + is_centered / 2).astype(np.float32) * np.float32(ratio)
        exact = (outputs.astype(object) * step + offset) // (2 * unit)
        is_inexact.append(bool((np.floor(rounded) != exact).any()))
    return ops.resize(
        call.promote(x),
        sizes=call.shape[2:],
        method="nearest",
        coordinates=lines,
        rounding="down",
        inexact_positions=is_inexact,
        data_format="NCX",
    )


def _lower_filter(
    method: Any,
    antialias: bool,
    call: Call,
    x: Tensor,
    _sizes: Any,
    align_corners: bool,
    *scales: Any,
) -> Tensor:
    lines: list[Line] = []
    for ratio, old, new in zip(
        _list_ratios(call, x, scales), x.shape[2:], call.shape[2:], strict=True
    ):
        if align_corners and not antialias:
            lines.append(get_sampling_line("align_corners", old, new))
            continue
        if align_corners:
            # The antialiasing kernels take only their scale from align_corners.
            ratio = Fraction(old - 1, new - 1) if new > 1 else Fraction(0)
        elif old == new and (antialias or method == "linear"):
            ratio = Fraction(1)  # These kernels copy an axis that keeps its extent.
        lines.append(get_sampling_line("half_pixel", ratio.numerator, ratio.denominator))
    return ops.resize(
        call.promote(x),
        sizes=call.shape[2:],
        method=method,
        coordinates=lines,
        cubic_a=-0.5 if antialias else -0.75,
        antialias=antialias,
        exclude_outside=antialias,
        data_format="NCX",
    )


_LOWERINGS = {
    **{f"upsample_nearest{rank}d": partial(_lower_nearest, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_lower_nearest, True) for rank in (1, 2, 3)},
    "upsample_linear1d": partial(_lower_filter, "linear", False),
    "upsample_bilinear2d": partial(_lower_filter, "linear", False),
    "upsample_trilinear3d": partial(_lower_filter, "linear", False),
    "upsample_bicubic2d": partial(_lower_filter, "cubic", False),
    "_upsample_bilinear2d_aa": partial(_lower_filter, "linear", True),
    "_upsample_bicubic2d_aa": partial(_lower_filter, "cubic", True),
}
for _name, _lowering in _LOWERINGS.items():
    register_lowering(f"{_name} {_name}.vec")(_lowering)
