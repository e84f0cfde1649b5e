"""Caveats on a tensor's count of failing elements."""

from jaxref.graph import Graph
from jaxref.verify.results import ElementwiseComparison, Result


def list_caveats(
    graph: Graph, result: Result, name: str, sample: int, detail: ElementwiseComparison
) -> list[str]:
    """Return the reasons why ``detail``, of one sample of ``name``, is not the whole verdict."""
    tensor, caveats = result.tensors[name], []
    if tensor.verdict == "inconclusive":
        caveats.append("the tensor has no verdict")
    if sample in tensor.failing_samples and not detail.failing.any():
        caveats.append("it fails on the statistics of its errors")
    if failing_inputs := describe_failing_inputs(graph, result, name, sample):
        caveats.append(failing_inputs)
    return caveats


def describe_failing_inputs(graph: Graph, result: Result, name: str, sample: int) -> str | None:
    """Name the tensors upstream of ``name`` that fail in ``sample``, or return None if none does.

    The reference for ``name`` starts from the device's values, so it includes their error.
    """
    if not result.tensors[name].inherits:
        return None
    upstream = {read for node in graph.list_required_nodes([name]) for read in node.reads}
    failing = [
        tensor.name
        for tensor in result.tensors.values()
        if tensor.name in upstream and sample in tensor.failing_samples
    ]
    if not failing:
        return None
    others = f" and {len(failing) - 1:,} more" * (len(failing) > 1)
    return f"its inputs already fail, from {failing[0]}{others}"
