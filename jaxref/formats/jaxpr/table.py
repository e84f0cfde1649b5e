"""The table of primitives, and what their rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxref import ops
from jaxref.graph.builder import GraphBuilder, as_symbol
from jaxref.ops.core.rounding import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By primitive, ``rule(equation, *operands, **parameters)``, which returns the results."""


def lowers(*primitives: str) -> Callable[[Rule], Rule]:
    """Register the rule of ``primitives``. A parameter that it does not name is unsupported."""

    def register_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register_rule


class Constants:
    """Creates constants, and remembers the tensors whose elements all equal one known number."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self._scalars: dict[str, Any] = {}

    def add_array(self, values: Any, dtype: Any = None) -> Tensor:
        """Return a constant with a copy of ``values``."""
        values = np.array(values, dtype)
        symbol = self.builder.add_constant(values)
        if values.ndim == 0:
            self._scalars[symbol.key] = values.item()
        return symbol

    def add_filled(self, value: Any, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        """Return a tensor that is filled with ``value``, converted to ``dtype``."""
        with np.errstate(all="ignore"):
            scalar = np.asarray(value).astype(dtype)
        symbol = as_symbol(broadcast(self.add_array(scalar), shape))
        self._scalars[symbol.key] = scalar.item()
        return symbol

    def get_scalar(self, x: Tensor) -> Any:
        """Return the Python number that fills ``x``, or None."""
        return self._scalars.get(as_symbol(x).key)


@dataclass(frozen=True)
class Equation:
    """What a rule knows besides its operands and parameters."""

    primitive: str
    shape: tuple[int, ...]
    """The shape of the first result."""
    dtype: np.dtype
    constants: Constants
    call_jaxpr: Callable[[Any, Sequence[Tensor]], list[Tensor]]
    """Lowers a nested jaxpr on some operands."""


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """``ops.reshape``, unless it would change nothing."""
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=shape)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """``ops.broadcast_to``, unless it would change nothing."""
    return x if x.shape == tuple(shape) else ops.broadcast_to(x, shape=shape)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """``ops.transpose``, unless it would change nothing."""
    return x if list(order) == sorted(order) else ops.transpose(x, order=order)


def convert(x: Tensor, dtype: Any) -> Tensor:
    """``ops.cast``, unless it would change nothing."""
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Return ``x[start:stop]`` along ``axis``."""
    if (start, stop) == (0, x.shape[axis]):
        return x
    starts = [start * (each == axis) for each in range(x.ndim)]
    return ops.strided_slice(x, starts=starts, stops=replace_extent(x.shape, axis, stop))


def replace_extent(shape: Sequence[int], axis: int, *extents: int) -> tuple[int, ...]:
    """Return ``shape`` with ``extents`` in place of ``axis``."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def list_other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    """Return the axes below ``rank`` that are not among ``axes``."""
    return [axis for axis in range(rank) if axis not in axes]
