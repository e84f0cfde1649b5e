"""``Call``: one operation, as passed to its operator's check and lowering functions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.errors import UnpredictableError
from jaxref.formats.tosa.document import Attributes, Tensor
from jaxref.formats.tosa.elements import DTYPES
from jaxref.formats.tosa.rules import IllegalGraphError
from jaxref.formats.tosa.scope import Scope
from jaxref.formats.tosa.value import Value
from jaxref.ops.reduction import NanMode


@dataclass
class Call:
    """An operation's operands, attributes and declared results, and its ERROR_IF violations."""

    scope: Scope
    kind: str
    attributes: Attributes
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    _violations: dict[str, str] = field(default_factory=dict)
    _limit_error: str | None = None

    @property
    def output(self) -> Tensor:
        """The declaration of the first result."""
        return self.outputs[0]

    @property
    def dtype(self) -> np.dtype:
        """The storage dtype of the first result."""
        return DTYPES[self.output.element]

    @property
    def nan(self) -> NanMode:
        """The ``nan_mode`` attribute, as the ``nan`` argument of a core operator."""
        return self.attributes.nan_mode.lower()

    def create_result(self, symbol: Array, bounds: Iterable[int] = ()) -> Value:
        """Return the first result, whose range is from the minimum to the maximum of ``bounds``."""
        return Value.from_symbol(symbol, self.output.element, bounds)

    def check_error_if(self, condition: Any, rule: str, cause: str) -> None:
        """Record a violation if ``condition`` is true. ``raise_violations`` reports them all."""
        if condition:
            self._violations.setdefault(rule, cause)

    def check_output_shape(self, shape: Sequence[int], rule: str) -> None:
        """Record a violation of ``rule`` unless every result is declared with ``shape``."""
        for output in self.outputs:
            cause = f"the output is declared {list(output.shape)}, but must be {list(shape)}"
            extents = zip(output.shape, shape, strict=False)
            has_mismatch = any(declared not in (inferred, -1) for declared, inferred in extents)
            self.check_error_if(has_mismatch or len(output.shape) != len(shape), rule, cause)

    def check_axis(self) -> None:
        """Raise all violations so far, including an ``axis`` outside the first operand's rank."""
        axis, rank = self.attributes.axis, self.inputs[0].rank
        self.check_error_if(axis < 0, "AxisSmallerZero", f"axis {axis} is negative")
        self.check_error_if(axis >= rank, "AxisLargerRank", f"rank {rank} has no axis {axis}")
        self.raise_violations()

    def check_zero_point(self, zero_point: Value, role: str) -> None:
        """Record a violation if ``zero_point`` is nonzero and its type is not i8."""
        if zero_point.element != "i8":
            cause = f"the {role} is {zero_point.element}, so its zero point must be 0"
            self.check_allowed_values(
                zero_point, (0,), f"{role.capitalize()}ZeroPointNotZero", cause
            )

    def check_allowed_values(
        self, operand: Value, allowed: Sequence[int], rule: str, cause: str
    ) -> None:
        """Check that a one-element operand is in ``allowed``: at run time, if it is dynamic."""
        if operand.constant_values is not None:
            self.check_error_if(operand.constant_values.item() not in allowed, rule, cause)
            return
        # Subnormals would compare equal to zero in their own type.
        value = operand.symbol if operand.is_integer else operand.cast("float64")
        is_allowed = functools.reduce(ops.bitwise_or, [ops.equal(value, x) for x in allowed])
        error = functools.partial(IllegalGraphError, rules=[rule])
        self.scope.require(is_allowed, _format_violations({rule: cause}), error)

    def raise_violations(self) -> None:
        """Raise if a violation is recorded. Later checks may assume that earlier ones passed."""
        if self._violations:
            raise IllegalGraphError(_format_violations(self._violations), self._violations)

    def check_limit(self, name: str, description: str, *values: float) -> None:
        """Record an error if one of ``values`` exceeds the level's limit ``name``."""
        level = self.scope.level
        if max(values, default=0) > getattr(level, name):
            self._limit_error = (
                f"{description} is {max(values):.10g}, but level {level.name} has"
                f" MAX_{name.upper()} {getattr(level, name)}"
            ) + ". The option level=none removes this limit" * (level.name != "none")

    def finish_checks(self) -> None:
        """Raise if the call is illegal or exceeds a limit of the level."""
        self.raise_violations()
        if self._limit_error is not None:
            raise UnpredictableError(f"the result is unpredictable: {self._limit_error}")

    def require(self, condition: Any, rule: str) -> None:
        """Add a REQUIRE: the result is unpredictable unless ``condition`` holds everywhere."""
        self.scope.require(condition, rule)


def _format_violations(violations: dict[str, str]) -> str:
    return "illegal: " + "; ".join(
        f"{cause} (ERROR_IF {rule})" for rule, cause in violations.items()
    )


Check = Callable[[Call], None]
Lowering = Callable[[Call], Any]
"""Returns a symbol or a ``Value``, or a list of them for several results."""
