"""Which allowances for sums and products can widen the bounds of some nodes."""

from collections.abc import Iterator, Sequence

from jaxref.graph.structure import Graph, Node
from jaxref.ops.catalogue.entry import CONVOLUTIONS
from jaxref.ops.core.record import OPERATORS
from jaxref.tensors import as_dtype, is_float


def list_summation_allowances(graph: Graph, nodes: Sequence[Node]) -> Iterator[str]:
    """Yield the names of the allowances that apply to any of ``nodes``, narrowest first."""
    dtypes = {graph.tensors[x].dtype for node in nodes for x in (*node.reads, *node.outputs)}
    # The gradient of an operator has the allowances of that operator.
    records = [
        OPERATORS[node.attributes["of"]] if node.operator.name == "pullback" else node.operator
        for node in nodes
        if any(is_float(graph.tensors[name].dtype) for name in node.reads)
    ]
    categories = {record.category for record in records}
    if any(record.name in CONVOLUTIONS for record in records):
        yield "winograd"
    if "contraction" in categories and as_dtype("f32") in dtypes:
        yield from ("tf32", "bf16-operands")
    if categories & {"contraction", "reduction", "normalization"}:
        yield from (f"{x}-accumulator" for x in ("f16", "bf16") if as_dtype(x) in dtypes)
