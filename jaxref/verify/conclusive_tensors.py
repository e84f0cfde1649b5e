"""Finding a few intermediate tensors with which an inconclusive check has a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxref.runtime.batch import Batch
from jaxref.runtime.node_executor import NodeExecutor
from jaxref.verify.actual_tensors import get_actual_key
from jaxref.verify.checker import NO_NUMBERS, Checker
from jaxref.verify.regions import Region
from jaxref.verify.results import Result

_CUT_COUNTS = (1, 3, 7, 15)
# A trial holds every tensor of the regions, so larger ones get none.
_MAX_TRIAL_ELEMENTS = 1 << 26


def find_conclusive_tensors(checker: Checker, batch: Batch, result: Result) -> tuple[str, ...]:
    """Return the first set of tensors that makes a trial on one sample conclusive, if any does."""
    graph = replace(checker.graph, requirements=())
    regions = [
        Region(graph, x.name, checker.known)
        for x in result.tensors.values()
        if x.verdict == "inconclusive" and x.reason != "unpredictable"
        if NO_NUMBERS not in str(x.reason)
    ]
    if not regions:
        return ()
    candidates = list(_list_candidates(regions))
    nodes = {node for region in regions for node in region.nodes}
    if sum(graph.tensors[node.outputs[0]].size for node in nodes) > _MAX_TRIAL_ELEMENTS:
        return candidates[-1] if candidates else ()
    statistics = result.tensors[regions[0].name].statistics
    widths = statistics["spread_ratio"] + statistics["bound_squares"]
    inputs = batch.get_sample(int(widths.argmax())).select_arrays(graph.inputs)
    executor, failed_names = NodeExecutor(inputs), [region.name for region in regions]
    # A cut narrows bounds, but seldom isolates the one operator that leaves none.
    for candidate in candidates[-1:] if np.isinf(statistics["bound_squares"]).any() else candidates:
        names = [*checker.checked_names, *candidate]
        ideal = executor.run(graph, names)
        trial = Batch(
            {**inputs.arrays, **{get_actual_key(x): np.array(ideal[x][0]) for x in names}}
        )
        # An ideal device would pass the tight bounds, however wide the others are.
        tensors = Checker(graph, names, None, uses_tight_bounds=False).check_batch(trial).tensors
        if all(tensors[name].verdict != "inconclusive" for name in (*failed_names, *candidate)):
            return candidate
    return ()


def _list_candidates(regions: Sequence[Region]) -> Iterator[tuple[str, ...]]:
    """Yield ever larger sets of tensors, up to all that have names."""
    graph, known_names = regions[0].graph, regions[0].known_names
    upstream = {x for region in regions for node in region.nodes for x in node.outputs}
    upstream &= graph.varying
    named = [x for x in graph.computed if x in upstream and x not in known_names]
    cuts = ({x for r in regions for x in r.list_cut_tensors(count)} for count in _CUT_COUNTS)
    sets = (tuple(name for name in named if name in cut) for cut in (*cuts, named))
    yield from filter(None, dict.fromkeys(sets))
