"""The catalogued faults that a graph could have, each as a graph of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jaxref.errors import JaxrefError
from jaxref.graph import Graph, Node, SourceOperator
from jaxref.ops.catalogue import CATALOGUE
from jaxref.ops.core.record import Variant
from jaxref.passes.variants import apply_variants, is_applicable


@dataclass(frozen=True)
class FaultCandidate:
    """One form of a variant, at some of a graph's operators."""

    variant: Variant
    form: str
    sources: tuple[SourceOperator, ...]

    @property
    def variant_id(self) -> str:
        """``NAME`` or ``NAME:FORM``, as in a profile."""
        return f"{self.variant.name}:{self.form}" if self.form else self.variant.name

    def apply_to(self, graph: Graph) -> "tuple[FaultCandidate, Graph] | None":
        """Return this candidate restricted to the operators that it changes, and their graph."""
        included = set(self.sources)
        selected = {
            node.outputs
            for node in _list_eligible_nodes(graph, self.variant)
            if node.source in included
        }
        try:
            faulty, applied = apply_variants(
                graph, lambda node: [self.variant_id] * (node.outputs in selected)
            )
        except JaxrefError:
            # The variant changed a shape that a later operator rejects.
            return None
        sources = tuple(dict.fromkeys(node.source for node, _ in applied))
        return (FaultCandidate(self.variant, self.form, sources), faulty) if applied else None

    def split_by_source(self) -> list["FaultCandidate"]:
        """Return one candidate for each of ``sources``, if there are several."""
        sources = self.sources if len(self.sources) > 1 else ()
        return [FaultCandidate(self.variant, self.form, (source,)) for source in sources]


def list_fault_candidates(
    graph: Graph, names: Iterable[str] = CATALOGUE, has_time: Callable[[], bool] = lambda: True
) -> Iterator[tuple[FaultCandidate, Graph]]:
    """Yield each variant at all the operators that it applies to, and at all those of each kind.

    Building a candidate's graph takes seconds for a deep model, so ``has_time`` is asked before.
    """
    for variant in (CATALOGUE[name] for name in names):
        sources = tuple(dict.fromkeys(node.source for node in _list_eligible_nodes(graph, variant)))
        for form in variant.forms if sources else ():
            if not has_time():
                return
            if (found := FaultCandidate(variant, form, sources).apply_to(graph)) is None:
                continue
            yield found
            kinds = defaultdict(list)
            for source in found[0].sources:
                kinds[source.kind].append(source)
            for group in kinds.values() if len(kinds) > 1 else ():
                if (
                    narrower := FaultCandidate(variant, form, tuple(group)).apply_to(graph)
                ) is not None:
                    yield narrower


def _list_eligible_nodes(graph: Graph, variant: Variant) -> list[Node]:
    nodes = [node for node in graph.nodes if is_applicable(variant, node)]
    if variant.edge == "input":
        return [node for node in nodes if node.reads[:1] and node.reads[0] in graph.inputs]
    return [node for node in nodes if variant.edge is None or node.outputs[0] in graph.outputs]
