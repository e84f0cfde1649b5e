"""From a JAX function to a jaxpr, and from that to a graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.jaxpr.lowering import Lowering
from jaxref.formats.jaxpr.operator_calls import intercept_operator_calls
from jaxref.graph import Graph
from jaxref.ops.core.rounding import F64
from jaxref.ops.core.settings import use_default_tracing
from jaxref.passes.recognition import recognize_operators
from jaxref.tensors import TensorSpec, is_float

BackwardTracer = Callable[[Sequence[str] | None], Graph]


@use_default_tracing()
def trace_jax_function(
    function: Callable[..., Mapping[str, Any]],
    specs: Sequence[TensorSpec],
    name: str,
    weak_inputs: Collection[str] = (),
) -> tuple[Graph, BackwardTracer | None]:
    """Return the graph of ``function``, which returns its results by name.

    If it has a custom derivative, differentiating that graph would be wrong. The second result
    then builds the backward graph, for the inputs that it is given. The inputs that are named in
    ``weak_inputs`` have JAX's ``weak_type``.
    """
    output_names: list[str] = []

    def list_results(*tensors: Any) -> list[Any]:
        results = function(*tensors)
        output_names[:] = results
        return list(results.values())

    with intercept_operator_calls():
        jaxpr = jax.make_jaxpr(list_results)(*list_abstract_values(specs, weak_inputs))
    lowering = Lowering()
    graph = lowering.build_graph(jaxpr, specs, output_names, name)
    if not lowering.has_custom_derivative:
        return graph, None
    # The caller may overwrite closed-over arrays before it differentiates.
    constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in jaxpr.consts]
    jaxpr = ClosedJaxpr(jaxpr.jaxpr, constants)
    return graph, partial(_trace_backward, jaxpr, graph, jax.dtypes.canonicalize_dtype(F64) == F64)


def list_abstract_values(
    specs: Sequence[TensorSpec], weak_inputs: Collection[str]
) -> list[jax.ShapeDtypeStruct]:
    """Return the types that JAX gives to arguments like ``specs``."""
    return [
        jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype), weak_type=x.name in weak_inputs
        )
        for x in specs
    ]


def _trace_backward(
    jaxpr: ClosedJaxpr, graph: Graph, has_64_bits: bool, wrt: Sequence[str] | None
) -> Graph:
    """Return the graph of ``jax.vjp``, with the interface of ``build_backward_graph``."""
    float_inputs, float_outputs = (
        [name for name in names if is_float(graph.tensors[name].dtype)]
        for names in (graph.inputs, graph.outputs)
    )
    names = float_inputs if wrt is None else list(wrt)
    if not names or not set(names) <= set(float_inputs):
        raise UnsupportedError(
            f"cannot differentiate for {names}: a function with a custom derivative or a 16-bit"
            f" sigmoid is differentiated only for its float inputs, {float_inputs}"
        )
    if not float_outputs:
        raise JaxrefError(f"none of the outputs {list(graph.outputs)} is a float, with a gradient")

    def compute_gradients(*tensors: Any) -> dict[str, Any]:
        inputs = dict(zip(graph.inputs, tensors, strict=False))

        def compute_outputs(*primals: Any) -> list[Any]:
            results = jaxpr_as_fun(jaxpr)(
                *(inputs | dict(zip(names, primals, strict=True))).values()
            )
            return [x for x in results if is_float(x.dtype)]

        apply_vjp = jax.vjp(compute_outputs, *map(inputs.get, names))[1]
        gradients = apply_vjp(list(tensors[len(inputs) :]))
        return {f"grad_{name}": x for name, x in zip(names, gradients, strict=True)}

    specs = [graph.tensors[name] for name in graph.inputs]
    specs += [replace(graph.tensors[name], name=f"grad_{name}") for name in float_outputs]
    with jax.enable_x64(has_64_bits):
        backward = trace_jax_function(compute_gradients, specs, f"{graph.name} backward")[0]
    return recognize_operators(backward)
