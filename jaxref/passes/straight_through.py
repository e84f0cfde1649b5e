"""The straight-through gradient of quantized paths, as a graph that JAX can differentiate.

Every integer or fp8 tensor that descends from a differentiated one gets a surrogate: a float tensor
with its exact values, whose gradient is that of the same arithmetic without rounding. So does
a float tensor in units of 1 LSB, whose cotangent ``dy * scale`` would underflow in 16 bits.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.graph.builder import Symbol
from jaxref.graph.structure import Graph, Node, create_unique_name
from jaxref.graph.subgraph import NestedGraph
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.rounding import F32, Tensor, is_tensor
from jaxref.passes.rewriting import rebuild_graph
from jaxref.tensors import bit_width, expand_layout, is_float, limits

SurrogateRule = Callable[[Node, Arguments, np.dtype], Any]
"""From a node, its arguments with quantized values as floats, and its result's type, to a float
tensor with the result's gradient, or to None if there is none. The values need not be exact."""

_PIECEWISE_CONSTANT = {"argmax", "argmin", "argsort", "count_leading_zeros", "positions", "sign"}
_INDEX_OPERANDS = {"indices", "condition"}
_FIXED_OPERANDS = {"count", "multiplier", "shift", "table"}
_UNIT_PRESERVING = {"add", "cast", "clamp", "maximum", "minimum", "round_whole", "subtract"}


def _is_wide_float(dtype: np.dtype) -> bool:
    return is_float(dtype) and bit_width(dtype) > 16


def _call_on_floats(node: Node, arguments: Arguments, _dtype: np.dtype) -> Any:
    defaults = {name: None for name in ("accumulator", "dtype", "hardware") if name in arguments}
    first = next(x for x in jax.tree.leaves(dict(arguments)) if isinstance(x, Symbol))
    return first.record(node.operator, {**arguments, **defaults})


def _saturate(x: Tensor, dtype: np.dtype, zero_point: Any = 0) -> Tensor:
    return ops.quantize(x, 1.0, zero_point, dtype=F32, codes=dtype)


def _relax_quantize(_node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor:
    return ops.quantize(**{**arguments, "dtype": F32, "codes": arguments["codes"] or dtype})


def _relax_cast(_node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor:
    return ops.cast(arguments["x"], dtype=dtype if _is_wide_float(dtype) else F32)


def _relax_clamp(_node: Node, arguments: Arguments, _dtype: np.dtype) -> Tensor:
    # A limit is itself a quantized value, so the gradient passes there.
    return ops.minimum(ops.maximum(arguments["x"], arguments["low"]), arguments["high"])


def _relax_contraction(node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor:
    centered = dict(arguments)
    for name in node.operator.operands[:2]:
        x, zero_point = arguments[name], arguments[f"{name}_zero_point"]
        if "weights_format" in arguments and is_tensor(zero_point):
            layout = expand_layout(arguments["weights_format"], x.ndim)
            shape = [-1 if letter == "O" else 1 for letter in layout]
            zero_point = ops.reshape(zero_point, shape=shape)
        centered |= {name: ops.subtract(x, zero_point), f"{name}_zero_point": 0}
    return _call_on_floats(node, centered, dtype)


def _relax_avg_pool(node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor:
    x_zero, y_zero = arguments["x_zero_point"], arguments["y_zero_point"]
    centered = {"x": ops.subtract(arguments["x"], x_zero), "x_zero_point": 0, "y_zero_point": None}
    mean = _call_on_floats(node, {**arguments, **centered}, dtype)
    return ops.add(mean, x_zero if y_zero is None else y_zero)


def _relax_resize(node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor | None:
    if arguments["method"] == "nearest" or is_float(dtype):
        return _call_on_floats(node, arguments, dtype)
    if isinstance(arguments["coordinates"], str):
        return None
    gain = math.prod(unit for _, _, unit in arguments["coordinates"])
    return ops.multiply(_call_on_floats(node, arguments, dtype), float(gain))


def _as_float32(x: Any) -> Any:
    return ops.cast(x, dtype=F32) if is_tensor(x) else float(x)


def _compute_power_of_two(exponent: Any, sign: float) -> Any:
    if not is_tensor(exponent):
        return 2.0 ** (sign * exponent)
    return ops.power(2.0, ops.multiply(_as_float32(exponent), sign))


def _relax_rescale(_node: Node, arguments: Arguments, dtype: np.dtype) -> Tensor:
    scale = _as_float32(arguments["multiplier"]) * _compute_power_of_two(arguments["shift"], -1.0)
    centered = ops.subtract(arguments["x"], arguments["x_zero_point"])
    scaled = ops.dequantize(centered, scale, axis=arguments["axis"], dtype=F32)
    return _saturate(ops.add(scaled, arguments["y_zero_point"]), dtype)


def _relax_lookup(_node: Node, arguments: Arguments, _dtype: np.dtype, x: Tensor) -> Tensor:
    """Multiply by the table's slope: a central difference, or that of the interpolated segment."""
    table = _as_float32(arguments["table"])
    offset = ops.subtract(ops.cast(x, dtype="int32"), limits(x.dtype)[0])
    if x.dtype == np.int16:
        below = ops.shift_right(offset, 7)
        above = ops.add(below, 1)
    else:
        below, above = ops.maximum(offset - 1, 0), ops.minimum(offset + 1, 255)
    rise = ops.subtract(ops.gather(table, above), ops.gather(table, below))
    return ops.multiply(arguments["x"], ops.divide(rise, _as_float32(above - below)))


def _make_shift_rule(sign: float) -> SurrogateRule:
    return lambda _node, arguments, _dtype: ops.multiply(
        arguments["x"], _compute_power_of_two(arguments["count"], sign)
    )


_SAME_ON_FLOATS = """absolute add cumulative_sum divide max_pool maximum minimum multiply negate
    reduce_max reduce_mean reduce_min reduce_sum relu select subtract"""
_RULES: dict[str, SurrogateRule] = {
    **dict.fromkeys(_SAME_ON_FLOATS.split(), _call_on_floats),
    **dict.fromkeys(("conv", "conv_transpose", "matmul"), _relax_contraction),
    "avg_pool": _relax_avg_pool,
    "cast": _relax_cast,
    "clamp": _relax_clamp,
    "dequantize": lambda _node, arguments, _dtype: ops.dequantize(**arguments),
    "multiply_shift": lambda _node, arguments, _dtype: (
        arguments["a"] * arguments["b"] * _compute_power_of_two(arguments["shift"], -1.0)
    ),
    "quantize": _relax_quantize,
    "rescale": _relax_rescale,
    "resize": _relax_resize,
    "round_whole": lambda _node, arguments, _dtype: arguments["x"],
    "shift_left": _make_shift_rule(1.0),
    "shift_right": _make_shift_rule(-1.0),
    "shift_right_logical": _make_shift_rule(-1.0),
}


def _list_value_reads(node: Node) -> list[str]:
    return jax.tree.leaves([x for name, x in node.inputs.items() if name not in _INDEX_OPERANDS])


def _preserves_unit(node: Node) -> bool:
    return node.operator.name in _UNIT_PRESERVING or node.operator.category == "movement"


def _is_piecewise_constant(graph: Graph, node: Node) -> bool:
    dtype = graph.tensors[node.outputs[0]].dtype
    return node.operator.name in _PIECEWISE_CONSTANT or dtype == np.bool_


def _is_cast_to_integer(graph: Graph, node: Node) -> bool:
    """Tell whether a node casts floats to integers."""
    dtype = graph.tensors[node.outputs[0]].dtype
    if node.operator.name != "cast" or is_float(dtype) or dtype == np.bool_:
        return False
    return is_float(graph.tensors[node.reads[0]].dtype)


def _reads_lsb_units(graph: Graph, node: Node) -> bool:
    """Tell whether the operand ``x`` of a node is in units of 1 LSB, whatever reads the result."""
    if node.operator.name == "quantize":
        return node.attributes.get("scale") == 1
    if _is_cast_to_integer(graph, node):
        return bit_width(graph.tensors[node.output].dtype) <= 16
    return node.operator.name == "dequantize"


def _find_lsb_tensors(graph: Graph) -> tuple[set[str], set[str]]:
    """Return the tensors in units of 1 LSB, and the tensors that are read as real values."""
    lsb_tensors: set[str] = set()
    real_tensors: set[str] = set()
    for node in reversed(graph.list_required_nodes(graph.outputs)):
        if _is_piecewise_constant(graph, node):
            continue
        reads, result = _list_value_reads(node), node.outputs[0]
        is_integer = not any(is_float(graph.tensors[x].dtype) for x in (*reads, result))
        if _reads_lsb_units(graph, node):
            lsb_tensors.update(jax.tree.leaves(node.inputs.get("x")))
        elif result in lsb_tensors and (is_integer or _preserves_unit(node)):
            lsb_tensors.update(reads)
            real_tensors.update(reads if result in real_tensors else ())
        else:
            real_tensors.update(reads)
    return lsb_tensors, real_tensors


def _is_quantizing(graph: Graph, node: Node) -> bool:
    """Tell whether a node maps real values to quantized values, which JAX gives no gradient."""
    if node.operator.name == "quantize":
        return node.attributes["codes"] is None
    # Truncation to a wide integer computes an index or a floor, whose gradient is 0.
    return _is_cast_to_integer(graph, node) and (
        node.attributes["rounding"].startswith("half") or _reads_lsb_units(graph, node)
    )


def _is_integer_rounding(graph: Graph, node: Node) -> bool:
    return node.operator.name == "round_whole" or _is_cast_to_integer(graph, node)


def _find_quantizer_nodes(graph: Graph, lsb_tensors: set[str]) -> set[Node]:
    """Return the nodes that quantize, or that round one of ``lsb_tensors``."""

    def is_rounding(node: Node) -> bool:
        dtype = graph.tensors[node.outputs[0]].dtype
        is_narrow = is_float(dtype) and not _is_wide_float(dtype)
        is_scaling = node.operator.name in ("cast", "divide", "multiply")
        return (is_narrow and is_scaling) or _is_integer_rounding(graph, node)

    return {
        node
        for node in graph.nodes
        if _is_quantizing(graph, node) or (node.outputs[0] in lsb_tensors and is_rounding(node))
    }


def _has_quantized_subgraph(node: Node) -> bool:
    attributes = node.attributes.values()
    return any(isinstance(x, NestedGraph) and has_quantized_path(x.graph) for x in attributes)


def has_quantized_path(graph: Graph) -> bool:
    """Tell whether any node quantizes, so that differentiating needs ``add_surrogates``."""
    quantizers = _find_quantizer_nodes(graph, _find_lsb_tensors(graph)[0])
    return bool(quantizers) or any(map(_has_quantized_subgraph, graph.nodes))


class _SurrogateBuilder:
    """The node rewriter of ``add_surrogates``, and the state that it propagates."""

    def __init__(self, graph: Graph, sources: Collection[str], wrt: Collection[str]) -> None:
        self.graph, self.sources, self.downstream = graph, sources, graph.find_downstream(wrt)
        self.differentiable = set(sources)
        self.lsb_tensors, self.real_tensors = _find_lsb_tensors(graph)
        self.quantizers = _find_quantizer_nodes(graph, self.lsb_tensors)
        self.surrogates: dict[str, Tensor] = {}
        self.blockers: dict[str, Node] = {}
        """For each tensor with an unknown gradient, the node that has no rule."""

    def rewrite_node(self, node: Node, symbols: Mapping[str, Symbol]) -> Any:
        dtype = self.graph.tensors[node.outputs[0]].dtype
        reads = [name for name in _list_value_reads(node) if name in self.differentiable]
        is_constant = _is_piecewise_constant(self.graph, node)
        has_surrogate = any(name in self.surrogates for name in reads)
        is_relaxed = has_surrogate or node in self.quantizers
        has_float = any(is_float(self.graph.tensors[x].dtype) for x in node.outputs)
        results = None
        if reads and not is_constant and (is_relaxed or has_float):
            if blocker := next((self.blockers[x] for x in reads if x in self.blockers), None):
                self.blockers |= dict.fromkeys(node.outputs, blocker)
            if _has_quantized_subgraph(node) or self._is_ambiguous_rounding(node):
                self._block_gradient(node)
            if is_relaxed:
                results = self._relax_node(node, symbols, dtype)
            self.differentiable.update(
                name
                for name in node.outputs
                if name in self.surrogates or is_float(self.graph.tensors[name].dtype)
            )
        for index, name in enumerate(node.outputs):
            if name in self.sources and name not in self.surrogates and self._is_quantized(name):
                results = results or self._record_exact(node, symbols)
                self.surrogates[name] = ops.cast(results[index], dtype=F32)
        return results

    def _is_quantized(self, name: str) -> bool:
        """Tell whether a tensor is an integer, or a narrow float in units of 1 LSB."""
        dtype = self.graph.tensors[name].dtype
        return not is_float(dtype) or (name in self.lsb_tensors and not _is_wide_float(dtype))

    def _is_ambiguous_rounding(self, node: Node) -> bool:
        """Tell whether a rounding is read both by a quantizer and as a floor, with gradient 0."""
        return (
            node in self.quantizers
            and node.output in self.real_tensors
            and _is_integer_rounding(self.graph, node)
            and not _is_quantizing(self.graph, node)
        )

    def _block_gradient(self, node: Node) -> None:
        self.blockers |= dict.fromkeys(self.downstream.intersection(node.outputs), node)

    def _record_exact(self, node: Node, symbols: Mapping[str, Symbol]) -> list[Tensor]:
        arguments = node.arguments(symbols)
        return jax.tree.leaves(symbols[node.reads[0]].record(node.operator, arguments))

    def _relax_node(self, node: Node, symbols: Mapping[str, Symbol], dtype: np.dtype) -> Any:
        """Record the node and its surrogate, and return the results for the node's readers."""
        exact = self._record_exact(node, symbols)
        if (relaxed := self._apply_rule(node, symbols, dtype)) is None:
            self._block_gradient(node)
            for name, x in zip(node.outputs, exact, strict=True):
                if not is_float(x.dtype):
                    self.surrogates[name] = ops.cast(x, dtype=F32)
            return exact
        is_quantized = not is_float(dtype) or bit_width(dtype) <= 8
        is_narrow_copy = _preserves_unit(node) and not _is_wide_float(dtype)
        if is_quantized or is_narrow_copy or node.output in self.lsb_tensors:
            self.surrogates[node.output] = ops.straight_through(exact[0], relaxed)
        if not is_float(dtype):
            return exact
        relaxed = relaxed if relaxed.dtype == dtype else ops.cast(relaxed, dtype=dtype)
        return [ops.straight_through(exact[0], relaxed)]

    def _apply_rule(self, node: Node, symbols: Mapping[str, Symbol], dtype: np.dtype) -> Any:
        def get_float_operand(name: str) -> Tensor:
            x = self.surrogates.get(name, symbols[name])
            return x if _is_wide_float(x.dtype) else _as_float32(x)

        name, arguments = node.operator.name, node.arguments(symbols)
        if node.outputs[1:] or any(
            node.inputs.get(x) in self.differentiable for x in _FIXED_OPERANDS
        ):
            return None
        for operand in [x for x in node.inputs if x not in _INDEX_OPERANDS | _FIXED_OPERANDS]:
            arguments[operand] = jax.tree.map(get_float_operand, node.inputs[operand])
        if name == "lookup":
            return _relax_lookup(node, arguments, dtype, symbols[str(node.inputs["x"])])
        if node in self.quantizers and _is_cast_to_integer(self.graph, node):
            return _saturate(arguments["x"], dtype)
        if name == "round_whole" and node not in self.quantizers:
            return _call_on_floats(node, arguments, dtype)
        takes_floats = all(is_float(symbols[x].dtype) for x in node.reads) and is_float(dtype)
        is_generic = takes_floats or node.operator.category == "movement"
        rule = _RULES.get(name, _call_on_floats if is_generic else None)
        return None if rule is None else rule(node, arguments, dtype)


def add_surrogates(
    graph: Graph, sources: Sequence[str], wrt: Sequence[str]
) -> tuple[Graph, dict[str, str]]:
    """Return ``graph`` with surrogates for what descends from ``sources``, and their names.

    The outputs keep their values. It raises if a gradient for ``wrt`` would be silently lost.
    """
    state = _SurrogateBuilder(graph, sources, wrt)
    builder, symbols = rebuild_graph(graph, state.rewrite_node)
    floats = [name for name in graph.outputs if is_float(graph.tensors[name].dtype)]
    for blocker in (state.blockers[name] for name in floats if name in state.blockers):
        raise JaxrefError(
            f"{blocker.source}: no gradient passes through {blocker.operator.name} of quantized"
            " values"
        )
    if not floats and state.surrogates.keys() & state.downstream & set(graph.outputs):
        raise JaxrefError(
            f"the outputs {list(graph.outputs)} are integers, which carry no gradient; dequantize"
            " them in the model"
        )
    names = {
        name: create_unique_name(f"{name}.surrogate", graph.tensors)
        for name in state.surrogates
        if name not in graph.hidden
    }
    for name, surrogate_name in names.items():
        builder.name(state.surrogates[name], surrogate_name)
    outputs = [symbols[name] for name in graph.outputs]
    result = builder.finish(outputs, name=graph.name, format=graph.format, allow=graph.allow)
    return replace(result, hidden=result.hidden.union(names.values())), names
