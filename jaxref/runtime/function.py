"""A graph as a pure function, for the user's own ``jit``, ``vmap`` and ``grad``."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph import Graph, Node
from jaxref.graph.interpreter import create_requirement_error, evaluate_graph, interpret_graph
from jaxref.ops.core.arguments import convert_array, copy_array
from jaxref.ops.core.rounding import F32, F64, require_available
from jaxref.ops.core.settings import isolate_settings, use_default_tracing
from jaxref.ops.core.validation import is_traced, reject_truncation
from jaxref.passes.straight_through import add_surrogates, has_quantized_path
from jaxref.runtime.batch import convert_input
from jaxref.tensors import TensorSpec, is_float


def as_function(graph: Graph) -> Callable[..., Any]:
    """Return the function from the inputs, by position or by name, to the output or outputs."""
    evaluate = (
        _make_straight_through_evaluator(graph)
        if has_quantized_path(graph)
        else functools.partial(_evaluate_outputs, graph)
    )

    @use_default_tracing()
    def function(*args: Any, **kwargs: Any) -> Any:
        input_values = name_arguments(graph.name, graph.inputs, args, kwargs)
        for name in graph.inputs:
            spec = graph.tensors[name]
            value = input_values[name] = _convert_input(input_values[name], spec)
            if (value.shape, value.dtype) != (spec.shape, spec.dtype):
                actual_type = f"{value.dtype.name}{list(value.shape)}"
                raise JaxrefError(f"input {name!r} is {actual_type}, but the model has {spec}")
        if is_traced(input_values):
            for constant in graph.constants.values():
                reject_truncation(constant)
            results = evaluate(input_values)
        else:
            results = _run_eagerly(graph, input_values)
        return results[0] if len(results) == 1 else tuple(results)

    return function


def name_arguments(
    model_name: str, input_names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call by name. There must be one for each of ``input_names``."""
    input_values = {**dict(zip(input_names, args, strict=False)), **kwargs}
    if len(args) + len(kwargs) != len(input_names) or set(input_values) != set(input_names):
        raise JaxrefError(f"{model_name} takes the inputs {list(input_names)}")
    return input_values


def _evaluate_outputs(graph: Graph, inputs: Mapping[str, Any]) -> list[jax.Array]:
    values = evaluate_graph(graph, inputs, graph.outputs)
    return [
        jnp.asarray(values[x], require_available(graph.tensors[x].dtype)) for x in graph.outputs
    ]


def _make_straight_through_evaluator(graph: Graph) -> Callable[..., list[jax.Array]]:
    """Return ``_evaluate_outputs`` of ``graph``, which adds surrogates only if differentiated."""

    @functools.cache
    def get_surrogate_graph(sources: tuple[str, ...], wrt: tuple[str, ...]) -> Graph:
        return add_surrogates(graph, sources, wrt)[0]

    def evaluate(inputs: Mapping[str, Any]) -> list[jax.Array]:
        traced = {name: x for name, x in inputs.items() if is_traced(x)}
        concrete = {name: x for name, x in inputs.items() if name not in traced}
        # An outer transformation may differentiate for any of these.
        sources = tuple(name for name in traced if is_float(graph.tensors[name].dtype))

        @use_default_tracing()
        def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            perturbed = {x: tangents[0][x] for x in sources}
            perturbed = {x: t for x, t in perturbed.items() if not isinstance(t, SymbolicZero)}
            with jax.core.eval_context():
                relaxed = get_surrogate_graph(sources, tuple(perturbed))
            return jax.jvp(
                lambda varied: _evaluate_outputs(relaxed, concrete | primals[0] | varied),
                [{name: primals[0][name] for name in perturbed}],
                [perturbed],
            )

        function = jax.custom_jvp(lambda values: _evaluate_outputs(graph, concrete | values))
        function.defjvp(compute_jvp, symbolic_zeros=True)
        return function(traced)

    return evaluate


def _convert_input(value: Any, spec: TensorSpec) -> Any:
    """Return an input as an array that the caller cannot change."""
    with add_error_context(f"input {spec.name!r}"):
        if is_traced(value):
            require_available(spec.dtype)
            return jnp.asarray(value)
        values = convert_array(value, spec.name)
    if (values.dtype, spec.dtype) == (F64, F32):
        # jax.jit rounds such an argument too.
        values = values.astype(F32)
    elif values.dtype != spec.dtype:
        values = convert_input(spec, values if hasattr(value, "dtype") else value)
    return copy_array(values)


def _run_eagerly(graph: Graph, inputs: Mapping[str, Any]) -> list[jax.Array]:
    """Return the outputs, computed node by node as calls of ``jaxref.ops`` on arrays are."""

    def execute_node(node: Node, operands: Mapping[str, Any]) -> list[Any]:
        with add_error_context(node.source):
            return jax.tree.leaves(node.operator.execute(node.arguments(operands)))

    names = [*graph.outputs, *(rule.tensor for rule in graph.requirements)]
    values = interpret_graph(graph, inputs, execute_node, names)
    for rule in graph.requirements:
        if not np.asarray(values[rule.tensor]).all():
            raise create_requirement_error(rule, None)
    with isolate_settings():
        return [jnp.asarray(values[name]) for name in graph.outputs]
