"""An operator's constraints on its operands' values, from which seeded inputs are generated."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from jaxref.tensors import TensorSpec, bit_width, is_float, is_integer, limits


@dataclass(frozen=True)
class ValueConstraint:
    """The constraint on a tensor's values. The default is unconstrained."""

    rms: float = math.inf
    """The root mean square, about ``center``."""
    center: float = 0.0
    positive: bool = False
    octaves: float | None = None
    """If set, magnitudes stay within this many powers of 2 of ``rms``, and so away from zero."""
    span: tuple[int, int] | None = None
    """The lowest and highest value of an integer."""
    distinct: bool = False

    def intersect(self, other: "ValueConstraint") -> "ValueConstraint":
        """Return the constraint that satisfies both this one and ``other``."""
        spans = [each.span for each in (self, other) if each.span]
        return ValueConstraint(
            min(self.rms, other.rms),
            self.center or other.center,
            self.positive or other.positive,
            min((each.octaves for each in (self, other) if each.octaves), default=None),
            (max(low for low, _ in spans), min(high for _, high in spans)) if spans else None,
            self.distinct or other.distinct,
        )


UNIT_RMS = ValueConstraint(1.0)
NONZERO = ValueConstraint(1.0, octaves=1.0)
POSITIVE = replace(NONZERO, positive=True)


class ConstraintContext(Protocol):
    """One call, as the functions in ``InputConstraints`` see it."""

    @property
    def result(self) -> TensorSpec:
        """The shape and type of the first result."""

    def __getitem__(self, name: str) -> Any:
        """Return an attribute, or the spec of a tensor."""

    def get_constant(self, operand: str) -> np.ndarray | None:
        """Return up to 4,096 of an operand's values in float64, if the graph holds them."""

    def get_rms(self, operand: str) -> float:
        """Return the root mean square that an operand is expected to have."""

    def is_adjustable(self, operand: str) -> bool:
        """Tell whether an operand's magnitude follows that of an input of the graph."""


OperandConstraint: TypeAlias = (
    ValueConstraint | Callable[[ConstraintContext], ValueConstraint | None]
)


@dataclass(frozen=True)
class InputConstraints:
    """The valid values of an operator's operands, and the magnitude of its result.

    By default any value is valid, and the result is of unit magnitude whatever the operands are.
    """

    domains: Mapping[str, OperandConstraint] = field(default_factory=dict)
    """The constraint on each operand that has one, or a function that returns it."""
    copied: tuple[str, ...] = ()
    """The operands whose values the result copies, and which so inherit its constraint."""
    terms: tuple[str, ...] = ()
    """The operands of which the result is about as large as the largest."""
    factors: tuple[str, ...] = ()
    """The operands of which the result is about as large as the product."""
    keeps_sign: bool = True
    """Whether positive ``terms`` or ``factors`` give a positive result."""
    count_terms: Callable[[ConstraintContext], float] = lambda _context: 1
    """The number of independent values that add up to one element of the result."""
    estimate_rms: Callable[[ConstraintContext], float | None] = lambda _context: None
    """The root mean square of the result, where the fields above do not give it."""
    scale: str | None = None
    """The factor that sets the result's magnitude if it can be adjusted, in place of the others."""


def make_zero_point_constraint(operand: str, quantized: str | None = None) -> OperandConstraint:
    """Return the constraint that keeps a zero point near the middle of its type's range.

    That is its own type, or that of the operand ``quantized``, where ``"result"`` is the result.
    """

    def get_constraint(context: ConstraintContext) -> ValueConstraint:
        if is_float(context[operand].dtype):
            return ValueConstraint(0.0)
        dtype = (context.result if quantized == "result" else context[quantized or operand]).dtype
        if not is_integer(dtype) or bit_width(dtype) > 8:
            return ValueConstraint(0.0, span=(0, 0))
        low, high = limits(dtype)
        margin = 3 * (high - low) // 8
        return ValueConstraint(span=(low + margin, high - margin))

    return get_constraint


def make_zero_point_domains(*operands: str) -> dict[str, OperandConstraint]:
    """Return the ``domains`` of the operands ``NAME_zero_point``."""
    return {f"{x}_zero_point": make_zero_point_constraint(f"{x}_zero_point") for x in operands}


COPIES_X = InputConstraints(copied=("x",))
FOLLOWS_X = InputConstraints(terms=("x",))
NEEDS_POSITIVE_X = InputConstraints({"x": POSITIVE})
NEEDS_UNIT_X = InputConstraints({"x": UNIT_RMS})
