"""What a built-in hardware profile does to a graph, and its alternative summation orders."""

from jaxref.graph.structure import Graph
from jaxref.ops.catalogue.hardware import list_schedules
from jaxref.ops.core.rounding import F32
from jaxref.ops.core.tensor_cores import simulates_hardware
from jaxref.passes.profile import Profile


def uses_tf32(graph: Graph) -> bool:
    """Return whether a simulated tensor core in ``graph`` truncates float32 operands to TF32."""
    simulated_nodes = (node for node in graph.nodes if simulates_hardware(node.attributes))
    return any(graph.tensors[node.reads[0]].dtype == F32 for node in simulated_nodes)


def list_schedule_profiles(graph: Graph, hardware: str) -> dict[str, Profile]:
    """Return, by form, the other orders of ``hardware`` that may exceed the default bounds."""
    # Only unpromoted fp8 sums lie outside the default bounds.
    if not any(spec.dtype.itemsize == 1 for spec in graph.tensors.values()):
        return {}
    return {form: Profile({"matmul": f"tensor_core:{form}"}) for form in list_schedules(hardware)}
