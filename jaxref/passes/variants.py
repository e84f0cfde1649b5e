"""Applying catalogued variants to the nodes of a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph.builder import Symbol, as_symbol
from jaxref.graph.structure import Graph, Node
from jaxref.ops.catalogue import Call, parse_variant
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import translate_jax_errors
from jaxref.ops.core.record import Variant
from jaxref.ops.core.rounding import F32, Tensor
from jaxref.passes.patterns import find_factor_dtypes
from jaxref.passes.rewriting import rewrite_graph
from jaxref.tensors import expand_layout, is_integer


def is_applicable(variant: Variant, node: Node) -> bool:
    """Tell whether a variant can rewrite a node. One of any operator needs a single result."""
    return node.operator.name in variant.operators or (
        not variant.operators and len(node.outputs) == 1
    )


def apply_variants(
    graph: Graph, select_variants: Callable[[Node], Sequence[str]]
) -> tuple[Graph, list[tuple[Node, str]]]:
    """Apply the variants that ``select_variants`` names for each node, and list those applied."""
    applied: list[tuple[Node, str]] = []

    def rewrite_node(node: Node, symbols: Mapping[str, Symbol]) -> Any:
        variant_ids = [
            each for each in select_variants(node) if is_applicable(parse_variant(each)[0], node)
        ]
        if not variant_ids:
            return None
        arguments: Arguments = node.arguments(symbols)
        convert_sums: Callable[[Symbol], Symbol] | None = None
        if any(parse_variant(each)[0].needs_quantized_operands for each in variant_ids):
            arguments, convert_sums = _restate_on_quantized(graph, node, symbols) or (
                arguments,
                convert_sums,
            )
        elif any(parse_variant(each)[0].is_hardware for each in variant_ids):
            arguments = _restate_on_stored_types(graph, node, symbols)
        builder, earlier_count = next(iter(symbols.values())).builder, len(applied)

        def record_call(depth: int, arguments: Arguments) -> Tensor:
            plain = builder.record(node.operator, node.operator.bind((), arguments))
            if depth == len(variant_ids):
                return plain
            variant, form = parse_variant(variant_ids[depth])
            first = jax.tree.leaves(plain)[0]
            call = Call(
                node.operator.name,
                arguments,
                first.shape,
                first.dtype,
                partial(record_call, depth + 1),
            )
            with add_error_context(f"variant {variant.name}"), translate_jax_errors():
                result = variant.rewrite(call, form)
                if result is not None and not _are_symbols(result, len(node.outputs)):
                    raise JaxrefError(f"must return {len(node.outputs)} result(s) of jaxref.ops")
            if result is None:
                return call()
            applied.append((node, variant_ids[depth]))
            return result

        result = record_call(0, arguments)
        if len(applied) == earlier_count:
            return None
        return result if convert_sums is None else convert_sums(as_symbol(result))

    result = rewrite_graph(graph, rewrite_node)
    allow = graph.allow
    for _, variant_id in applied:
        allow = replace(allow, **parse_variant(variant_id)[0].allow)
    return replace(result, allow=allow), applied


def _are_symbols(results: Any, count: int) -> bool:
    leaves = jax.tree.leaves(results)
    return len(leaves) == count and all(isinstance(leaf, Symbol) for leaf in leaves)


def _restate_on_stored_types(graph: Graph, node: Node, symbols: Mapping[str, Symbol]) -> Arguments:
    """Restate a product on its factors as they were before any widening to float32."""
    arguments, operands = node.arguments(symbols), node.operator.operands[:2]
    for name, dtype in zip(operands, find_factor_dtypes(graph, node.reads[:2]), strict=True):
        if dtype != arguments[name].dtype:
            arguments[name] = ops.cast(arguments[name], dtype=dtype)
            arguments["dtype"] = graph.tensors[node.output].dtype
    return arguments


def _restate_on_quantized(
    graph: Graph, node: Node, symbols: Mapping[str, Symbol]
) -> tuple[Arguments, Callable[[Symbol], Symbol]] | None:
    """Restate a convolution or matmul of dequantized tensors on integers, as backends fuse it.

    Return the integer call's arguments, and the function that turns its sums into the real result.
    """
    names, spec = node.operator.operands[:2], graph.tensors[node.output]
    producers = [graph.producers.get(str(node.inputs.get(name))) for name in names]
    dequantized = [
        producer.arguments(symbols)
        for producer in producers
        if producer and producer.operator.name == "dequantize"
    ]
    if len(dequantized) < 2 or not all(
        is_integer(side["x"].dtype) and side["group"] is None for side in dequantized
    ):
        return None
    arguments, (data, weights) = node.arguments(symbols), dequantized
    if node.operator.name == "matmul":
        channel, weight_axis = spec.rank - 1, weights["x"].ndim - 1 - arguments["transpose_b"]
    else:
        channel = expand_layout(arguments["data_format"], spec.rank).index("C")
        weight_axis = expand_layout(arguments["weights_format"], spec.rank).index("O")
    if _count_elements(data["scale"]) > 1 or (
        _count_elements(weights["scale"]) > 1
        and (
            weights["axis"] % weights["x"].ndim != weight_axis
            or _count_elements(weights["scale"]) != spec.shape[channel]
        )
    ):
        return None
    integer = {**arguments, "bias": None, "accumulator": None, "dtype": None}
    for name, side in zip(names, dequantized, strict=True):
        zero = side["zero_point"]
        zero = ops.cast(zero, dtype="int32") if isinstance(zero, Symbol) else int(zero)
        integer |= {name: side["x"], f"{name}_zero_point": zero}

    def convert_sums(sums: Symbol) -> Symbol:
        # Backends round the product of the scales once, and every element shares that error.
        # Two plain numbers would be multiplied at once, and leave no node that has that error.
        scale = data["scale"]
        scale = scale if isinstance(scale, Symbol) else sums.builder.add_constant(np.float32(scale))
        scale = ops.multiply(weights["scale"], scale)
        y = ops.dequantize(sums, scale, axis=channel, dtype=F32)
        if (bias := arguments["bias"]) is not None:
            y = ops.add(y, ops.reshape(bias, shape=[*bias.shape, *[1] * (spec.rank - channel - 1)]))
        return as_symbol(ops.cast(y, dtype=spec.dtype))

    return integer, convert_sums


def _count_elements(operand: Any) -> int:
    return int(np.prod(np.shape(operand)))
