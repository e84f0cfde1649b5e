"""Detecting the calls in which XLA would flush a subnormal value to zero.

On a CPU it flushes float32, bfloat16 and float64 operands and results. The first two types are
then computed again in float64, so their tests may give false positives. float64 has no wider type:
it gets an error, and tighter tests.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.rounding import F32, F64, Operand, Tensor, is_tensor
from jaxref.ops.core.tensor_cores import simulates_hardware
from jaxref.tensors import TensorSpec, bit_width, get_element_type, is_float

# Differences and averages of float32 values of at least 2**-100 are still normal.
MIN_EXPONENT = {F32: -100, np.dtype(ml_dtypes.bfloat16): -100, F64: -1022}
_BLOCK_ELEMENTS = 1 << 17

ExponentRanges: TypeAlias = Mapping[str, tuple[float, float]]
"""The ``get_exponent_range`` of each float argument of a call."""


class UnderflowTrait(Flag):
    """A property of an operator that decides where it can encounter a subnormal value."""

    NONE = 0
    COPIES_BITS = auto()
    """It does no float arithmetic."""
    SCALING = auto()
    """It is elementwise, and zero only if an operand is zero or infinite."""
    NARROWING = auto()
    """It is ``SCALING`` if its operand is float64."""
    SINGULAR_AT_ZERO = auto()
    """An operand of zero can give an infinity or a NaN."""
    DECAYING = auto()
    """Its result decays exponentially as ``x`` falls."""
    ABSOLUTE_BOUND = auto()
    """Its error bound is absolute, and admits a flushed result in any type."""
    CANCELLING = auto()
    """Its result can be subnormal if an operand is within a significand's width of that range."""
    CANCELLING_ELEMENTWISE = auto()
    """It is ``CANCELLING`` element by element."""
    BOUNDED_SLOPE = auto()
    """On moderate operands it cannot turn an error of 2**-126 into a visible one."""
    PROPAGATING = auto()
    """Its result is as small as the product, or the smallest, of its operands."""
    SHRINKING = auto()
    """Its result is often far smaller than the data, so later operators take its exponent."""
    UNKNOWN = auto()
    """Any result that is zero or tiny may have been flushed."""


@dataclass(frozen=True)
class Underflow:
    """How an operator can underflow. The default is that it does only if an operand is tiny."""

    traits: UnderflowTrait = UnderflowTrait.NONE
    factors: tuple[str, ...] = ()
    """The operands that it multiplies together."""
    estimate_exponent: Callable[[ExponentRanges, Arguments], float] | None = None
    """The smallest exponent that it computes, if that is not the sum of those of ``factors``."""
    amplifies: Callable[[Arguments], bool] | None = None
    """Whether this call has an unbounded slope, where that depends on its attributes."""
    detect: "Callable[[UnderflowCall], Any] | None" = None
    """A test for a flushed value, in addition to those that follow from the other fields."""
    merge_tiles: Callable[[Any], Any] = lambda flag: flag
    """Set by a loop over tiles, to combine their results of ``detect_underflow``."""

    def has_trait(self, traits: UnderflowTrait) -> bool:
        """Tell whether the operator has any of ``traits``."""
        return bool(self.traits & traits)

    def may_flush(self, arguments: Arguments) -> bool:
        """Tell whether a call does float arithmetic that XLA may flush."""
        return not (self.has_trait(UnderflowTrait.COPIES_BITS) or simulates_hardware(arguments))

    def may_amplify(self, attributes: Arguments) -> bool:
        """Tell whether a call on moderate operands can make an error of 2**-126 visible."""
        if self.amplifies is not None:
            return self.amplifies(attributes)
        return not self.has_trait(_NOT_AMPLIFYING)

    def estimate_min_exponent(self, ranges: ExponentRanges, attributes: Arguments) -> float:
        """Estimate the smallest exponent in a call."""
        lows = {operand: low for operand, (low, _) in ranges.items()}
        exponent = sum(lows.get(factor, 0) for factor in self.factors)
        if self.estimate_exponent is not None:
            exponent = self.estimate_exponent(ranges, attributes)
        return min([exponent, *lows.values()])


@dataclass(frozen=True)
class UnderflowCall:
    """A call that is being tested for underflow."""

    arguments: Arguments
    result: jax.Array
    """The first result."""
    apply: Callable[[Arguments], Any]
    """Run the operator on other arguments."""
    get_exponent: Callable[[str], Any]
    """Return ``get_min_exponent`` of the named operand."""

    @property
    def limit(self) -> int:
        """The exponent below which a value of the result's type may have been flushed."""
        return MIN_EXPONENT[F64 if self.result.dtype == F64 else F32]

    @property
    def is_small(self) -> jax.Array:
        """Where the result is below ``2**limit``."""
        return jnp.abs(self.result) < 2.0**self.limit


def estimate_any_exponent(_ranges: ExponentRanges, _attributes: Arguments) -> float:
    """The ``estimate_exponent`` of an operator whose result can be arbitrarily small."""
    return -math.inf


_NOT_AMPLIFYING = (
    UnderflowTrait.COPIES_BITS
    | UnderflowTrait.CANCELLING
    | UnderflowTrait.DECAYING
    | UnderflowTrait.BOUNDED_SLOPE
)
SCALING = UnderflowTrait.SCALING | UnderflowTrait.PROPAGATING | UnderflowTrait.SHRINKING
COPYING = Underflow(UnderflowTrait.COPIES_BITS | UnderflowTrait.PROPAGATING)
SUMMING = Underflow(UnderflowTrait.CANCELLING | UnderflowTrait.PROPAGATING)
BOUNDED_SLOPE = Underflow(UnderflowTrait.BOUNDED_SLOPE)
SINGULAR_AT_ZERO = Underflow(UnderflowTrait.SINGULAR_AT_ZERO)
FOLLOWS_OPERANDS = Underflow()
UNKNOWN_UNDERFLOW = Underflow(
    UnderflowTrait.UNKNOWN | UnderflowTrait.SINGULAR_AT_ZERO, (), estimate_any_exponent
)


def create_subnormal_error(where: object = None) -> UnsupportedError:
    """Return the error for a float64 computation that encounters a subnormal value."""
    return UnsupportedError(
        ("" if where is None else f"{where}: ")
        + "a float64 operand or result is subnormal (below 2.2e-308) or underflows, and XLA would"
        " flush it to zero; scale the data"
    )


def get_exponent_range(x: Operand) -> tuple[Any, Any]:
    """Return limits of ``floor(log2(abs(x)))`` over the nonzero elements."""
    return get_min_exponent(x), get_max_exponent(x)


def get_min_exponent(x: Operand) -> Any:
    """Return the lower limit of ``get_exponent_range``. For a tensor it is at most 0."""
    if not is_tensor(x):
        return math.frexp(x)[1] - 1 if x else 0
    if x.dtype not in MIN_EXPONENT:
        return -24 if is_float(x.dtype) else 0
    return _scan_exponent(x, -2)


def get_max_exponent(x: Operand) -> Any:
    """Return the upper limit of ``get_exponent_range``. For a tensor it is at least 0."""
    if not is_tensor(x):
        return get_min_exponent(x)
    if x.dtype not in MIN_EXPONENT:
        return 15 if is_float(x.dtype) else bit_width(x.dtype)
    return _scan_exponent(x, 2)


def _scan_exponent(x: Tensor, factor: int) -> Any:
    """Return the exponent of the element whose bits times ``factor`` are largest, modulo the width.

    Doubling drops the sign bit. Negating also reverses the order, except that zero stays lowest.
    A NumPy array is scanned on the host, in blocks that stay in cache.
    """
    info, unsigned = get_element_type(x.dtype), np.dtype(f"u{x.dtype.itemsize}")
    multiplier = np.array([factor]).astype(unsigned)
    key = np.ones(1, x.dtype).view(unsigned) * multiplier
    xp: Any = jnp if isinstance(x, jax.Array) else np
    bits = (x.ravel() if xp is jnp else np.ravel(x, "K")).view(unsigned)
    block_size = max(bits.size, 1) if xp is jnp else _BLOCK_ELEMENTS
    for start in range(0, bits.size, block_size):
        key = xp.maximum(key, (bits[start : start + block_size] * multiplier).max())
    doubled = key if factor > 0 else -key
    return (doubled[0] >> (info.fraction_bits + 1)).astype(np.int32) + (info.min_exponent - 1)


def has_small_values(x: Tensor | TensorSpec, min_exponent: Any) -> Any:
    """Tell whether a tensor has values that are subnormal, or close enough to that to matter."""
    return x.dtype in MIN_EXPONENT and min_exponent < MIN_EXPONENT[x.dtype]


def detect_underflow(underflow: Underflow, call: UnderflowCall, is_final: bool) -> Any:
    """Tell whether a call whose tensors have no small values may still have flushed one.

    ``is_final`` says that no later arithmetic can amplify a flushed result.
    """
    arguments, result, limit = call.arguments, call.result, call.limit
    is_float64 = result.dtype == F64
    operands = [x for x in arguments.values() if hasattr(x, "shape") and hasattr(x, "dtype")]
    scalars = [x for x in arguments.values() if isinstance(x, float)]
    scalar_exponent = min(map(get_min_exponent, scalars), default=0)
    if scalar_exponent < MIN_EXPONENT[F64]:
        raise create_subnormal_error()
    if scalar_exponent < limit:
        return True
    if result.dtype not in MIN_EXPONENT:
        return False
    if underflow.has_trait(UnderflowTrait.UNKNOWN):
        return not is_float64 and call.is_small.any()
    narrows = (
        underflow.has_trait(UnderflowTrait.NARROWING) and operands and operands[0].dtype == F64
    )
    if underflow.has_trait(UnderflowTrait.SCALING) or narrows:
        if 0 in scalars or math.inf in map(abs, scalars):
            return False
        conditions = [(x != 0) & jnp.isfinite(x) for x in map(jnp.asarray, operands)]
        return functools.reduce(jnp.logical_and, conditions, call.is_small).any()
    is_flushed: Any = False if underflow.detect is None else underflow.detect(call)
    if len(factors := [x for x in underflow.factors if arguments[x] is not None]) > 1:
        is_visible = not is_float64 or (jnp.abs(result) < 2.0 ** (limit + 53)).any()
        is_flushed |= (sum(map(call.get_exponent, factors)) < limit) & is_visible
    is_admitted = is_final and underflow.has_trait(UnderflowTrait.ABSOLUTE_BOUND)
    if underflow.has_trait(UnderflowTrait.DECAYING) and operands and not is_admitted:
        is_flushed |= _find_flushed_results(arguments, result, call.apply).any()
    if is_float64 and underflow.has_trait(UnderflowTrait.CANCELLING_ELEMENTWISE):
        for x in (x for x in operands if x.dtype == F64):
            is_flushed |= (call.is_small & (x != 0) & (jnp.abs(x) < 2.0 ** (limit + 53))).any()
    if is_float64 and underflow.has_trait(UnderflowTrait.CANCELLING):
        for x in operands:
            is_flushed |= call.is_small.any() & (get_min_exponent(x) < limit + 53)
    return is_flushed


def mark_flushed_results(
    arguments: Arguments, result: jax.Array, apply: Callable[[Arguments], jax.Array]
) -> jax.Array:
    """Replace each flushed zero of a float64 activation by the smallest subnormal of its sign.

    That is within the bound. A later operator rejects it, where it would have amplified a zero.
    """
    is_flushed = _find_flushed_results(arguments, result, apply)
    return (result.view(np.uint64) | is_flushed).view(F64)


def _find_flushed_results(
    arguments: Arguments, result: jax.Array, apply: Callable[[Arguments], jax.Array]
) -> jax.Array:
    # Scaled by this much, an argument with a subnormal result has a normal one.
    factor = 0.94 if result.dtype == F64 else 0.8
    return (result == 0) & (apply({**arguments, "x": arguments["x"] * factor}) != 0)
