"""The structure of a region: the nodes between a checked tensor and the tensors that are given."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxref.graph import Graph, Node
from jaxref.runtime.policy import is_too_deep_for_bounds
from jaxref.tensors import is_float

SUMMING_CATEGORIES = ("contraction", "reduction", "normalization")

# Past this many contractions in series, propagated bounds are far wider than real errors.
_MAX_BOUNDED_DEPTH = 15
# From this many quantizers in series, one flipped tie reaches most of the later values.
_MIN_CHAIN_LENGTH = 4
# Error rules are applied to at most this many nodes in series after a simulated tensor.
_MAX_TAIL_LENGTH = 12
# The elements of intermediate tensors whose references are in memory at one time.
_MAX_GROUP_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Region:
    """The nodes that compute the tensor ``name`` from the inputs and ``known_names``."""

    graph: Graph
    name: str
    known_names: Collection[str]

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes, in execution order."""
        return self.graph.list_required_nodes([self.name], self.known_names)

    @cached_property
    def is_deep(self) -> bool:
        """Whether the simulation checks the tensor, with no bounds propagated first."""
        depths = self._count_in_series(lambda node: node.operator.category == "contraction")
        if depths.get(self.name, 0) <= _MAX_BOUNDED_DEPTH:
            return False
        # Integers that follow from integers alone are exact at any depth. In float32, the bounds of
        # a plain network stay narrow, and are faster while they compile as one program.
        dtypes = {self.graph.tensors[node.outputs[0]].dtype for node in self.nodes}
        is_narrow = any(is_float(dtype) and dtype.itemsize < 4 for dtype in dtypes)
        return is_narrow or self.is_quantized_chain or is_too_deep_for_bounds(self.graph)

    @cached_property
    def is_quantized_chain(self) -> bool:
        """Whether the region requantizes its own results many times in series."""
        depths = self._count_in_series(lambda node: node.operator.get_input_step is not None)
        return depths.get(self.name, 0) > _MIN_CHAIN_LENGTH

    @cached_property
    def sum_depths(self) -> dict[str, int]:
        """For each computed tensor, the number of sums in series that lead to it."""
        return self._count_in_series(lambda node: node.operator.category in SUMMING_CATEGORIES)

    @cached_property
    def sums_shared_errors(self) -> bool:
        """Whether a computed sum is broadcast and then summed again, so that terms share errors."""
        tensors, broadcast = self.graph.tensors, set[str]()
        for node in self.nodes:
            category, size = node.operator.category, tensors[node.outputs[0]].size
            if broadcast.intersection(node.reads):
                if category in SUMMING_CATEGORIES:
                    return True
                broadcast.update(node.outputs)
            elif category not in SUMMING_CATEGORIES and any(
                self.sum_depths.get(name) and tensors[name].size < size for name in node.reads
            ):
                broadcast.update(node.outputs)
        return False

    @cached_property
    def tail_inputs(self) -> list[str]:
        """The last tensors whose errors are about normal: results of sums over many errors.

        The nodes after them, such as a softmax, a quantizer or an argmax, give errors of any
        distribution, which their rules bound better than a few simulated devices do.
        """
        found, level = [], [self.name]
        for length in range(_MAX_TAIL_LENGTH + 1):
            operands = []
            for name in dict.fromkeys(level):
                node = self.graph.producers[name]
                reads = [x for x in node.reads if self.sum_depths.get(x)]
                is_merge = len(reads) > 1 and node.operator.category == "arithmetic"
                is_sum = node.operator.category in ("contraction", "reduction") or not reads
                if is_merge or is_sum or length == _MAX_TAIL_LENGTH:
                    found.append(name)
                else:
                    operands += reads
            level = operands
        return list(dict.fromkeys(found))

    def list_cut_tensors(self, cut_count: int) -> list[str]:
        """Return few named tensors that divide the region into ``cut_count + 1`` similar parts."""
        graph = self.graph
        nodes = [node for node in self.nodes if node.outputs[0] in graph.varying]
        last_reads = {name: index for index, node in enumerate(nodes) for name in node.reads}
        # Without a sum, any rounded result has an error to cut.
        inexact = {x for x, depth in self.sum_depths.items() if depth} or graph.varying
        live: dict[str, None] = {}
        cuts: list[tuple[int, list[str]]] = []
        for index, node in enumerate(nodes[:-1]):
            live |= dict.fromkeys(inexact.intersection(node.outputs))
            live = {name: None for name in live if last_reads.get(name, -1) > index}
            if live and graph.hidden.isdisjoint(live):
                cuts.append((index, list(live)))
        spacing = len(nodes) / (cut_count + 1)

        def rank_cut(center: float, cut: tuple[int, list[str]]) -> tuple[float, ...]:
            distance, dtypes = abs(cut[0] + 1 - center), [graph.tensors[x].dtype for x in cut[1]]
            # An integer kernel has the quantized tensors, and no float ones.
            return math.floor(2 * distance / spacing), len(dtypes), is_float(dtypes[0]), distance

        centers = [spacing * (index + 1) for index in range(cut_count)] if cuts else []
        chosen = (min(cuts, key=lambda cut: rank_cut(center, cut))[1] for center in centers)
        return list(dict.fromkeys(name for cut in chosen for name in cut))

    def _count_in_series(self, is_counted: Callable[[Node], bool]) -> dict[str, int]:
        counts: dict[str, int] = {}
        for node in self.nodes:
            longest = max((counts.get(name, 0) for name in node.reads), default=0)
            count = longest + (is_counted(node) and node.outputs[0] in self.graph.varying)
            kept = (x for x in node.outputs if x == self.name or x not in self.known_names)
            counts |= dict.fromkeys(kept, count)
        return counts


def group_tensors(graph: Graph, names: Sequence[str]) -> list[list[str]]:
    """Divide checked tensors into groups whose references fit in memory together.

    The outputs stay in one group, since their regions often overlap.
    """
    groups: list[list[str]] = [[]]
    element_count = 0
    for name in (name for name in names if name not in graph.outputs):
        element_count += graph.tensors[name].size
        if element_count > _MAX_GROUP_ELEMENTS and groups[-1]:
            groups.append([])
            element_count = graph.tensors[name].size
        groups[-1].append(name)
    groups[-1] += [name for name in names if name in graph.outputs]
    return groups
