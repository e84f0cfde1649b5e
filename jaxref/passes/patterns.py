"""Queries that match particular operators in a graph."""

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.rounding import F32
from jaxref.ops.core.tensor_cores import find_tensor_cores
from jaxref.tensors import is_float

_VALUE_PRESERVING = ("cast", "identity", "reshape", "transpose")
_REARRANGING = ("identity", "reshape", "strided_slice", "transpose")
# The scale of attention with heads of 1,024 features.
_MIN_MOVED_SCALAR = 1 / 32
_MIN_SCALARS: WeakKeyDictionary[Graph, float] = WeakKeyDictionary()


def find_factor_dtypes(graph: Graph, names: Sequence[str]) -> list[np.dtype]:
    """Return the types in which a kernel may read the factors of a product.

    A reference often widens 16-bit or fp8 tensors to float32 first, which a kernel does not.
    """

    def find_stored_dtype(name: str) -> np.dtype:
        node, dtype = graph.producers.get(name), graph.tensors[name].dtype
        if node is None or dtype != F32 or node.operator.name not in _VALUE_PRESERVING:
            return dtype
        stored = find_stored_dtype(node.reads[0]) if node.reads else dtype
        return stored if is_float(stored) and stored.itemsize < 4 else dtype

    stored = [find_stored_dtype(name) for name in names]
    return stored if find_tensor_cores(*stored) else [graph.tensors[name].dtype for name in names]


def find_rearranged_copy(
    graph: Graph, nodes: Sequence[Node], name: str, candidates: Collection[str]
) -> tuple[str, list[Node]] | None:
    """Find one of ``candidates`` that holds elements of ``name``, and the nodes that move them."""
    dtype, chain = graph.tensors[name].dtype, []
    for node in nodes:
        if name not in candidates and node.reads == (name,):
            dtypes = dtype, graph.tensors[node.outputs[0]].dtype
            is_widening = all(x.kind == "i" for x in dtypes) and np.can_cast(*dtypes)
            if node.operator.name in _REARRANGING:
                name = node.output
                chain.append(node)
            elif node.operator.name == "cast" and is_widening:
                name = node.output
    return (name, chain) if name in candidates else None


def reads_padded_input(graph: Graph, node: Node) -> bool:
    """Tell whether a node's ``x`` is the result of an explicit padding."""
    producer = graph.producers.get(str(node.inputs.get("x")))
    return producer is not None and producer.operator.name == "pad"


def list_quantizer_scales(graph: Graph) -> list[float]:
    """Return the scales of the graph's first quantizer, if they are constant."""
    node = next((node for node in graph.nodes if node.operator.name == "quantize"), None)
    if node is None:
        return []
    scale = node.attributes.get("scale", graph.constants.get(str(node.inputs.get("scale"))))
    return [] if scale is None else [float(x) for x in np.ravel(scale)]


def find_folded_weights(graph: Graph) -> dict[Node, str]:
    """Return the products into whose 16-bit weights a device may fold a scale, with those weights.

    It rounds the weights again, as when it fuses a convolution and a batch norm.
    """
    folded = {}
    for node in (node for node in graph.nodes if node.operator.name in ("normalize", "multiply")):
        varying = [name for name in node.reads if name in graph.varying]
        is_affine = node.operator.name == "multiply" or "variance" in node.inputs
        product = graph.producers.get(varying[0]) if is_affine and len(varying) == 1 else None
        if product is not None and product.operator.category == "contraction":
            for name in (name for name in product.reads[:2] if name not in graph.varying):
                if is_float(dtype := graph.tensors[name].dtype) and dtype.itemsize == 2:
                    folded[product] = name
    return folded


def get_subnormal_spacing(graph: Graph, dtype: np.dtype) -> float:
    """Return the spacing of a float16 intermediate near zero, if a kernel may widen it, or else 0.

    A kernel may multiply by a scalar before it stores an intermediate, and not after. That is
    harmless unless the value becomes subnormal.
    """
    if dtype != np.float16:
        return 0.0
    if graph not in _MIN_SCALARS:
        nodes = (node for node in graph.nodes if node.operator.name == "multiply")
        scalars = [abs(x) for n in nodes for x in n.attributes.values() if isinstance(x, float)]
        _MIN_SCALARS[graph] = min((x for x in scalars if x >= _MIN_MOVED_SCALAR), default=1.0)
    scalar = _MIN_SCALARS[graph]
    return float(np.finfo(np.float16).smallest_subnormal) / scalar if scalar < 1 else 0.0


def has_integer_division(graph: Graph) -> bool:
    """Tell whether any node divides integers, and so truncates."""
    quotients = (node.output for node in graph.nodes if node.operator.name == "divide")
    return not all(is_float(graph.tensors[name].dtype) for name in quotients)
