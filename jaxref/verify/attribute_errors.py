"""The error that follows from a graph's values that are known to six significant digits only."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.graph import Graph, Node
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    combine_errors,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.tensors import bit_width, is_float

# Sums treat their terms' errors as independent, but all terms share an attribute's error. With this
# standard deviation, as a fraction of the bound, a sum's bound covers two worst-case factors: up
# to a coherence of 9 they shift it by 2 * 3 radii, and the bound is 7 * sqrt(2) * 0.75 = 7.4 radii.
_DEVIATION = 0.75
# epsilon rarely moves a result measurably, so norms keep the test for bias. A deviation this wide
# passes that test where it does: its mean score is 1 / 3.5 = 0.29.
_EPSILON_DEVIATION = 3.5


def compute_radius(values: Any) -> np.ndarray:
    """Return how far a float32 that prints as each of ``values`` may be from it.

    >>> compute_radius(np.float32([0.01, 250.5])).round(8).tolist()
    [5e-08, 0.00050763]
    """
    magnitudes = np.abs(np.asarray(values, np.float64))
    magnitudes = np.where(np.isfinite(magnitudes), magnitudes, 0)
    with np.errstate(divide="ignore"):
        # The float32 nearest to a power of ten may lie just below it.
        exponents = np.floor(np.log10(magnitudes * (1 + 2.0**-23)))
        # Printing errs by half of the sixth digit.
        # Parsing the six digits rounded them to float32 again.
        return 5 * 10 ** (exponents - 6) + 2 ** (np.floor(np.log2(magnitudes)) - 24)


def compute_constant_error(graph: Graph, name: str) -> ErrorBound | None:
    """Return the error of a constant that holds an inexact attribute, or else None."""
    if not _is_inexact_constant(graph, name):
        return None
    radius = jnp.asarray(compute_radius(graph.constants[name]))
    return ErrorBound(jnp.square(_DEVIATION * radius), radius)


def compute_argument_error(graph: Graph, node: Node, context: ErrorContext) -> ErrorBound | None:
    """Return how far the result moves when each inexact scalar argument moves by its radius."""
    errors = []
    for name, index in _find_inexact_arguments(graph, node):
        leaves, structure = jax.tree.flatten(context[name])
        nominal, bound = leaves[index], jnp.zeros(context.value.shape)
        for sign in (-1, 1):
            leaves[index] = nominal + sign * float(compute_radius(nominal))
            perturbed = context.apply(**{name: jax.tree.unflatten(structure, leaves)})
            change = as_float64(perturbed) - as_float64(context.value)
            bound = jnp.fmax(bound, jnp.abs(change))
        if not is_float(context.dtype):
            # An operand that equals the printed threshold was clamped to it, and so confirms it.
            for operand in node.inputs:
                bound = jnp.where(context[operand] == nominal, 0, bound)
        deviation = _EPSILON_DEVIATION if name == "epsilon" else _DEVIATION
        errors.append(ErrorBound(jnp.square(deviation * bound), bound))
    error = combine_errors(*errors)
    return error if error is None or is_float(context.dtype) else round_error_to_lsb(error)


def find_biased_tensors(
    graph: Graph, nodes: Sequence[Node], boundary_names: Collection[str]
) -> set[str]:
    """Return the results of ``nodes`` in which an inexact attribute may cause a measurable bias.

    All elements share that error, so it is no evidence of a fault. The rounding to a type of fewer
    than 32 bits is far larger, and hides it.
    """
    affected: set[str] = set()
    for node in nodes if graph.allow.six_digit_values else ():
        if any(name != "epsilon" for name, _ in _find_inexact_arguments(graph, node)) or any(
            (name in affected and name not in boundary_names) or _is_inexact_constant(graph, name)
            for name in node.reads
        ):
            affected.update(node.outputs)
    return {name for name in affected if bit_width(graph.tensors[name].dtype) >= 32}


def _is_inexact_constant(graph: Graph, name: str) -> bool:
    inexact, values = graph.allow.six_digit_values, graph.constants.get(name)
    if not inexact or values is None or values.dtype != np.float32:
        return False
    return tuple(np.unique(values).tolist()) in inexact


def _find_inexact_arguments(graph: Graph, node: Node) -> Iterator[tuple[str, int]]:
    """Yield each argument's name and the index of its leaf: a backward operator nests them."""
    for name, argument in node.attributes.items() if graph.allow.six_digit_values else ():
        for index, leaf in enumerate(jax.tree.leaves(argument)):
            if isinstance(leaf, float) and (leaf,) in graph.allow.six_digit_values:
                yield name, index
