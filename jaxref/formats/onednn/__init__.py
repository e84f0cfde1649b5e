"""oneDNN Graph: JSON dumps, and benchdnn's batch files and rewrite flags."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxref.formats.base import ModelFile
from jaxref.formats.onednn.batch import list_cases
from jaxref.formats.onednn.dump import Dump, read_dump
from jaxref.formats.onednn.kinds import KINDS
from jaxref.formats.onednn.lowering import lower_dump
from jaxref.formats.onednn.problems import list_problems
from jaxref.formats.onednn.rewrites import apply_rewrites
from jaxref.formats.onednn.seeding import generate_seeded_inputs

__all__ = ["KINDS", "OnednnFile", "list_cases", "read"]


class OnednnFile(ModelFile):
    """A dump's graph, and the dump itself with its rewrites applied and its shapes inferred."""

    def __init__(self, dump: Dump, path: Path) -> None:
        graph, self.dump = lower_dump(dump, path.stem)
        super().__init__(graph, path)

    def seeded_inputs(self, seed: int, samples: int | None) -> dict[str, np.ndarray]:
        return generate_seeded_inputs(self.graph, self.dump, seed, samples)

    def list_tool_commands(self, tool: str) -> list[str]:
        if tool != "benchdnn":
            return super().list_tool_commands(tool)
        lines = []
        for op, command, reason in list_problems(self.dump):
            lines += [f"# {op}: {reason}"] if command is None else [f"# {op}", command]
        return lines


def read(path: Path, options: Mapping[str, str]) -> OnednnFile:
    """Read a dump. ``options`` are benchdnn's rewrite flags: ``in_shapes`` for ``--in-shapes``."""
    return OnednnFile(apply_rewrites(read_dump(path), options), path)
