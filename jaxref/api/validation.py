"""Arguments of ``check`` that would otherwise be ignored silently."""

from collections.abc import Iterable, Mapping, Sequence

from jaxref.api.model import Model, Tensors
from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.tensors import TensorSpec
from jaxref.tensors.conversion import are_bitwise_equal
from jaxref.verify.criteria import Criterion


def reject_unused_names(names: Mapping[str, str] | None, actual: Tensors, graph: Graph) -> None:
    """Raise if no entry of the name map applies to an actual tensor or an input."""
    if not names:
        return
    if not isinstance(actual, Mapping):
        raise JaxrefError("the name map has no effect: no actual tensors are given by name")
    if not any(name in actual or target in graph.inputs for name, target in names.items()):
        raise JaxrefError(
            f"the name map has no effect: it renames {list(names)[:8]}, but the actual tensors are"
            f" {list(actual)[:8]}"
        )


def reject_unused_allowances(
    allow: Sequence[str], criterion: Criterion | None, specs: Iterable[TensorSpec]
) -> None:
    """Raise if ``criterion`` replaces all the bounds that ``allow`` would widen."""
    if allow and criterion is not None and all(criterion.applies_to(spec.dtype) for spec in specs):
        raise JaxrefError(
            f"allowing {allow[0]} has no effect: it widens the derived bounds, which the criterion"
            f" ({criterion}) replaces"
        )


def drop_inputs(model: Model, graph: Graph, inputs: Batch, actual: Tensors) -> Tensors:
    """Return ``actual`` without its copies of the inputs, which must equal ``inputs``."""
    if not isinstance(actual, Mapping):
        return actual
    input_names = [name for name in graph.inputs if name not in graph.outputs]
    aliases = model.file.get_aliases()
    canonical_names = {key: key if key in graph.tensors else aliases.get(key) for key in actual}
    copies = {key: actual[key] for key, name in canonical_names.items() if name in input_names}
    input_copies = model.map_tensors_to_names(copies, (), input_names, "input")
    for name, values in input_copies.items():
        copy = Batch().add_tensors([graph.tensors[name]], {name: values}, "actual").arrays[name]
        if not are_bitwise_equal(copy, inputs.arrays[name]):
            raise JaxrefError(
                f"the actual tensors include the input {name!r}, but its values differ from the"
                " input that was given"
            )
    return {key: actual[key] for key in actual if key not in copies}
