"""The error model: how far a conforming implementation may be from the float64 reference.

``docs/verdicts.md`` explains the model. Rules run on float64 values.

A rounding error is uniform over one spacing, so its variance is ``spacing**2 / 12``. The spacing
at ``x`` is at most ``eps * abs(x)``, which rules use for intermediates whose values are not known.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.guards import get_bits
from jaxref.ops.core.promotion import Promotion
from jaxref.ops.core.rounding import F64, get_spacing
from jaxref.tensors import bit_width, is_float
from jaxref.tensors.dtypes import get_element_type

SIGMAS = 7.0
"""The standard deviations that a bound allows. One normal variate in 4 * 10**11 exceeds it.

It is the smallest integer at which 10**9 elements have a false alarm rate below 1%.
"""
MEAN_EXTRA_TERMS = 4
"""The terms that a mean adds to a sum's count, for a rounded ``1 / count`` and its product.

Each of those two roundings costs as much as three terms of one sign or one term of random sign.
"""

# sum(x)**2 / sum(x**2) is chi-squared for terms of random sign, and exceeds 3**2 in 0.3% of sums.
_COHERENCE_THRESHOLD = 9.0
# A drift counts as a third of a standard deviation. It has a margin of 30%, so a device's mean
# score is at most 0.26, which the test for bias accepts.
_DRIFT_VARIANCE = 9.0
# An error that all elements may have in full gets a mean score of 1 / sqrt(12) = 0.29, likewise.
_SHARED_VARIANCE = 12.0
# A float64 reference errs as much as the device, which doubles their difference. XLA's library
# functions need another factor of 2: its float64 tanh is off by up to 6.5 ULP.
_FLOAT64_MARGIN = 4
# The next power of two above 3.4e-6, the largest error measured for oneDNN's logarithm.
_COARSE_LOG_ERROR = 2.0**-18


@dataclass(frozen=True)
class Allowances:
    """What a conforming implementation may do beyond rounding to the declared types."""

    flush_subnormals: bool = False
    """Subnormal operands and results may become zero, in types of 16 bits and more."""
    accumulator: np.dtype | None = None
    """Float sums may be kept in this narrower type."""
    operand_bits: int | None = None
    """The factors of a convolution or matmul may keep only this many fraction bits (TF32: 10)."""
    float32_tensor_cores: bool = False
    """Products of float32 factors may be summed by a tensor core. ``operand_bits`` implies it."""
    winograd: bool = False
    """Convolutions may use Winograd tiles of up to 4x4 outputs."""
    coarse_log: bool = False
    """Logarithms may be off by 2**-18, however small the result, as oneDNN's kernels are."""
    six_digit_values: tuple[tuple[float, ...], ...] = ()
    """Scalar arguments and constants known to six digits only, each by its distinct values."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorBound:
    """The error that a conforming implementation may have in each element of a tensor."""

    variance: Array
    bound: Array
    independent_error_count: int | None = field(default=None, metadata={"static": True})
    """The fewest independent roundings behind the tensor, where its elements share some."""
    step: Array | float | None = None
    """The size of 1 LSB, where the values are quantized."""
    error_sign: Array | None = None
    """1 or -1 where a value can be 1 LSB off only upwards or only downwards, else 0."""
    drift: Array | None = None
    """The largest systematic shift, with its sign. ``bound`` includes it; ``variance`` does not."""

    def make_symmetric(self) -> "ErrorBound":
        """Return this error with its drift in the variance, as later operators inherit it."""
        if self.drift is None:
            return self
        variance = self.variance + _DRIFT_VARIANCE * jnp.square(self.drift)
        return replace(self, variance=variance, drift=None)

    @classmethod
    def normal(cls, variance: Array, independent_error_count: int | None = None) -> "ErrorBound":
        """Return the error that many small independent roundings add up to."""
        return cls(variance, SIGMAS * jnp.sqrt(variance), independent_error_count)

    @classmethod
    def within(cls, bound: Array) -> "ErrorBound":
        """Return an error of which only the limit is known, such as an approximation's."""
        # An error that is uniform up to the limit has an RMS score of 1.15, which is accepted.
        return cls(jnp.square(bound) / 4, bound)

    @classmethod
    def shared(cls, bound: Array) -> "ErrorBound":
        """Return an error that may reach ``bound`` in the same direction in every element."""
        return cls(_SHARED_VARIANCE * jnp.square(bound), bound)


def combine_errors(*errors: ErrorBound | None) -> ErrorBound | None:
    """Return the sum of independent errors. None stands for no error."""
    present = [error for error in errors if error is not None]
    if len(present) < 2:
        return present[0] if present else None
    variance = sum((error.variance for error in present[1:]), present[0].variance)
    bound = sum((error.bound for error in present[1:]), present[0].bound)
    independent_error_count = min(
        (error.independent_error_count for error in present if error.independent_error_count),
        default=None,
    )
    drifts = [error.drift for error in present if error.drift is not None]
    return ErrorBound(
        variance,
        bound,
        independent_error_count,
        drift=sum(drifts[1:], drifts[0]) if drifts else None,
    )


class Subgraph(ABC):
    """A graph that is an attribute of a node, as a function of a sequence of tensors."""

    @property
    @abstractmethod
    def has_floats(self) -> bool:
        """Whether any of its tensors is of a float type."""

    @property
    @abstractmethod
    def reference(self) -> "Subgraph":
        """The same subgraph with its floats computed in float64."""

    @abstractmethod
    def as_data(self) -> Any:
        """Return everything that decides what it computes, as plain data."""

    @abstractmethod
    def __call__(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], Array]:
        """Return its outputs, and a vector that tells which of its requirements hold."""


BoundedValues: TypeAlias = Sequence[tuple[Any, ErrorBound | None]]


@dataclass(frozen=True)
class ErrorContext:
    """One call of an operator, as its error rule sees it.

    ``value``, ``dtype``, ``actual`` and ``apply`` refer to the result at ``result_index``.
    """

    function: Callable[..., Any]
    operands: tuple[str, ...]
    promotion: Promotion
    arguments: Arguments
    """The reference operands, with floats in float64, and the attributes."""
    errors: Mapping[str, Any]
    """The ``ErrorBound`` of each operand that has one; a tuple of them for a sequence."""
    results: Sequence[Array]
    dtypes: Sequence[np.dtype]
    """The declared types of the results."""
    actual_results: Sequence[Array | None]
    """For an operator that ``reads_actual``, the device's results in float64, if it gave them.

    An element that it did not give is NaN.
    """
    accumulator: np.dtype
    allow: Allowances
    find_factor_dtypes: Callable[[Sequence[str]], list[np.dtype]]
    """From the names of two operands to the types in which a kernel may multiply them."""
    bound_subgraph: Callable[[Subgraph, BoundedValues], BoundedValues]
    """From a subgraph and its inputs with their errors, to its outputs with theirs."""
    result_index: int = 0
    consulted: set[str] = field(default_factory=set)
    """The operands whose errors the rule has taken into account."""
    merge_tiles: Callable[..., Array] = lambda x, _merge=None: x
    """``merge_tiles(x, merge)`` declares that ``x``, of the result's shape, is the ``merge`` of its
    values on slices of a reduced axis, and returns it. ``merge`` defaults to the operator's own.

    A rule that reads its operands only through such arrays runs in the memory of one tile.
    """

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def value(self) -> Array:
        """The reference result."""
        return self.results[self.result_index]

    @property
    def dtype(self) -> np.dtype:
        """The declared type of the result."""
        return self.dtypes[self.result_index]

    @property
    def actual(self) -> Array | None:
        """The entry of ``actual_results``."""
        return self.actual_results[self.result_index]

    def select_result(self, index: int) -> "ErrorContext":
        """Return the context of another result of the same call."""
        return replace(self, result_index=index)

    def apply(self, **changes: Any) -> Array:
        """Run the operator again with some arguments changed."""
        return jax.tree.leaves(self.function(**{**self.arguments, **changes}))[self.result_index]

    def error(self, operand: str) -> Any:
        """Return an operand's error, which the rule is then responsible for propagating."""
        self.consulted.add(operand)
        return self.errors.get(operand)

    def variance(self, operand: str) -> Array | None:
        """Return the variance of an operand's error."""
        error = self.error(operand)
        return None if error is None else error.variance

    @property
    def eps(self) -> float:
        """The relative spacing of the type that the operator computes in."""
        return get_epsilon(F64 if self.accumulator == F64 else np.dtype(np.float32))

    @property
    def sum_eps(self) -> float:
        """The relative spacing of the narrowest type that a sum may be kept in; 0 for integers."""
        if not is_float(self.accumulator):
            return 0.0
        return max(
            get_epsilon(self.accumulator), get_epsilon(self.allow.accumulator or self.accumulator)
        )


ErrorRule: TypeAlias = Callable[[ErrorContext], ErrorBound | Sequence[ErrorBound | None] | None]
"""From a call to the error of its result, or of each of its results. None means exact."""

SingleErrorRule: TypeAlias = Callable[[ErrorContext], ErrorBound | None]


def apply_error_rule(rule: ErrorRule, context: ErrorContext) -> Sequence[ErrorBound | None]:
    """Return the error of each result. A rule that bounds one is applied to each in turn."""
    errors = rule(context)
    if isinstance(errors, Sequence):
        return errors
    others = map(context.select_result, range(1, len(context.results)))
    return [errors, *map(cast(SingleErrorRule, rule), others)]


def get_epsilon(dtype: np.dtype) -> float:
    """Return a float type's spacing at 1, widened for float64, whose reference is rounded too."""
    return get_element_type(dtype).epsilon * (_FLOAT64_MARGIN if dtype == F64 else 1)


def get_flush_error(value: Array, dtype: np.dtype, error_radius: Array | float = 0.0) -> ErrorBound:
    """Return the error of flushing those values that may be subnormal in ``dtype``."""
    magnitude = jnp.abs(value)
    flushed = jnp.where(
        magnitude - error_radius < get_element_type(dtype).smallest_normal, magnitude, 0
    )
    return ErrorBound.shared(flushed)


def get_coarse_log_error(context: ErrorContext) -> ErrorBound | None:
    """Return the error of a short polynomial for the logarithm, where that is allowed."""
    if not context.allow.coarse_log:
        return None
    # Equal arguments share their error, so it is no evidence of a bias.
    bound = jnp.full_like(context.value, _COARSE_LOG_ERROR)
    return ErrorBound(jnp.square(bound), bound, independent_error_count=1)


def get_rounding_error(value: Array, dtype: np.dtype, prior: ErrorBound | None) -> ErrorBound:
    """Return the error of rounding ``value``, already off by ``prior``, to a float type."""
    error_radius = 0.0 if prior is None else prior.bound
    spacing = get_spacing(jnp.abs(value) + error_radius, dtype) * (
        _FLOAT64_MARGIN if dtype == F64 else 1
    )
    # A value that is exact and representable is not rounded at all.
    # The spacing is a power of two, so negating its exponent divides by it, and faster.
    nearest = (
        jnp.round(value * lax.bitcast_convert_type((2046 << 52) - get_bits(spacing), F64)) * spacing
    )
    spacing = jnp.where((nearest == value) & (error_radius == 0) & (dtype != F64), 0, spacing)
    return ErrorBound(jnp.square(spacing) / 12, spacing / 2)


def add_rounding_error(context: ErrorContext, *prior: ErrorBound | None) -> ErrorBound | None:
    """Add the rounding of the result to the errors made before it."""
    error = combine_errors(*prior)
    if not is_float(context.dtype):
        return None if error is None else round_error_to_lsb(error)
    error = combine_errors(error, get_rounding_error(context.value, context.dtype, error))
    if error and context.allow.flush_subnormals and bit_width(context.dtype) > 8:
        return combine_errors(error, get_flush_error(context.value, context.dtype, error.bound))
    return error


def round_error_to_lsb(error: ErrorBound) -> ErrorBound:
    """Return the error of a result that is either exact or off by a multiple of 1 LSB."""
    # A flip of 1 LSB with probability p has variance p * (1 - p), which is at most 1 / 4.
    variance = jnp.where(error.bound > 0, jnp.maximum(error.variance, 1 / 4), 0)
    return replace(error, variance=variance, bound=jnp.ceil(error.bound), step=1.0)


def compute_sum_variance(
    result: Array,
    squares: Array,
    term_count: Array | float,
    eps: float,
    inherited: Array | None = None,
) -> Array:
    """Return the variance of a sum of ``term_count`` terms whose squares sum to ``squares``.

    Every partial sum is rounded, and sequential summation is the worst common order. ``inherited``
    is the sum of the terms' own variances.
    """
    squared = jnp.square(result)
    # Partial sums are a ramp to the result, with mean square result**2 / 3, plus a random walk,
    # with mean square squares / 2. Each term and the result are rounded once more.
    variance = eps**2 / 12 * (term_count * (squared / 3 + squares / 2) + squares + squared)
    variance = jnp.where(jnp.isfinite(result), variance, 0)
    if inherited is None:
        return variance
    # Terms that agree in sign may share one relative error, as the pixels of a flat image do.
    coherence = squared / jnp.where(squares > 0, squares, 1)
    return variance + inherited * (1 + jnp.maximum(coherence - _COHERENCE_THRESHOLD, 0))
