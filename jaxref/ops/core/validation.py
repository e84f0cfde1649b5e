"""Symbolic tensors, and validating operands whose values may not be known yet."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import (
    Arguments,
    Constraint,
    convert_array,
)
from jaxref.ops.core.rounding import (
    Operand,
    Tensor,
    require_available,
)
from jaxref.tensors import is_float, limits

# For type checkers a symbol is a JAX array, as a JAX tracer is: operators return the kind of tensor
# that they are given, and are annotated with ``Array``.
if TYPE_CHECKING:
    _SymbolicBase = jax.Array
else:
    _SymbolicBase = object


class Symbolic(ABC, _SymbolicBase):
    """A symbolic tensor. Calling an operator on one records the call."""

    @abstractmethod
    def record(self, operator: Any, arguments: Arguments) -> Any:
        """Record one call, and return the symbol of its result, or a tuple of several."""

    @abstractmethod
    def group_calls(self, kind: str) -> AbstractContextManager[None]:
        """Record the calls made in the block as one operator of this kind."""

    @abstractmethod
    def constrain(self, name: str, constraint: Constraint) -> None:
        """Record that the values must satisfy ``constraint`` when the graph runs."""


def get_concrete_values(operand: Operand | None) -> np.ndarray | None:
    """Return an operand's values, or None while they are being traced."""
    if operand is None or isinstance(operand, jax.core.Tracer | jax.ShapeDtypeStruct | Symbolic):
        return None
    return np.asarray(operand)


def as_tensor(operand: Operand) -> Tensor:
    """Return an operand as a NumPy array, or unchanged while its values are being traced."""
    return operand if isinstance(operand, jax.core.Tracer | Symbolic) else np.asarray(operand)


def is_traced(tree: Any) -> bool:
    """Tell whether a JAX transformation is tracing any array in ``tree``."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def reject_truncation(operand: Operand | None) -> None:
    """Raise if JAX would narrow 64-bit integers to 32 bits, and so change one of them."""
    values = get_concrete_values(operand)
    if values is not None and values.size and values.dtype.kind in "iu":
        low, high = limits(jax.dtypes.canonicalize_dtype(values.dtype))
        if values.min() < low or values.max() > high:
            require_available(values.dtype)


def require_range(
    name: str,
    operand: Operand | None,
    low: float = -np.inf,
    high: float = np.inf,
    *,
    integral: bool = False,
    nonzero: bool = False,
    error: type[JaxrefError] = JaxrefError,
) -> None:
    """Raise ``error`` unless an operand's values lie in ``low..high``.

    A symbol's values are validated when its graph runs. A JAX tracer's cannot be.
    """
    constraint = Constraint(low, high, integral, nonzero)
    if isinstance(operand, Symbolic):
        operand.constrain(name, constraint)
    elif (values := get_concrete_values(operand)) is not None:
        invalid = constraint.find_violation(convert_array(values, name))
        if invalid is not None and not low <= invalid <= high:
            raise error(f"{name} is {invalid}, outside {low}..{high}")
        if invalid is not None:
            raise error(f"{name} is {invalid or 'zero'}, but must be {constraint}")


def require_convertible(name: str, operand: Operand | None, dtype: np.dtype) -> None:
    """Raise unless an operand's values convert to ``dtype`` without truncating or wrapping."""
    if not is_float(dtype):
        require_range(name, operand, *map(int, limits(dtype)), integral=True)
