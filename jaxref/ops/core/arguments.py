"""Converting and validating a caller's operands and attributes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

import jax
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors import as_dtype, get_element_type, is_float
from jaxref.tensors.arrays import allocate_aligned, as_array

Arguments: TypeAlias = Mapping[str, Any]
"""The operands and attributes of one call, by name."""

_DTYPE_ATTRIBUTES = ("dtype", "accumulator", "codes", "index_dtype")
# As in NumPy, one integer means a sequence of one.
_SHAPE_ATTRIBUTES = ("shape", "multiples")


@dataclass(frozen=True)
class Constraint:
    """The values that an operand may hold."""

    low: float
    high: float
    integral: bool = False
    nonzero: bool = False

    def find_violation(self, values: np.ndarray) -> Any:
        """Return a value that violates the constraint, or None."""
        values = values.astype(np.float64) if is_float(values.dtype) else values
        candidates = [values.min().item(), values.max().item()] if values.size else []
        invalid = [x for x in candidates if not self.low <= x <= self.high]
        if not invalid and self.integral and is_float(values.dtype):
            invalid = values[values != np.trunc(values)][:1].tolist()
        if not invalid and self.nonzero and (values == 0).any():
            invalid = [0]
        return invalid[0] if invalid else None

    def __str__(self) -> str:
        kind = "an integer" if self.integral else "a number"
        kind = f"a nonzero {kind.partition(' ')[2]}" if self.nonzero else kind
        if self.high == np.inf:
            return kind if self.low == -np.inf else f"{kind} of at least {self.low}"
        if isinstance(self.high, float):
            return f"{kind} in {self.low:g}..{self.high:g}"
        return f"{kind} in {self.low}..{self.high}"


def convert_array(value: Any, name: str) -> np.ndarray:
    """Return a NumPy array, PyTorch tensor or nested list as a NumPy array in native byte order."""
    values = np.asarray(as_array(value, name))
    with add_error_context(name):
        return values.astype(as_dtype(values.dtype), copy=False)


def copy_array(value: Any) -> Any:
    """Copy a NumPy array. XLA reads one in place, possibly after the call has returned."""
    if not isinstance(value, np.ndarray):
        return value
    copy = allocate_aligned(value.shape, value.dtype)
    copy[...] = value
    return copy


def round_scalar(value: float, dtype: np.dtype) -> float:
    """Round a Python number once to a float type, with ties to even.

    A value that would overflow to NaN in e4m3 is returned unchanged, so that it is comparable.
    """
    info, value = get_element_type(dtype), float(value)
    # ml_dtypes converts through float32, which rounds twice.
    exponent = max(int(np.frexp(value)[1]) - 1, info.min_exponent) - info.fraction_bits
    with np.errstate(all="ignore"):
        nearest = np.ldexp(np.rint(np.ldexp(value, -exponent)), exponent)
        rounded = float(nearest.astype(dtype))
    return value if np.isnan(rounded) else rounded


def round_arithmetic_scalar(value: float, dtype: np.dtype) -> float:
    """``round_scalar``, except that a value outside the normal range of ``dtype`` is kept."""
    info = get_element_type(dtype)
    is_normal = info.smallest_normal <= abs(value) <= info.max_value
    return round_scalar(value, dtype) if is_normal else value


def is_narrow_float(operand: Any) -> bool:
    """Tell whether an operand is a tensor of a float type below float64."""
    return hasattr(operand, "dtype") and is_float(operand.dtype) and operand.dtype != np.float64


def convert_attribute(parameter: inspect.Parameter, value: Any) -> Any:
    """Validate an attribute against its parameter's annotation, and return it in hashable form."""
    name, annotation = parameter.name, parameter.annotation
    if name in _DTYPE_ATTRIBUTES and not (value is None and parameter.default is None):
        try:
            return as_dtype("None" if value is None else value)
        except TypeError:
            raise JaxrefError(f"{name}={value!r} is not an element type") from None
    if annotation is float and _is_abstract(value):
        if value.shape or not is_float(value.dtype):
            raise JaxrefError(f"{name} must be one float, not {value.dtype}{list(value.shape)}")
        return value
    value = _freeze(value)
    if name in _SHAPE_ATTRIBUTES and isinstance(value, Real):
        value = (value,)
    for candidate in (value, _convert_whole_floats(value)):
        if _matches_annotation(candidate, annotation):
            return candidate
    if annotation is bool:
        raise JaxrefError(f"{name}={value!r} must be True or False")
    raise JaxrefError(f"{name}={value!r} is not {_describe_annotation(annotation)}")


def _is_concrete(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | Array) or hasattr(value, "detach")
    return is_array and not isinstance(value, jax.core.Tracer)


def _is_abstract(value: Any) -> bool:
    """Tell whether ``value`` is a JAX tracer or a symbol."""
    return hasattr(value, "ndim") and hasattr(value, "dtype") and not _is_concrete(value)


def _freeze(value: Any) -> Any:
    if _is_abstract(value):
        raise JaxrefError(
            "keyword-only arguments other than real numbers are fixed when compiling, and cannot"
            " be traced"
        )
    value = value.tolist() if _is_concrete(value) else value
    is_sequence = isinstance(value, list | tuple | range | Iterator)
    return tuple(map(_freeze, value)) if is_sequence else value


def _convert_whole_floats(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_convert_whole_floats, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _matches_annotation(value: Any, annotation: Any) -> bool:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in members
    if origin in (Union, UnionType):
        return any(_matches_annotation(value, member) for member in members)
    if origin in (Sequence, tuple):
        return isinstance(value, tuple) and all(_matches_annotation(x, members[0]) for x in value)
    if annotation is bool:
        return isinstance(value, int) and value in (0, 1)
    if annotation is int and jax.export.is_symbolic_dim(value):
        return True
    if annotation in (int, float):
        return isinstance(value, int if annotation is int else Real) and not isinstance(value, bool)
    return isinstance(value, annotation) if annotation in (str, NoneType) else True


def _describe_annotation(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return f"one of {', '.join(map(repr, members))}"
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_annotation, members))
    if origin in (Sequence, tuple):
        return f"a sequence of {_describe_annotation(members[0]).removeprefix('a ')}"
    return "None" if annotation is NoneType else annotation.__name__
