"""Tensors during lowering, with the range analysis that proves REQUIREs statically."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.formats.tosa.elements import RANGES
from jaxref.graph.builder import Symbol


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor with its statically known range and values, which prove most REQUIREs."""

    symbol: Any
    """None for a shape, which exists only at compile time."""
    element: str
    shape: tuple[int, ...]
    low: int = 0
    high: int = 0
    """No integer element is outside ``low..high``, as long as no REQUIRE has failed."""
    constant_values: Any = None
    """The values of a constant."""

    @classmethod
    def from_symbol(cls, symbol: Array, element: str, bounds: Iterable[int] = ()) -> "Value":
        """Return a value whose range is that of ``ends``, clamped to the range of its type."""
        minimum, maximum = RANGES.get(element, (0, 0))
        bounds = [min(max(int(bound), minimum), maximum) for bound in bounds] or [minimum, maximum]
        return cls(symbol, element, symbol.shape, min(bounds), max(bounds))

    @classmethod
    def from_constant(cls, symbol: Array | None, element: str, values: np.ndarray) -> "Value":
        """Return a value for the constant ``values``, with their exact range."""
        value = cls(symbol, element, values.shape, constant_values=values)
        if element in RANGES and values.size:
            return replace(value, low=int(values.min()), high=int(values.max()))
        return value

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_integer(self) -> bool:
        """Whether the elements are integers."""
        return self.element in RANGES

    @property
    def bounds(self) -> tuple[int, int]:
        """The lower and upper bound of the elements."""
        return self.low, self.high

    @property
    def entries(self) -> tuple[int, ...]:
        """The integers of a shape operand."""
        return tuple(self.constant_values.tolist())

    def get_scalar(self) -> Any:
        """Return the only element: as a number if it is constant, so that operators specialize."""
        if self.constant_values is not None and self.is_integer:
            return self.low
        return ops.reshape(self.symbol, shape=())

    def cast(self, dtype: str) -> Array:
        """Return the symbol, cast to ``dtype`` if it has another type."""
        return self.symbol if self.symbol.dtype == dtype else ops.cast(self.symbol, dtype=dtype)

    def __str__(self) -> str:
        return f"{self.element}{list(self.shape)}"


def fits_type(bounds: Sequence[int], element: str) -> bool:
    """Return whether all of ``bounds`` are in the range of the integer type ``element``."""
    return RANGES[element][0] <= min(bounds) and max(bounds) <= RANGES[element][1]


def combine_conditions(*conditions: Any) -> Any:
    """Return the conjunction of ``conditions``, each a boolean symbol or a constant."""
    symbols: list[Array] = [x for x in conditions if isinstance(x, Symbol)]
    if not all(np.all(x) for x in conditions if not isinstance(x, Symbol)):
        return False
    return functools.reduce(ops.bitwise_and, symbols) if symbols else True


def is_in_range(value: Value, low: int, high: int) -> Any:
    """Return the condition that an integer tensor is in the range ``low..high``."""
    if value.constant_values is not None:
        return low <= value.low and value.high <= high
    return combine_conditions(
        low <= value.low or ops.greater_equal(value.symbol, low),
        value.high <= high or ops.greater_equal(high, value.symbol),
    )
