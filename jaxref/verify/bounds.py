"""Propagating the float64 reference and its error bound through a graph, by operator rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxref.graph import Graph, Node
from jaxref.graph.interpreter import (
    evaluate_node,
    get_reference_arguments,
    interpret_graph,
    widen_to_float64,
)
from jaxref.graph.subgraph import NestedGraph
from jaxref.ops.core.rounding import F64, get_spacing, round_to
from jaxref.ops.core.summation import SummationOrder, TensorCoreOrder, use_summation_order
from jaxref.ops.core.tensor_cores import TensorCore
from jaxref.ops.error_bounds.model import (
    Allowances,
    BoundedValues,
    ErrorBound,
    ErrorContext,
    Subgraph,
    apply_error_rule,
    combine_errors,
    get_flush_error,
)
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.ops.error_bounds.truncation import find_conforming_units
from jaxref.passes.patterns import (
    find_factor_dtypes,
    find_rearranged_copy,
    get_subnormal_spacing,
)
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.tensors import is_float
from jaxref.tensors.dtypes import get_element_type, get_overflow_threshold
from jaxref.verify.attribute_errors import (
    compute_argument_error,
    compute_constant_error,
    find_biased_tensors,
)

Operands: TypeAlias = Sequence[tuple[Any, ErrorBound | None]]
"""The value and error of each tensor that a node reads."""

Outcome: TypeAlias = tuple[Any, ErrorBound | None, ErrorBound | None]
"""A tensor's reference value, its error, and the error that its readers inherit."""

ActualResults: TypeAlias = Sequence[jax.Array | None] | None
Step: TypeAlias = Callable[[Graph, Node, bool, Operands, ActualResults], list[Outcome]]


class BoundedReference(NamedTuple):
    """A tensor's reference value. The other fields are None if it must match exactly."""

    value: Any
    bound: Any = None
    variance: Any = None
    independent_error_count: Any = None
    """The number of independent roundings behind the tensor."""
    step: Any = None
    """The size of 1 LSB, where the values are quantized."""
    error_sign: Any = None
    """1 or -1 where a value can differ by 1 LSB only upwards or only downwards, else 0."""
    drift: Any = None
    """The largest systematic shift, with its sign. ``bound`` includes it on that side only."""


export.register_namedtuple_serialization(BoundedReference, serialized_name="jaxref.Estimate")


def propagate_bounds(
    graph: Graph,
    input_values: Mapping[str, Any],
    output_names: Sequence[str],
    bounded_names: Sequence[str],
    step: Step | None = None,
    input_errors: Mapping[str, ErrorBound | None] | None = None,
) -> dict[str, BoundedReference]:
    """Return the references of ``output_names``, with error bounds for ``bounded_names``.

    A computed tensor in ``input_values`` gets a reference like any other, but later nodes read the
    supplied values. ``input_errors`` has the errors of some of those, and ``step`` replaces
    ``estimate_node``.
    """
    outcomes = _interpret_with_errors(
        graph, input_values, input_errors or {}, output_names, bounded_names, step or estimate_node
    )
    return {
        name: BoundedReference(value, **({} if error is None else vars(error)))
        if name in graph.producers
        else BoundedReference(jnp.asarray(widen_to_float64(value)))
        for name, (value, error, _) in outcomes.items()
    }


def _interpret_with_errors(
    graph: Graph,
    input_values: Mapping[str, Any],
    input_errors: Mapping[str, ErrorBound | None],
    output_names: Sequence[str],
    bounded_names: Sequence[str],
    step: Step,
) -> dict[str, Outcome]:
    nodes = graph.list_required_nodes(output_names, input_values)
    with_rule = set(graph.list_required_nodes(bounded_names, input_values))
    biased = find_biased_tensors(graph, nodes, input_values)

    def load_value(name: str, value: Any) -> Outcome:
        error = input_errors.get(name) or get_initial_error(graph, name, value)
        return value, error, error

    def bound_node(node: Node, reads: Mapping[str, Outcome]) -> list[Outcome]:
        operands = [(reads[name][0], reads[name][2]) for name in node.reads]
        # On exact operands, only a selection among equal values, or its gradient, has a choice.
        has_choice = node.operator.category in ("selection", "other") or any(x for _, x in operands)
        actual = None
        if node.operator.reads_actual and has_choice:
            actual = [_find_actual(graph, nodes, name, input_values) for name in node.outputs]
        outcomes = step(graph, node, node in with_rule, operands, actual)
        return [
            (value, error and replace(error, independent_error_count=1), inherited)
            if name in biased
            else (value, error, inherited)
            for name, (value, error, inherited) in zip(node.outputs, outcomes, strict=True)
        ]

    return interpret_graph(graph, input_values, bound_node, output_names, load_value)


def get_initial_error(graph: Graph, name: str, value: Any) -> ErrorBound | None:
    """Return the error with which nodes read an input, a constant or a tensor of the device."""
    error = compute_constant_error(graph, name) or _get_input_flush_error(graph, name, value)
    dtype = graph.tensors[name].dtype
    is_computed_output = name in graph.outputs and name in graph.producers
    if is_computed_output and is_float(dtype) and dtype.itemsize > 1:
        # A fused kernel stores an output, and goes on from the value before its rounding.
        spacing = get_spacing(as_float64(widen_to_float64(value)), dtype)
        return combine_errors(error, ErrorBound(jnp.square(spacing) / 12, spacing / 2))
    return error


def _bound_subgraph(allow: Allowances, subgraph: Subgraph, inputs: BoundedValues) -> BoundedValues:
    assert isinstance(subgraph, NestedGraph)
    graph = replace(subgraph.graph, allow=allow)
    values, errors = (dict(zip(graph.inputs, x, strict=True)) for x in zip(*inputs, strict=True))
    outcomes = _interpret_with_errors(
        graph, values, errors, graph.outputs, graph.outputs, estimate_node
    )
    return [(widen_to_float64(outcomes[name][0]), outcomes[name][2]) for name in graph.outputs]


def _find_actual(
    graph: Graph, nodes: Sequence[Node], name: str, input_values: Mapping[str, Any]
) -> jax.Array | None:
    """Return the device's values of a tensor, if ``input_values`` has them or a permutation."""
    if (found := find_rearranged_copy(graph, nodes, name, input_values)) is None:
        return None
    (copy, chain), spec = found, graph.tensors[name]
    actual = as_float64(widen_to_float64(input_values[copy]))
    if not chain:
        return actual
    indices = jnp.arange(spec.size).reshape(spec.shape)
    for node in chain:
        [indices] = evaluate_node(graph, node, {node.reads[0]: indices})
    return jnp.full(spec.size, np.nan).at[indices].set(actual).reshape(spec.shape)


def estimate_node(
    graph: Graph, node: Node, with_rule: bool, operands: Operands, actual: ActualResults
) -> list[Outcome]:
    """Return the ``Outcome`` of each of a node's results."""
    pairs = dict(zip(node.reads, operands, strict=True))
    values = {name: widen_to_float64(value) for name, (value, _) in pairs.items()}
    results = evaluate_node(graph, node, values, precise=True)
    if not with_rule:
        return [(result, None, None) for result in results]
    errors = node.operands({name: error for name, (_, error) in pairs.items()})
    context = ErrorContext(
        node.operator.function,
        node.operator.operands,
        node.operator.promotion,
        get_reference_arguments(graph, node, values),
        {operand: error for operand, error in errors.items() if _list_errors(error)},
        results,
        [graph.tensors[name].dtype for name in node.outputs],
        actual or [None] * len(results),
        _get_accumulator_type(graph, node),
        graph.allow,
        partial(_find_dtypes, graph, node),
        partial(_bound_subgraph, graph.allow),
    )
    if node.operator.select_reference is not None:
        context = replace(context, results=node.operator.select_reference(context))
    outcomes: list[Outcome] = []
    for index, error in enumerate(apply_error_rule(node.operator.error, context)):
        selected = context.select_result(index)
        error = _complete_error(
            selected, combine_errors(error, compute_argument_error(graph, node, selected))
        )
        outcomes.append(
            (
                selected.value,
                error,
                _get_inherited_error(graph, error, selected.value, selected.dtype),
            )
        )
    return outcomes


def get_bound_key(graph: Graph, node: Node) -> Any:
    """Return what a node's bound depends on, besides its call and its tensors' types."""
    # The factors of a product may have been widened from narrower types.
    return [find_factor_dtypes(graph, pair) for pair in combinations(node.reads[:3], 2)]


def estimate_compiled_node(
    compiler: NodeCompiler, graph: Graph, node: Node, with_rule: bool, *arguments: Any
) -> Any:
    """Call ``estimate_node`` as a compiled program."""
    function, key = partial(estimate_node, graph, node, with_rule), get_bound_key(graph, node)
    return compiler.call(function, graph, node, *arguments, key=(with_rule, key))


def find_node_units(graph: Graph, node: Node) -> tuple[TensorCore, ...]:
    """Return the tensor cores on which a conforming device may compute a node."""
    if node.operator.category != "contraction" or _get_accumulator_type(graph, node) == F64:
        return ()
    a_dtype, b_dtype = _find_dtypes(graph, node)
    return find_conforming_units(a_dtype, b_dtype, graph.allow)


def _find_dtypes(graph: Graph, node: Node, operands: Sequence[str] = ()) -> list[np.dtype]:
    """Return the types in which a kernel multiplies two operands, by default the first two."""
    names = [str(node.inputs[name]) for name in operands or node.operator.operands[:2]]
    return find_factor_dtypes(graph, names)


def replay_region(
    graph: Graph,
    input_values: Mapping[str, Any],
    output_names: Sequence[str],
    lanes: int,
    unit_index: int | None = None,
) -> dict[str, jax.Array]:
    """Compute tensors as a simple conforming kernel does: summing in order, rounding every result.

    ``unit_index`` selects one of each node's tensor cores, where it has any.
    """

    def replay_node(node: Node, operands: Mapping[str, Any]) -> list[Any]:
        order: SummationOrder | TensorCoreOrder
        order = SummationOrder(
            lanes,
            _select_least_precise(_get_accumulator_type(graph, node), graph.allow.accumulator),
        )
        if unit_index is not None and (units := find_node_units(graph, node)):
            unit = units[unit_index % len(units)]
            order = TensorCoreOrder(unit, _find_dtypes(graph, node), unit.needs_promotion)
        evaluate = partial(replay_region, lanes=lanes, unit_index=unit_index)
        nested = {
            name: NestedGraph(replace(x.graph, allow=graph.allow), evaluate)
            for name, x in node.attributes.items()
            if isinstance(x, NestedGraph)
        }
        node = replace(node, attributes={**node.attributes, **nested})
        with use_summation_order(order):
            results = evaluate_node(graph, node, operands, precise=True)
        dtypes = (graph.tensors[name].dtype for name in node.outputs)
        return list(map(widen_to_float64, map(round_to, results, dtypes)))

    return interpret_graph(
        graph, input_values, replay_node, output_names, lambda _, x: widen_to_float64(x)
    )


def _select_least_precise(declared: np.dtype, allowed: np.dtype | None) -> np.dtype:
    if allowed is None or not is_float(declared):
        return declared
    return max(declared, allowed, key=lambda dtype: get_element_type(dtype).epsilon)


def _get_accumulator_type(graph: Graph, node: Node) -> np.dtype:
    return node.operator.accumulator(node.arguments(graph.tensors))


def _get_input_flush_error(graph: Graph, name: str, value: Any) -> ErrorBound | None:
    dtype = graph.tensors[name].dtype
    if not (graph.allow.flush_subnormals and is_float(dtype) and get_element_type(dtype).bits > 8):
        return None
    if name in graph.constants:
        magnitudes = np.abs(graph.constants[name].astype(F64))
        if not ((magnitudes > 0) & (magnitudes < get_element_type(dtype).smallest_normal)).any():
            return None
    return get_flush_error(widen_to_float64(value), dtype)


def _list_errors(errors: Any) -> list[ErrorBound]:
    return jax.tree.leaves(errors, is_leaf=lambda x: isinstance(x, ErrorBound))


def _complete_error(context: ErrorContext, error: ErrorBound | None) -> ErrorBound | None:
    """Add the errors that a rule did not consult, and remove those of exact NaN and infinity."""
    inherited, value = context.errors, context.value
    for operand in inherited.keys() - context.consulted:
        # The rule cannot propagate an error in this operand, so any error there leaves no bound.
        is_inexact = jnp.array([jnp.any(x.bound > 0) for x in _list_errors(inherited[operand])])
        error = combine_errors(error, ErrorBound.within(jnp.where(is_inexact.any(), np.inf, 0.0)))
    if error is None:
        return None
    error_counts = [error.independent_error_count, value.size]
    error_counts += [each.independent_error_count for each in _list_errors(dict(inherited))]
    is_exact_non_finite = ~jnp.isfinite(value) & ((error.bound != np.inf) | (not inherited))

    def mask_non_finite(part: jax.Array) -> jax.Array:
        return jnp.where(is_exact_non_finite, 0, jnp.where(part < np.inf, part, np.inf))

    min_error_count = min(count for count in error_counts if count is not None)
    drift = None if error.drift is None else jnp.where(error.bound < np.inf, error.drift, 0)
    variance, bound = mask_non_finite(error.variance), mask_non_finite(error.bound)
    return replace(
        error, variance=variance, bound=bound, independent_error_count=min_error_count, drift=drift
    )


def _get_inherited_error(
    graph: Graph, error: ErrorBound | None, value: jax.Array, dtype: np.dtype
) -> ErrorBound | None:
    """A value that overflows its type is infinite if it is stored, but finite if it is fused."""
    if error is None or not is_float(dtype):
        return error
    error = error.make_symmetric()
    if spacing := get_subnormal_spacing(graph, dtype):
        is_coarser = (get_spacing(value, dtype) < spacing) & (error.bound > 0)
        radius = jnp.where(is_coarser, spacing / 2, 0)
        error = replace(error, variance=error.variance + radius**2 / 3, bound=error.bound + radius)
    overflows = jnp.isfinite(value) & (jnp.abs(value) >= get_overflow_threshold(dtype))
    variance, bound = (jnp.where(overflows, np.inf, part) for part in (error.variance, error.bound))
    return replace(error, variance=variance, bound=bound)
