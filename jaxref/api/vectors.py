"""Test vectors: inputs that expose the catalogued faults, with their expected outputs."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from jaxref.api.files.run_directory import get_file_names
from jaxref.api.model import Model
from jaxref.diagnose.fault_coverage import (
    FaultCoverage,
    generate_edge_case_inputs,
    measure_fault_coverage,
)
from jaxref.errors import JaxrefError
from jaxref.runtime.node_executor import NodeExecutor
from jaxref.tensors.io.files import write_npy_files
from jaxref.tensors.io.outputs import OverwritePolicy, stage_result
from jaxref.verify.actual_tensors import add_actual_tensors
from jaxref.verify.checker import Checker

VECTORS_VERSION = 1


@dataclass(frozen=True)
class Vectors:
    """A batch of inputs and expected outputs, and the faults that each sample exposes."""

    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    kinds: tuple[str, ...]
    """The kind of edge case that each sample is."""
    exposed: tuple[FaultCoverage, ...]
    unexposed: tuple[FaultCoverage, ...]
    source_paths: tuple[Path, ...] = ()
    """The model's files, which ``save`` never overwrites."""

    def save(
        self, directory: str | PathLike[str], *, force: bool = False, protected: Iterable[Path] = ()
    ) -> None:
        """Write ``inputs/``, ``expected/`` and ``vectors.json`` into a directory.

        ``force`` overwrites files that jaxref did not write, unless they are ``protected``.
        """
        index = {
            "version": VECTORS_VERSION,
            "samples": list(self.kinds),
            "exposed": [vars(coverage) for coverage in self.exposed],
            "unexposed": [vars(coverage) for coverage in self.unexposed],
        }
        names = list_vector_files(self.inputs, self.expected)
        policy = OverwritePolicy(force, [*protected, *self.source_paths])
        with stage_result(Path(directory), names, policy) as staging_directory:
            write_npy_files(staging_directory / "inputs", self.inputs)
            write_npy_files(staging_directory / "expected", self.expected)
            (staging_directory / "vectors.json").write_text(json.dumps(index, indent=2) + "\n")

    def __repr__(self) -> str:
        fault_count = len(self.exposed) + len(self.unexposed)
        lines = [
            f"{len(self.kinds)} samples ({', '.join(dict.fromkeys(self.kinds))}) expose"
            f" {len(self.exposed)} of the {fault_count} catalogued faults that apply to this model."
        ]
        if self.unexposed:
            lines += [
                "No input was found that exposes:",
                *(f"  {entry}" for entry in self.unexposed),
            ]
        return "\n".join(lines)


def list_vector_files(input_names: Iterable[str], output_names: Iterable[str]) -> list[str]:
    """Return the relative paths that ``Vectors.save`` writes."""
    return [
        *get_file_names(input_names, ".npy", "inputs"),
        *get_file_names(output_names, ".npy", "expected"),
        "vectors.json",
    ]


def vectors(model: Model, seed: int = 0) -> Vectors:
    """Generate a few samples on which a device with a catalogued fault fails the check."""
    graph = model.bind(model.seeded_inputs(seed))[0]
    if not graph.inputs:
        raise JaxrefError(f"{graph.name} has no inputs to generate")
    checker, kinds, samples = Checker(graph, graph.outputs, None), [], []
    for kind, sample in generate_edge_case_inputs(graph, model.seeded_inputs, seed):
        batch = model.bind({name: values[None] for name, values in sample.items()})[1]
        outputs = NodeExecutor(batch).run(graph, graph.outputs)
        # Keep a sample only if its result is defined and its check is conclusive.
        if checker.check_batch(add_actual_tensors(graph, batch, outputs)).verdict == "pass":
            kinds.append(kind)
            samples.append((sample, outputs))
    if not samples:
        raise JaxrefError(f"no input was found on which the check of {graph.name} is conclusive")
    candidates = {name: np.stack([inputs[name] for inputs, _ in samples]) for name in graph.inputs}
    coverages = measure_fault_coverage(checker, model.bind(candidates)[1])
    selected = _find_set_cover(
        [set(coverage.samples) for coverage in coverages if coverage.samples]
    ) or [0]
    coverages = [
        replace(
            entry,
            samples=tuple(
                index for index, sample in enumerate(selected) if sample in entry.samples
            ),
        )
        for entry in coverages
    ]
    return Vectors(
        {name: values[selected] for name, values in candidates.items()},
        {name: np.concatenate([samples[s][1][name] for s in selected]) for name in graph.outputs},
        tuple(kinds[sample] for sample in selected),
        tuple(coverage for coverage in coverages if coverage.samples),
        tuple(coverage for coverage in coverages if not coverage.samples),
        tuple(model.file.list_source_paths()),
    )


def _find_set_cover(uncovered: list[set[int]]) -> list[int]:
    """Greedily select samples until every set in ``uncovered`` contains one of them."""
    selected = []
    while uncovered:
        selected.append(
            Counter(
                sample for sample_set in uncovered for sample in sorted(sample_set)
            ).most_common(1)[0][0]
        )
        uncovered = [sample_set for sample_set in uncovered if selected[-1] not in sample_set]
    return selected
