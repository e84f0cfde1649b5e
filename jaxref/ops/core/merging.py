"""Computing a call's partial result on a slice of a reduced axis, and merging such results."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import Merge
from jaxref.ops.core.guards import compute_row_max, fence
from jaxref.ops.core.record import Operator
from jaxref.ops.core.rounding import F32, F64, as_working, get_working_type, round_to
from jaxref.tensors import is_float

SUMMING_MERGES = ("sum", "mean")


def compute_partial_sums(
    operator: Operator, arguments: Arguments, results: list[Array]
) -> list[Array]:
    """Return a call's ``results``, or compute them again if they are rounded to under 32 bits."""
    dtype = results[0].dtype
    if not is_float(dtype) or dtype in (F32, F64):
        return results
    working = F64 if operator.accumulator(arguments) == F64 else F32
    widened = operator.widen_attributes(arguments, dtype)
    for name, value in widened.items():
        if isinstance(value, np.dtype) and value == F64:
            widened[name] = working
        elif name in operator.operands and hasattr(value, "dtype") and is_float(value.dtype):
            widened[name] = as_working(value, working)
    return jax.tree.leaves(operator.apply(widened))


def widen_partial_result(x: Array, merge: Merge) -> Array:
    """Convert a partial result to the type in which ``merge_results`` takes it."""
    if merge not in SUMMING_MERGES:
        return x.astype(get_working_type(x.dtype))
    return as_working(x, F64) if is_float(x.dtype) else x.astype(np.int64)


def merge_results(a: Array, b: Array, merge: Merge) -> Array:
    """Merge two partial results. Those of a mean must be weighted by their fraction of the axis."""
    if merge in SUMMING_MERGES:
        return a + b
    pairs = jnp.stack([a, b], -1)
    if merge == "max":
        return compute_row_max(pairs)
    reverse_order = jnp.negative if is_float(a.dtype) else jnp.invert
    return reverse_order(compute_row_max(reverse_order(pairs)))


def narrow_merged_result(x: Array, merge: Merge, dtype: np.dtype) -> Array:
    """Convert a merged result to ``dtype``. A float sum is rounded once; an integer sum wraps."""
    return round_to(fence(x), dtype) if merge in SUMMING_MERGES else fence(x).astype(dtype)
