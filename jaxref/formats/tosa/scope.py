"""``Scope``: the state that is shared while a block's operations are lowered."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.errors import JaxrefError, UnpredictableError, add_error_context
from jaxref.formats.tosa.document import Document, Tensor
from jaxref.formats.tosa.elements import DTYPES, RANGES, unpack_elements
from jaxref.formats.tosa.rules import Level
from jaxref.formats.tosa.value import Value, is_in_range
from jaxref.graph.builder import GraphBuilder, Symbol
from jaxref.tensors import TensorSpec


@dataclass
class Scope:
    """The lowering state of the main block, or of a region that control flow calls."""

    document: Document
    builder: GraphBuilder
    level: Level
    layouts: Mapping[str, str]
    lower_region: Callable[["Scope", str, Sequence[Value]], list[Value]]
    """Lowers a region's operations. A field, since control-flow operators recurse into it."""
    variables: dict[tuple[str, str], Array] = field(default_factory=dict)
    """Each variable's ``"value"``, and whether it is ``"written"`` if it has no initial value."""
    active: Array | None = None
    """Whether all enclosing branches are taken. None means unconditionally."""
    depth: int = 0
    inlined_counter: Iterator[int] = field(default_factory=itertools.count)
    error_prefix: str = ""
    """The prefix of messages that names the current operation of a nested region."""

    def create_nested(self, condition: Array | None) -> "Scope":
        """Return the scope of a region that runs only if ``condition`` holds."""
        active = condition
        if self.active is not None and condition is not None:
            active = ops.bitwise_and(self.active, condition)
        return replace(self, variables=dict(self.variables), active=active, depth=self.depth + 1)

    def add_constant(self, value: Any, dtype: Any) -> Array:
        """Add a constant to the graph, and return its symbol."""
        return self.builder.add_constant(np.asarray(value, dtype))

    def load_constant(self, tensor: Tensor) -> Value:
        """Add the constant whose data ``tensor`` holds."""
        with add_error_context(f"tensor {tensor.name!r}"):
            values = unpack_elements(tensor.data, tensor.element, tensor.shape)
        symbol = None if tensor.element == "shape" else self.builder.add_constant(values)
        value = Value.from_constant(symbol, tensor.element, values)
        if tensor.element == "i4":
            self.require(is_in_range(value, *RANGES["i4"]), "an i4 value is -8, outside -7..7")
        return value

    def require(
        self, condition: Any, rule: str, error: Callable[[str], JaxrefError] = UnpredictableError
    ) -> None:
        """Make a run raise ``error`` unless ``condition``, a symbol or a bool, is true."""
        if not isinstance(condition, Symbol):
            if condition:
                return
            condition = self.add_constant(False, bool)
        if self.active is not None:
            condition = ops.bitwise_or(condition, ops.bitwise_not(self.active))
        self.builder.require(condition, self.error_prefix + rule, error)

    def run_region(self, name: str, inputs: Sequence[Value]) -> list[Value]:
        """Lower a region's operations on ``inputs``, and return its outputs."""
        return self.lower_region(self, name, inputs)

    def assign_name(self, value: Value, tensor: Tensor) -> Value:
        """Name ``value`` after ``tensor``, if this is the main block."""
        if self.depth or value.symbol is None:
            return value
        return replace(value, symbol=self.builder.name(value.symbol, self.create_spec(tensor)))

    def create_spec(self, tensor: Tensor) -> TensorSpec:
        """Return the spec of a tensor of the main block."""
        layout = self.layouts.get(tensor.name)
        return TensorSpec(tensor.name, tensor.shape, DTYPES[tensor.element], layout)

    def read_tensor(self, tensor: Tensor, values: Mapping[str, Value]) -> Value:
        """Return the current value of a variable, or a tensor's entry in ``values``."""
        if tensor.variable:
            name = get_variable_name(tensor)
            is_written = self.variables.get((name, "written"), True)
            self.require(is_written, f"variable {name!r} is read before it has a value")
            return Value.from_symbol(self.variables[name, "value"], tensor.element)
        if tensor.name not in values:
            raise JaxrefError(f"tensor {tensor.name!r} is used before an operator produces it")
        return values[tensor.name]

    def write_variable(self, tensor: Tensor, value: Value) -> None:
        """Assign ``value`` to a variable."""
        name = get_variable_name(tensor)
        self.variables[name, "value"] = value.symbol
        if (name, "written") in self.variables:
            self.variables[name, "written"] = self.add_constant(True, bool)


def get_variable_name(tensor: Tensor) -> str:
    """Return the name that identifies a variable across blocks."""
    return tensor.variable_name or tensor.name
