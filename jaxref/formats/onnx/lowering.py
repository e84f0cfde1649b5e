"""Lowering of an ONNX graph with concrete input shapes to a ``Graph``."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from jaxref import ops
from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError
from jaxref.formats.onnx import schemas
from jaxref.formats.onnx.nodes import InlinedNode
from jaxref.formats.onnx.operators import TABLE
from jaxref.formats.onnx.protos import get_declared_dtype, get_declared_shape
from jaxref.formats.onnx.table import Call, Translation
from jaxref.graph import Graph, GraphBuilder, Symbol
from jaxref.ops.core.decorators import translate_jax_errors
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.core.settings import isolate_settings
from jaxref.tensors import TensorSpec

Value: TypeAlias = Symbol | np.ndarray

# Tensors of these types and up to this size are shape arithmetic, and are folded into constants.
# A narrower integer tensor may be a quantized weight, whose uses must all follow the parameter.
_FOLDED_TYPES = (np.int64, np.uint64, np.bool_)
_MAX_FOLDED_ELEMENTS = 256
# The maximum element count of an input that is evaluated at compile time.
_MAX_STATIC_ELEMENTS = 1 << 20
# These operators read no input values, or copy none.
_ALWAYS_FOLDED = {"Constant", "ConstantOfShape", "EyeLike", "Shape", "Size"}
# These operators can produce a large output from small inputs.
_NEVER_FOLDED = {
    *("CenterCropPad", "ConvInteger", "Einsum", "Expand", "MaxPool"),
    *("OneHot", "Pad", "Resize", "Tile", "Upsample"),
}


class InputDependentShapeError(UnsupportedError):
    """A shape or an attribute depends on the values of the graph's inputs ``names``."""

    def __init__(self, input_name: str, names: frozenset[str]) -> None:
        super().__init__(
            f"the operand {input_name!r} depends on the input"
            f" {', '.join(map(repr, sorted(names)))}, and data-dependent shapes are not supported"
        )
        self.names = names


class Lowering:
    """A single pass that lowers a model's nodes to core operators."""

    def __init__(self, graph: onnx.GraphProto, nodes: Sequence[InlinedNode], path: Path) -> None:
        self._graph, self._nodes, self._path = graph, nodes, path
        self._builder = GraphBuilder()
        self._symbols: dict[int, tuple[np.ndarray, Symbol]] = {}
        self._input_dependencies: dict[Symbol, frozenset[str]] = {}

    def build_graph(
        self,
        weights: Mapping[str, np.ndarray],
        inputs: Sequence[TensorSpec],
        static_inputs: Mapping[str, np.ndarray],
    ) -> Graph:
        """Return the graph. It is valid only for the values in ``static_inputs``."""
        graph, builder = self._graph, self._builder
        symbols_by_name = {
            name: self._add_constant(values, name) for name, values in weights.items()
        }
        symbols_by_name |= {spec.name: builder.add_input(spec) for spec in inputs}
        self._input_dependencies = {
            symbols_by_name[spec.name]: frozenset([spec.name]) for spec in inputs
        }
        scope: dict[str, Value] = {**symbols_by_name, **weights, **static_inputs}
        outputs = {info.name for info in graph.output}
        with isolate_settings():
            for node in self._nodes:
                with builder.source(node.name, node.proto.op_type):
                    for name, value in self._lower_node(node.proto, scope, node.opset).items():
                        symbols_by_name[name] = self._name_value(value, name, name in outputs)
                        scope[name] = (
                            value if isinstance(value, np.ndarray) else symbols_by_name[name]
                        )
        shapes = [get_declared_shape(info) for info in graph.input]
        has_fixed_shapes = all(
            x is not None and not any(isinstance(dim, str) for dim in x) for x in shapes
        )
        results = [
            _resolve_output(info, symbols_by_name, has_fixed_shapes) for info in graph.output
        ]
        return builder.finish(results, name=self._path.stem, format="onnx")

    def _name_value(self, value: Value, name: str, is_output: bool) -> Symbol:
        if isinstance(value, Symbol):
            symbol = self._builder.name(value, name)
            self._input_dependencies[symbol] = self._input_dependencies[value]
            return symbol
        if is_output:
            return self._builder.name(ops.identity(self._to_symbol(value)), name)
        return self._add_constant(value, name)

    def _add_constant(self, values: np.ndarray, name: str | None = None) -> Symbol:
        symbol = self._builder.add_constant(values, name)
        self._symbols[id(values)] = values, symbol
        return symbol

    def _to_symbol(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return (
            self._symbols[id(value)][1] if id(value) in self._symbols else self._add_constant(value)
        )

    def _lower_node(
        self, node: onnx.NodeProto, scope: Mapping[str, Value], opset: int | None
    ) -> dict[str, Any]:
        """Return the node's outputs by name."""
        for name in node.input:
            if name and name not in scope:
                raise JaxrefError(f"input {name!r} is not a graph input, weight or op output")
        inputs = [scope[name] if name else None for name in node.input]
        schema = schemas.get_schema(node, opset)
        schemas.validate_signature(schema, node, inputs)
        results = self._apply_translation(TABLE[node.op_type], schema, node, inputs)
        symbols = [x for x in inputs if isinstance(x, Symbol)]
        dependencies = frozenset().union(*(self._input_dependencies[x] for x in symbols))
        for result in results:
            if isinstance(result, Symbol):
                self._input_dependencies.setdefault(result, dependencies)
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} outputs are supported")
        return {name: value for name, value in zip(node.output, results, strict=False) if name}

    def _apply_translation(
        self,
        translation: Translation,
        schema: onnx.defs.OpSchema,
        node: onnx.NodeProto,
        inputs: list[Any],
    ) -> list[Value]:
        attributes = schemas.get_attributes(schema, node)
        if unknown := sorted(set(attributes) - translation.parameters):
            raise UnsupportedError(f"the attribute {', '.join(unknown)} is not supported")
        if "call" in translation.parameters:
            attributes["call"] = Call(
                schema.since_version, tuple(node.output), self._require_condition, self._to_symbol
            )
        dynamic_inputs = [
            x
            for index, x in enumerate(inputs)
            if index not in translation.static_indices and x is not None
        ]
        is_folded = node.op_type in _ALWAYS_FOLDED or (
            all(map(_is_shape_like, dynamic_inputs)) and node.op_type not in _NEVER_FOLDED
        )
        arguments = [
            self._evaluate_static_input(x, schema.inputs[index].name)
            if index in translation.static_indices
            else (x if is_folded else self._to_symbol(x))
            for index, x in enumerate(inputs)
        ]
        with translate_jax_errors():
            results = translation.lower(*arguments, **attributes)
        results = results if isinstance(results, list | tuple) else [results]
        return [x if isinstance(x, Symbol) else np.asarray(x) for x in results]

    def _evaluate_static_input(self, value: Value | None, input_name: str) -> np.ndarray | None:
        if not isinstance(value, Symbol):
            return value
        # Evaluating a larger constant could exhaust memory.
        if math.prod(value.shape) > _MAX_STATIC_ELEMENTS and not self._input_dependencies[value]:
            raise UnsupportedError(
                f"the operand {input_name!r} {list(value.shape)} exceeds the limit of"
                f" {_MAX_STATIC_ELEMENTS:,} elements"
            )
        if (values := self._builder.get_constant_value(value)) is None:
            raise InputDependentShapeError(input_name, self._input_dependencies[value])
        return values

    def _require_condition(
        self, condition: Tensor, rule: str, error: type[JaxrefError] = UnpredictableError
    ) -> None:
        if isinstance(condition, Symbol):
            self._builder.require(condition, rule, error)
        elif not np.all(condition):
            raise error(f"the result is undefined: {rule}")


def _is_shape_like(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in _FOLDED_TYPES and x.size <= _MAX_FOLDED_ELEMENTS


def _resolve_output(
    info: onnx.ValueInfoProto, symbols_by_name: Mapping[str, Symbol], has_fixed_shapes: bool
) -> Symbol:
    if info.name not in symbols_by_name:
        raise JaxrefError(f"no op produces the output {info.name!r}")
    symbol = symbols_by_name[info.name]
    if not info.type.WhichOneof("value") or not info.type.tensor_type.elem_type:
        return symbol
    if get_declared_dtype(info) != symbol.dtype:
        raise JaxrefError(
            f"output {info.name!r} is declared {get_declared_dtype(info).name}, but is inferred as"
            f" {symbol.dtype.name}"
        )
    shape = get_declared_shape(info)
    # With free dimensions, exporters often declare the example input's extents on the outputs.
    if has_fixed_shapes and shape is not None and not _matches_declared_shape(shape, symbol.shape):
        raise JaxrefError(
            f"output {info.name!r} is declared {shape}, but is inferred as {list(symbol.shape)}"
        )
    return symbol


def _matches_declared_shape(declared: Sequence[int | str], shape: tuple[int, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)
