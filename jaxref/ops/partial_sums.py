"""The partial sums of a reduction, for formats in which none of them may overflow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.correlation import correlate
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import explain_row
from jaxref.ops.core.guards import fence
from jaxref.ops.core.rounding import F64, Tensor, apply_elementwise, require_available
from jaxref.ops.core.subnormals import FOLLOWS_OPERANDS, SUMMING
from jaxref.ops.core.summation import SummationOrder, use_summation_order
from jaxref.ops.core.windows import Padding, PerAxis, expand_per_axis, make_window
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext, add_rounding_error
from jaxref.ops.error_bounds.rules import as_float64, bound_exact, compute_sum_error
from jaxref.tensors import convert_layout


def _bound_running_sum(context: ErrorContext) -> ErrorBound | None:
    x, axis = as_float64(context["x"]), context["axis"]
    return add_rounding_error(
        context, compute_sum_error(context, lambda terms: jnp.cumsum(terms, axis), x, x.shape[axis])
    )


@operator(
    category="reduction", error=_bound_running_sum, explain_element=explain_row, underflow=SUMMING
)
def running_sum(x: Tensor, *, axis: int = -1) -> Array:
    """``y[i] = x[0] + ... + x[i]`` along ``axis``. Integers wrap.

    >>> running_sum(jnp.array([1, 2, 3]))
    Array([1, 3, 6], dtype=int32)
    """
    return apply_elementwise(lambda x: lax.cumsum(fence(x), resolve_axes(axis, x.ndim)[0]), x)


@operator(error=bound_exact, underflow=FOLLOWS_OPERANDS)
def sums_fit(
    x: Tensor,
    w: Tensor,
    *,
    bits: int = 32,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilations: PerAxis = 1,
    spread: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NXC",
) -> Array:
    """Return, for each output of an integer ``conv``, whether all partial sums fit in ``bits``.

    ``w`` is XIO, and zero points are already subtracted. Terms are added tap by tap, and
    channel by channel within a tap. ``spread`` is the dilation of ``x``.

    >>> x, w = jnp.array([[[100, 100, -100], [100, -100, 100]]]), jnp.ones((1, 3, 1), "int8")
    >>> sums_fit(x, w, bits=8).ravel()
    Array([False,  True], dtype=bool)
    """
    # Scaled so that float64 overflows where the accumulator would, a sum then stays infinite.
    # An extra channel adds a tiny term at each tap: -2**(bits - 1) fits, but not its negation.
    x, w = convert_layout(x, data_format, "NXC").astype(require_available(F64)), w.astype(F64)
    channel_padding = [(0, 0)] * x.ndim + [(1, 0)]
    x = jnp.pad(x.reshape(*x.shape[:-1], groups, -1), channel_padding, constant_values=1)
    w = jnp.pad(w, [(0, 0)] * (w.ndim - 2) + [(1, 0), (0, 0)], constant_values=2.0 ** (bits - 53))
    interior_padding = [
        (0, 0, step - 1) for step in (1, *expand_per_axis("spread", spread, w.ndim - 2), 1)
    ]
    x = lax.pad(x.reshape(*x.shape[:-2], -1), 0.0, interior_padding)
    window = make_window(x.shape[1:-1], w.shape[:-2], strides, dilations, padding)
    with use_summation_order(SummationOrder(1, F64)):
        sums = correlate(fence(x * 2.0**512), fence(w * 2.0 ** (513 - bits)), 0, F64, window=window)
    return convert_layout(jnp.isfinite(sums), "NXC", data_format)
