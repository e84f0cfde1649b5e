"""Device profiles: the variants and edits by which a device differs from the reference."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph.structure import Graph, Node
from jaxref.ops.catalogue import parse_variant
from jaxref.ops.catalogue.entry import CONTRACTIONS
from jaxref.ops.core.tensor_cores import TENSOR_CORES
from jaxref.passes.edits import Edit, apply_edits, parse_edits
from jaxref.passes.variants import apply_variants
from jaxref.tensors.io.files import read_json
from jaxref.tensors.io.outputs import OverwritePolicy, write_editable_file

PROFILE_VERSION = 2
"""Version 1 has no edits. A profile without any is still saved as that."""


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned, forbid_unknown_fields=True):
    kinds: dict[str, list[str] | str] = {}
    nodes: dict[str, list[str] | str] = {}


class _StoredWithEdits(_Stored):
    edits: list[Edit] = []


@dataclass(frozen=True, eq=False)
class Profile:
    """Variants, written ``NAME`` or ``NAME:FORM``, by operator kind and by node name.

    A kind is the format's (``"RESCALE"``) or a core operator's (``"rescale"``). A node's own entry
    replaces its kind's, so an empty one exempts it. ``edits`` change single nodes, before that.
    """

    kinds: Mapping[str, Sequence[str] | str] = field(default_factory=dict)
    nodes: Mapping[str, Sequence[str] | str] = field(default_factory=dict)
    edits: Sequence[Any] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "edits", parse_edits(self.edits))
        for key, entry in (*self.kinds.items(), *self.nodes.items()):
            with add_error_context(key):
                for variant_id in _as_list(entry):
                    parse_variant(variant_id)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Profile":
        """Read a profile file, or return the built-in profile that a name like "h100" selects."""
        if str(path) in TENSOR_CORES and not Path(path).is_file():
            return cls(dict.fromkeys(CONTRACTIONS, f"tensor_core:{path}"))
        if not Path(path).exists():
            raise JaxrefError(
                f"{path}: no such file; the built-in profiles are {', '.join(TENSOR_CORES)}"
            )
        version = read_json(Path(path), _Versioned).version
        if not 1 <= version <= PROFILE_VERSION:
            raise JaxrefError(
                f"{path}: this jaxref reads profile versions 1 to {PROFILE_VERSION}, not {version}"
            )
        stored = read_json(Path(path), _Stored if version == 1 else _StoredWithEdits)
        with add_error_context(path):
            return cls(stored.kinds, stored.nodes, getattr(stored, "edits", ()))

    def save(
        self, path: str | PathLike[str], *, force: bool = False, protected: Iterable[Path] = ()
    ) -> None:
        """Write a profile file. ``force`` overwrites an edited one, unless it is ``protected``."""
        stored: dict[str, Any] = {"version": PROFILE_VERSION if self.edits else 1}
        for name, table in (("kinds", self.kinds), ("nodes", self.nodes)):
            stored[name] = {key: _as_list(entry) for key, entry in table.items()}
        if self.edits:
            stored["edits"] = msgspec.to_builtins(self.edits)
        text = json.dumps(stored, indent=2) + "\n"
        write_editable_file(Path(path), text, OverwritePolicy(force, protected))

    def list_variants(self) -> list[str]:
        """Return each variant and edit once, as reports name the profile."""
        entries = (*self.kinds.values(), *self.nodes.values())
        variants = (variant for entry in entries for variant in _as_list(entry))
        return list(dict.fromkeys([*map(str, self.edits), *variants]))

    def get_hardware(self) -> str | None:
        """Return the hardware's name if this profile models its tensor cores and nothing else."""
        variants = self.list_variants()
        return next((name for name in TENSOR_CORES if variants == [f"tensor_core:{name}"]), None)

    def apply_to(self, graph: Graph) -> Graph:
        """Return the graph as the device computes it."""
        names = {source.name for source in graph.sources}
        if unknown := [name for name in self.nodes if name not in names]:
            raise JaxrefError(
                f"the profile names the node {unknown[0]!r}, which {graph.name} does not have"
            )
        result, applied = apply_variants(apply_edits(graph, self.edits), self._list_node_variants)
        if not applied and any(map(_as_list, (*self.kinds.values(), *self.nodes.values()))):
            if hardware := self.get_hardware():
                raise JaxrefError(
                    f"the profile {hardware} changes nothing in {graph.name}, which has no matmul"
                    f" or convolution with operands in {' or '.join(TENSOR_CORES[hardware])}"
                )
            kinds = ", ".join(dict.fromkeys(source.kind for source in graph.sources))
            raise JaxrefError(
                f"the profile, for {[*self.kinds, *self.nodes]}, changes nothing in {graph.name},"
                f" whose kinds are {kinds}"
            )
        return result

    def add_variants(
        self, graph: Graph, added_variants: Mapping[str, Sequence[str] | str]
    ) -> "Profile":
        """Add variants by node name. One that all nodes of a kind get is entered for the kind."""
        kinds, nodes = dict(self.kinds), dict(self.nodes)
        for node in graph.nodes:
            if node.source.name in added_variants:
                nodes[node.source.name] = [
                    *self._list_node_variants(node),
                    *_as_list(added_variants[node.source.name]),
                ]
        for kind in {source.kind for source in graph.sources}:
            first, *others = (source.name for source in graph.sources if source.kind == kind)
            if (
                others
                and first in nodes
                and all(nodes.get(name) == nodes[first] for name in others)
            ):
                kinds[kind] = nodes[first]
                nodes = {
                    name: entry for name, entry in nodes.items() if name not in (first, *others)
                }
        return Profile(kinds, nodes, self.edits)

    def _list_node_variants(self, node: Node) -> list[str]:
        by_kind = self.kinds.get(node.source.kind, self.kinds.get(node.operator.name, ()))
        return _as_list(self.nodes.get(node.source.name, by_kind))


def _as_list(entry: Sequence[str] | str) -> list[str]:
    return [entry] if isinstance(entry, str) else list(entry)
