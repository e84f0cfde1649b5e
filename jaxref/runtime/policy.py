"""The executor's thresholds, and the decisions that depend on them. None changes what is valid."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from jaxref.graph import Graph, Node
from jaxref.graph.structure import INLINE_BYTES
from jaxref.runtime.devices import get_device_memory, get_size_factor
from jaxref.tensors import TensorSpec, is_float

Purpose = Literal["values", "bounds", "simulation", "replay", "single_use"]
"""What a job computes: plain values for many calls, values with error bounds, simulated devices,
sums in a fixed order, or plain values for one or two calls."""

# The elements of the largest tensor in a chunk of samples, and the most samples in a chunk.
_CHUNK_ELEMENTS, _MAX_CHUNK_LENGTH = 1 << 19, 256
# A short batch is padded to a whole chunk, so a GPU's chunks grow less than its tiles.
_MAX_CHUNK_FACTOR = 32
# Larger tiles need over 32 MB of temporaries, which the C library maps anew for every call.
_TILE_ELEMENTS = 3 << 18
# Tiles that divide an axis evenly may be this many times smaller than that size.
_MAX_TILE_SHRINK_FACTOR = 4
# A loop that merges tiles takes up to three times as long to compile, which few tiles do not repay.
MIN_LOOP_TILE_COUNT = 48
# A float64 element with its bounds takes the memory of this many plain elements.
_PRECISE_WEIGHT = 4
# Below this many elements, in a node and in a job, optimizing takes longer than it saves.
_QUICK_NODE_ELEMENTS, _QUICK_JOB_ELEMENTS = 1 << 17, 1 << 23
# The same limit for the largest tensor of a program that runs only once or twice.
_QUICK_SINGLE_USE_ELEMENTS = 1 << 21
# The plain values of so few nodes compile fast even when optimized.
_MAX_ALWAYS_OPTIMIZED_NODES = 12
# A replay of more nodes takes over a second to compile even when not optimized.
_MAX_QUICK_REPLAY_NODES = 4
# The most rounded results whose bounds compile as one program: in a chain, and in total.
_MAX_CHAIN_LENGTH, _MAX_ROUNDED_RESULTS = 24, 128
# Resident weights are also packed and widened, so they may take only this part of the memory.
_WEIGHT_MEMORY_FRACTION = 1 / 4


def should_compile_quickly(
    graph: Graph,
    nodes: Sequence[Node],
    purpose: Purpose,
    *,
    by_node: bool = False,
    sample_count: int = 1,
) -> bool:
    """Tell whether optimizing the program for ``nodes`` would take longer than it saves."""
    if purpose == "replay":
        term_count = sum(_count_terms(graph, node) for node in nodes)
        return len(nodes) <= _MAX_QUICK_REPLAY_NODES and term_count <= _QUICK_JOB_ELEMENTS
    sizes = [
        graph.tensors[name].size * (sample_count if name in graph.varying else 1)
        for node in nodes
        for name in (*node.reads, *node.outputs)
    ]
    if purpose == "single_use":
        return max(sizes, default=0) <= _QUICK_SINGLE_USE_ELEMENTS
    if by_node:
        return max(sizes) < _QUICK_NODE_ELEMENTS
    if purpose == "values" and len(nodes) <= _MAX_ALWAYS_OPTIMIZED_NODES:
        return False
    return sum(sizes) <= min(_QUICK_NODE_ELEMENTS * len(nodes), _QUICK_JOB_ELEMENTS)


def _count_terms(graph: Graph, node: Node) -> int:
    """Estimate how many terms a node sums. For a matmul it is M * N * K."""
    sizes = [graph.tensors[name].size for name in (node.outputs[0], *node.reads[:2])]
    return math.isqrt(math.prod(sizes)) if _is_contraction(node) else max(sizes)


def _is_contraction(node: Node) -> bool:
    return node.operator.category == "contraction"


def runs_by_node(graph: Graph, purpose: Purpose) -> bool:
    """Tell whether a job compiles each kind of node by itself. A simulation repeats them all."""
    return purpose == "simulation" or (purpose == "bounds" and is_too_deep_for_bounds(graph))


def is_too_deep_for_bounds(graph: Graph) -> bool:
    """Tell whether a graph has too many rounded results for one program, in all or in a chain.

    XLA copies each chain of bounds into all its readers, so a transformer would take minutes to
    compile. Its layers repeat, so few different nodes need compiling.
    """
    lengths: dict[str, int] = {}
    for node in graph.nodes:
        # XLA stores the operands of a contraction, so no copy extends past one.
        operand_names = () if _is_contraction(node) else node.reads
        length = 1 + max((lengths.get(name, 0) for name in operand_names), default=0)
        # Integers that are computed from floats have errors too.
        inherits_error = any(name in lengths for name in node.reads)
        for name in node.outputs:
            if name in graph.varying and (inherits_error or is_float(graph.tensors[name].dtype)):
                lengths[name] = length
    float_count = sum(is_float(graph.tensors[name].dtype) for name in lengths)
    longest = max(lengths.values(), default=0)
    return float_count > _MAX_ROUNDED_RESULTS or longest > _MAX_CHAIN_LENGTH


def list_large_constants(graph: Graph, names: Iterable[str]) -> list[str]:
    """Return the constants among ``names`` that are passed to a program, not compiled into it."""
    constants = graph.constants
    return sorted({x for x in names if x in constants and graph.tensors[x].nbytes > INLINE_BYTES})


def exceeds_weight_budget(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Tell whether the weights of ``nodes`` are too large to be on the device all at once.

    They include those that are computed from constants, as dequantized weights are.
    """
    stored = {name for node in nodes for name in node.reads if name in graph.constants}
    used = {name for node in nodes if node.outputs[0] in graph.varying for name in node.reads}
    total_bytes = sum(graph.tensors[name].nbytes for name in stored | (used - graph.varying))
    return total_bytes > _WEIGHT_MEMORY_FRACTION * get_device_memory()


def get_weighted_size(spec: TensorSpec, precise: bool) -> int:
    """Return the memory that a tensor takes in a chunk or a tile, in plain elements."""
    return spec.size * (_PRECISE_WEIGHT if precise and is_float(spec.dtype) else 1)


def _get_largest_size(graph: Graph, precise: bool) -> int:
    """Return the ``get_weighted_size`` of the largest tensor that depends on an input."""
    return max((get_weighted_size(graph.tensors[x], precise) for x in graph.varying), default=0)


def get_tile_size() -> int:
    """Return the ``get_weighted_size`` that the largest tensor of a tile should have."""
    return _TILE_ELEMENTS * get_size_factor()


def should_tile(graph: Graph, precise: bool) -> bool:
    """Tell whether a sample is large enough to run faster in tiles."""
    # Plain values need fewer temporaries, so they gain from tiles only at a larger size.
    return _get_largest_size(graph, precise) >= (2 if precise else 6) * get_tile_size()


def choose_tile_length(extent: int, max_length: int) -> int:
    """Return a tile length of at most ``max_length`` or 1, preferring a divisor of ``extent``."""
    max_length = max(max_length, 1)
    min_count = -(-extent // max_length)
    counts = range(min_count, extent * _MAX_TILE_SHRINK_FACTOR // max_length + 1)
    return -(-extent // next((count for count in counts if not extent % count), min_count))


def get_chunk_length(graph: Graph, precise: bool = False) -> int:
    """Return how many samples run at once: as many as keep a layer's tensors in cache."""
    # Weights that do not fit in cache are read once a chunk, so they call for longer chunks.
    weight_size = max((graph.tensors[name].size for name in graph.constants), default=0)
    factor = min(get_size_factor(), _MAX_CHUNK_FACTOR)
    length = max(_CHUNK_ELEMENTS * factor, weight_size) // max(_get_largest_size(graph, precise), 1)
    length = min(length, graph.max_chunk_length or length)
    return 1 << max(min(length, _MAX_CHUNK_LENGTH * factor).bit_length() - 1, 0)
