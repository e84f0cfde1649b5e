"""The operator calls that a symbolic tensor makes: Python's operators, and those of a builder."""

from functools import reduce
from typing import Any, NoReturn

import numpy as np
from jax import Array

from jaxref.ops.arithmetic import add, divide, multiply, negate, round_whole, subtract
from jaxref.ops.core.arguments import Constraint
from jaxref.ops.core.rounding import F64, Tensor
from jaxref.ops.core.validation import Symbolic
from jaxref.ops.logic import bitwise_and, bitwise_not, equal, greater_equal
from jaxref.ops.matrices import matmul
from jaxref.ops.movement import convert_layout, identity
from jaxref.ops.quantization import cast
from jaxref.tensors import is_float, limits


class SymbolicTensor(Symbolic):
    """A ``Symbolic`` on which arithmetic records the operators of ``jaxref.ops``."""

    # This makes NumPy's operators defer to the reflected methods below.
    __array_ufunc__ = None

    def __add__(self, other: Any) -> Array:
        return add(self, other)

    def __sub__(self, other: Any) -> Array:
        return subtract(self, other)

    def __rsub__(self, other: Any) -> Array:
        return subtract(other, self)

    def __mul__(self, other: Any) -> Array:
        return multiply(self, other)

    def __truediv__(self, other: Any) -> Array:
        return divide(self, other)

    def __rtruediv__(self, other: Any) -> Array:
        return divide(other, self)

    def __matmul__(self, other: Any) -> Array:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return matmul(other, self)

    def __neg__(self) -> Array:
        return negate(self)

    __radd__, __rmul__ = __add__, __mul__

    def convert_layout(self, source: str, target: str, extents: Any) -> Tensor:
        """Record ``ops.convert_layout``. ``jaxref.convert_layout`` cannot import it."""
        return convert_layout(self, source, target, extents=extents)

    def __bool__(self) -> NoReturn:
        raise TypeError("a traced tensor has no truth value")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("== is not recorded; call ops.equal")

    __hash__ = object.__hash__

    def __array__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise TypeError("a traced tensor has no values")


def copy_tensor(x: Tensor) -> Tensor:
    """Return a second tensor with the same values, which can take a name of its own."""
    return identity(x)


def convert_tensor(x: Tensor, dtype: np.dtype) -> Tensor:
    """Return ``x`` in another type, rounded to the nearest value."""
    return cast(x, dtype=dtype)


def build_condition(x: Tensor, constraint: Constraint) -> Tensor | None:
    """Return where ``x`` satisfies ``constraint``, or None if every value of its type does."""
    conditions, (low, high) = [], limits(x.dtype)
    if is_float(x.dtype):
        x, low, high = cast(x, dtype=F64), -np.inf, np.inf
    if constraint.low > low:
        conditions.append(greater_equal(x, constraint.low))
    if constraint.high < high:
        conditions.append(greater_equal(constraint.high, x))
    if constraint.integral and is_float(x.dtype):
        conditions.append(equal(round_whole(x), x))
    if constraint.nonzero:
        conditions.append(bitwise_not(equal(x, 0)))
    return reduce(bitwise_and, conditions) if conditions else None
