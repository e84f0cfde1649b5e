"""The error that tensor cores add to a sum of products, under any tiling or split of K.

A tensor core truncates each product to a multiple of a quantum, ``2**-aligned_bits`` times the
power of two below the running sum, and then truncates each block's sum. One pass over K in order
has the largest running sums, so it is the case that is bounded here.
"""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.ops.core.tensor_cores import PROMOTION_INTERVAL, TensorCore, find_tensor_cores
from jaxref.ops.error_bounds.model import SIGMAS, Allowances, ErrorBound

# While a sum grows evenly from 0 to s, the power of two below it averages at most 3/8 of s.
_MEAN_BINADE = 0.375
# The power of two below a value of any size is on average 1 / (2 * log(2)) of it.
_BINADE_FRACTION = 0.72
# A truncation loses half of its quantum on average. An fp8 product has at most 8 significant bits,
# and so often loses nothing: on log-normal data, the worst measured, about a quarter. These are
# those means with a margin of 30%. Constant data can lose more, which the replay check covers.
_MEAN_LOSS, _MEAN_FP8_LOSS = 0.65, 0.35
# A sum that crosses a power of two loses up to 1 ULP there. These losses add up to under 2 ULP.
_CARRY_ULPS = 2.0
# An excess of one sign within this many standard deviations, as in 99.7% of sums, is variance.
_CHANCE_SIGMAS = 3.0


def find_conforming_units(
    a_dtype: np.dtype, b_dtype: np.dtype, allow: Allowances
) -> tuple[TensorCore, ...]:
    """Return the distinct tensor cores that may multiply these operands."""
    if a_dtype == np.float32 and allow.operand_bits is None and not allow.float32_tensor_cores:
        return ()
    return tuple(dict.fromkeys(find_tensor_cores(a_dtype, b_dtype).values()))


def estimate_truncation_error(
    units: Collection[TensorCore],
    sums: Array,
    squares: Array,
    sign_sums: Array,
    bias: Array | float,
    term_count: float,
) -> ErrorBound:
    """Return an error that covers each of ``units``, with ``bias`` as the initial accumulator.

    ``sums``, ``squares`` and ``sign_sums`` sum the products, their squares and their signs.
    """
    term_count = max(term_count, 1)
    is_promoted = any(unit.needs_promotion for unit in units)
    run_length = min(term_count, PROMOTION_INTERVAL) if is_promoted else term_count
    fraction = run_length / term_count
    quantum = max(2.0**-unit.aligned_bits for unit in units)
    result_ulp = max(2.0**-unit.result_bits for unit in units)
    block_loss = term_count * max(
        (2.0**-unit.result_bits - 2.0**-unit.aligned_bits) / unit.block_length for unit in units
    )
    # Within a run, the running sum is the bias, plus a ramp to run_sum, plus a random walk.
    run_sum, run_squares, start = sums * fraction, squares * fraction, bias * fraction
    # The ramp's mean square is 1 / 3 of its end's, and the walk's is 1 / 2. The products of a block
    # set its alignment too, which adds half a block to the walk and matters in a short run.
    walk_weight = min((1 + max(unit.block_length for unit in units) / run_length) / 2, 1)
    mean_square = jnp.square(run_sum) / 3 + walk_weight * run_squares
    mean_square += jnp.abs(start) * (jnp.abs(bias) + jnp.abs(run_sum))
    # Each product and the accumulator lose a uniform part of a quantum, with mean square 1 / 3.
    # Each block loses half of a ULP with the walk's sign, whose mean has variance run_squares / 12.
    variance = (term_count + 1) * (_BINADE_FRACTION * quantum) ** 2 / 3 * mean_square
    variance += (_BINADE_FRACTION * block_loss / 2) ** 2 / 12 * run_squares

    loss = _MEAN_FP8_LOSS if is_promoted else _MEAN_LOSS
    # The walk's mean magnitude is 2 / 3 * sqrt(2 / pi) = 0.53 of its final standard deviation.
    mean_magnitude = _MEAN_BINADE * jnp.abs(run_sum) + jnp.sqrt(run_squares) / 2 + jnp.abs(start)
    significance = jnp.square(sign_sums) / (jnp.square(sign_sums) + _CHANCE_SIGMAS**2 * term_count)
    product_drift = -loss * quantum * mean_magnitude * sign_sums * significance
    block_drift = -loss * block_loss * (_MEAN_BINADE * run_sum + start)
    block_drift -= loss * _CARRY_ULPS * result_ulp * (sums + bias)
    bound = SIGMAS * jnp.sqrt(variance) + jnp.abs(product_drift) + jnp.abs(block_drift)
    return ErrorBound(variance, bound, drift=product_drift + block_drift)
