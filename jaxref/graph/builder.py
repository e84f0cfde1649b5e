"""Building a graph by calling ``jaxref.ops`` on symbols. Tracing and all formats do so."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError, add_error_context
from jaxref.graph.inference import infer_result_types
from jaxref.graph.structure import Graph, Node, Requirement, SourceOperator, create_unique_name
from jaxref.ops.core.arguments import Arguments, Constraint, is_narrow_float
from jaxref.ops.core.record import Operator
from jaxref.ops.core.rounding import F32, F64, Tensor, holds_values
from jaxref.ops.error_bounds.model import Allowances
from jaxref.ops.symbolic import SymbolicTensor, build_condition, convert_tensor, copy_tensor
from jaxref.tensors import TensorSpec, is_float

MAX_ELEMENTS = 1 << 34
"""The maximum element count of one tensor."""


@dataclass(frozen=True, eq=False)
class Symbol(SymbolicTensor):
    """A tensor of a graph that is being built. It has a shape and a type, but no values."""

    builder: "GraphBuilder"
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def record(self, operator: Operator, arguments: Arguments) -> Any:
        return self.builder.record(operator, arguments)

    def group_calls(self, kind: str) -> AbstractContextManager[None]:
        return self.builder.group_calls(kind)

    def constrain(self, name: str, constraint: Constraint) -> None:
        self.builder.constrain(self, name, constraint)

    def __repr__(self) -> str:
        return f"<traced {self.dtype.name}{list(self.shape)}>"


def as_symbol(x: Tensor) -> Symbol:
    """Narrow the type of an operator's result, which is a symbol if one of its operands is."""
    assert isinstance(x, Symbol)
    return x


class GraphBuilder:
    """Collects the calls that are made on its symbols.

    If ``validating``, the operators' constraints on values become requirements of the graph. A
    format disables it, and adds the requirements of its own specification.
    """

    def __init__(self, validating: bool = False) -> None:
        self._validating = validating
        self._symbols: dict[str, Symbol] = {}
        self._named_specs: dict[str, TensorSpec] = {}
        self._used_names: set[str] = set()
        self._inputs: list[str] = []
        self._constants: dict[str, np.ndarray] = {}
        self._labels: dict[str, str] = {}
        self._copies: dict[int, tuple[Any, Symbol]] = {}
        self._folded: dict[str, np.ndarray] = {}
        self._input_dependent: set[str] = set()
        self._nodes: dict[str, Node] = {}
        self._requirements: list[Requirement] = []
        self._source: SourceOperator | None = None
        self._kind_counts: Counter[str] = Counter()

    def add_input(self, spec: TensorSpec) -> Symbol:
        """Add an input of the graph."""
        symbol = self._create_symbol(spec.shape, spec.dtype)
        self._inputs.append(symbol.key)
        self._input_dependent.add(symbol.key)
        return self.name(symbol, replace(spec, direction="input"))

    def add_constant(
        self, values: Any, name: str | None = None, label: str | None = None
    ) -> Symbol:
        """Add a tensor whose values are part of the graph. A hidden one is named by ``label``."""
        values = np.asarray(values)
        symbol = self._create_symbol(values.shape, values.dtype)
        self._constants[symbol.key] = values
        if label is not None:
            self._labels[symbol.key] = label
        return symbol if name is None else self.name(symbol, name)

    def name(self, tensor: Tensor, declared: str | TensorSpec) -> Symbol:
        """Give a tensor the user's name for it. A declared shape and type must match it."""
        symbol = as_symbol(tensor)
        inferred = TensorSpec("", symbol.shape, symbol.dtype)
        spec = replace(inferred, name=declared) if isinstance(declared, str) else declared
        if (spec.shape, spec.dtype) != (inferred.shape, inferred.dtype):
            raise JaxrefError(
                f"tensor {spec.name!r} is declared {spec}, but is inferred as {inferred}"
            )
        if spec.name in self._used_names:
            raise JaxrefError(f"tensor {spec.name!r} is defined twice")
        if symbol.key in self._named_specs:
            symbol = as_symbol(copy_tensor(symbol))
        self._used_names.add(spec.name)
        self._named_specs[symbol.key] = spec
        return symbol

    @contextmanager
    def source(self, name: str, kind: str) -> Iterator[None]:
        """Attribute the block's nodes, requirements and errors to one operator of the user's."""
        outer, self._source = self._source, SourceOperator(name, kind)
        try:
            with add_error_context(self._source):
                yield
        finally:
            self._source = outer

    @contextmanager
    def group_calls(self, kind: str) -> Iterator[None]:
        """Open a source operator with a generated name, unless one is open."""
        if self._source is not None:
            yield
            return
        self._kind_counts[kind] += 1
        with self.source(f"{kind}_{self._kind_counts[kind]}", kind):
            yield

    def require(
        self, condition: Tensor, rule: str, error: Callable[[str], JaxrefError] = UnpredictableError
    ) -> None:
        """Record that the result is undefined unless all of ``condition`` is true when it runs."""
        assert self._source is not None
        self._requirements.append(Requirement(as_symbol(condition).key, self._source, rule, error))

    def constrain(self, x: Symbol, name: str, constraint: Constraint) -> None:
        """Require the values of ``x`` to satisfy an operator's constraint, if ``validating``."""
        if self._validating and (condition := build_condition(x, constraint)) is not None:
            self.require(condition, f"{name} must be {constraint}")

    def depends_on_input(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is an input, or is computed from one."""
        return as_symbol(tensor).key in self._input_dependent

    def get_constant_value(self, tensor: Tensor) -> np.ndarray | None:
        """Return a tensor's values if they depend on no input, else None."""
        symbol = as_symbol(tensor)
        if symbol.key in self._input_dependent:
            return None
        pending = [symbol.key]
        while pending:
            key = pending.pop()
            if key in self._constants:
                self._folded[key] = self._constants[key]
            elif missing := [name for name in self._nodes[key].reads if name not in self._folded]:
                pending += [key, *missing]
            elif key not in self._folded:
                node = self._nodes[key]
                results = jax.tree.leaves(node.operator.compute(node.arguments(self._folded)))
                self._folded |= zip(node.outputs, map(np.asarray, results), strict=True)
        return self._folded[symbol.key]

    def record(self, operator: Operator, arguments: Arguments) -> Any:
        """Add a node, and return its result, or a tuple of several."""
        assert self._source is not None
        operands = self._convert_operands(operator, arguments)
        symbols: dict[str, Any] = {
            name: x for name, x in operands.items() if isinstance(x, Symbol | tuple)
        }
        attributes = {
            name: x for name, x in {**arguments, **operands}.items() if name not in symbols
        }
        static_operands = jax.tree.map(lambda x: self._constants.get(x.key, x), symbols)
        # A format decides for itself when a constant makes a result unpredictable.
        with suppress(*() if self._validating else (UnpredictableError,)):
            operator.check({**attributes, **static_operands})
        dtype = operator.promotion.get_dtype({**arguments, **operands})
        for name in (name for name in operator.promotion.operands if name in symbols):
            # As a node of its own, the conversion's rounding gets an error bound.
            if (
                dtype is not None
                and is_float(dtype)
                and not holds_values(dtype, static_operands[name].dtype)
            ):
                symbols[name] = convert_tensor(symbols[name], dtype)
        types = infer_result_types(operator, symbols, attributes)
        results = tuple(self._create_symbol(result.shape, result.dtype) for result in types)
        inputs, outputs = jax.tree.map(lambda x: x.key, (symbols, results))
        node = Node(operator, inputs, attributes, outputs, self._source)
        self._nodes |= dict.fromkeys(outputs, node)
        if self._input_dependent.intersection(node.reads):
            self._input_dependent.update(outputs)
        return results[0] if len(results) == 1 else results

    def finish(
        self, outputs: Sequence[Tensor], *, name: str, format: str, allow: Allowances | None = None
    ) -> Graph:
        """Return the graph. The outputs must have names."""
        used_names = set(self._used_names)
        tensors = {key: self._get_spec(key, used_names) for key in self._symbols}
        output_keys = [as_symbol(output).key for output in outputs]
        for key in output_keys:
            tensors[key] = replace(self._named_specs[key], direction="output")
        names = {key: spec.name for key, spec in tensors.items()}
        return Graph(
            name,
            format,
            inputs=tuple(names[key] for key in self._inputs),
            outputs=tuple(dict.fromkeys(names[key] for key in output_keys)),
            tensors={spec.name: spec for spec in tensors.values()},
            constants={names[key]: values for key, values in self._constants.items()},
            nodes=tuple(
                replace(
                    node,
                    inputs=node.operands(names),
                    outputs=tuple(map(names.__getitem__, node.outputs)),
                )
                for node in dict.fromkeys(self._nodes.values())
            ),
            hidden=frozenset(names[key] for key in tensors if key not in self._named_specs),
            requirements=tuple(
                replace(rule, tensor=names[rule.tensor]) for rule in self._requirements
            ),
            allow=allow or Allowances(),
        )

    def name_results(self) -> None:
        """Name the unnamed results of each source operator after that operator."""
        for source, node in {node.source: node for node in self._nodes.values()}.items():
            for index, key in enumerate(node.outputs):
                name = source.name + f"_{index}" * (len(node.outputs) > 1)
                if key not in self._named_specs and name not in self._used_names:
                    self.name(self._symbols[key], name)

    def _get_spec(self, key: str, used_names: set[str]) -> TensorSpec:
        if key in self._named_specs:
            return self._named_specs[key]
        name = create_unique_name(self._labels.get(key, f"#{key}"), used_names)
        used_names.add(name)
        return TensorSpec(name, self._symbols[key].shape, self._symbols[key].dtype)

    def _create_symbol(self, shape: Sequence[int], dtype: np.dtype) -> Symbol:
        spec = TensorSpec("", tuple(shape), dtype)
        if spec.size > MAX_ELEMENTS:
            raise JaxrefError(f"a tensor {spec} exceeds the limit of {MAX_ELEMENTS:,} elements")
        key = str(len(self._symbols))
        self._symbols[key] = Symbol(self, key, spec.shape, spec.dtype)
        return self._symbols[key]

    def _convert_operands(self, operator: Operator, arguments: Arguments) -> dict[str, Any]:
        """Copy arrays into constants. As in JAX, float64 ones do not widen a float computation."""
        operands = {name: arguments[name] for name in operator.list_operands(arguments)}
        traced = [x for x in jax.tree.leaves(operands) if isinstance(x, Symbol)]
        types = [x.dtype for x in traced] + [arguments.get("dtype") or F32]
        narrowing = any(map(is_narrow_float, traced)) and F64 not in types

        def convert_leaf(name: str, leaf: Any) -> Any:
            if isinstance(leaf, Symbol) and leaf.builder is not self:
                raise JaxrefError("an operand belongs to another trace")
            if isinstance(leaf, Symbol | int | float):
                return leaf
            dtype = F32 if narrowing and leaf.dtype == F64 else leaf.dtype
            if getattr(leaf, "weak_type", False):
                dtype = operator.promotion.get_dtype(arguments) or dtype
            return self._copy_array(leaf, dtype, name)

        return {name: jax.tree.map(partial(convert_leaf, name), x) for name, x in operands.items()}

    def _copy_array(self, array: Any, dtype: np.dtype, operand: str) -> Symbol:
        """Return a constant for ``array``: the same one for each use, as tied weights need."""
        assert self._source is not None
        values = np.array(array, dtype)
        if id(array) in self._copies:
            symbol = self._copies[id(array)][1]
            earlier = self._constants[symbol.key]
            if (
                earlier.dtype == dtype
                and earlier.shape == values.shape
                and earlier.tobytes() == values.tobytes()
            ):
                return symbol
        symbol = self.add_constant(values, label=f"{self._source.name}.{operand}")
        # Holding the array keeps its id from being reused.
        self._copies[id(array)] = array, symbol
        return symbol
