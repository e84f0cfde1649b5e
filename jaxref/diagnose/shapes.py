"""Identifying the cause of a shape mismatch."""

import itertools
from collections.abc import Mapping

import numpy as np

from jaxref.diagnose.candidates import list_fault_candidates
from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.passes.rewriting import extract_subgraph
from jaxref.runtime.batch import Batch
from jaxref.verify.actual_tensors import add_actual_tensors
from jaxref.verify.checker import Checker

_MAX_AXIS_ORDERS = 24


def explain_shape(graph: Graph, inputs: Batch, actual: Mapping[str, np.ndarray]) -> str | None:
    """Name the variant or axis order, if any, that explains the first shape mismatch."""
    leading = 0 if inputs.samples is None else 1
    for name in graph.computed:
        spec = graph.tensors[name]
        if name not in actual or spec.shape in (actual[name].shape, actual[name].shape[1:]):
            continue
        values, part = actual[name], extract_subgraph(graph, [name], ())
        shape = values.shape[leading:]
        if sorted(shape) == sorted(spec.shape) and spec.rank <= 6:
            orders = [
                o
                for o in itertools.permutations(range(spec.rank))
                if tuple(shape[i] for i in o) == spec.shape
            ]
            checker = Checker(part, [name], None)
            for order in orders[:_MAX_AXIS_ORDERS]:
                if _passes_check(
                    checker,
                    inputs,
                    values.transpose(*range(leading), *(i + leading for i in order)),
                ):
                    return f"output_layout: it passes when transposed to the order {list(order)}"
        for candidate, faulty in list_fault_candidates(part, ["last_window"]):
            if faulty.tensors[name].shape == shape and _passes_check(
                Checker(faulty, [name], None), inputs, values
            ):
                return (
                    f"{candidate.variant_id} at {candidate.sources[0]}: {candidate.variant.summary}"
                )
        return None
    return None


def _passes_check(checker: Checker, inputs: Batch, values: np.ndarray) -> bool:
    try:
        actual_tensors = add_actual_tensors(
            checker.graph, inputs, {checker.checked_names[0]: values}
        )
    except JaxrefError:
        return False
    return checker.check_batch(actual_tensors).verdict == "pass"
