"""The interface between a format and the rest of the package."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.graph.seeding import generate_inputs
from jaxref.tensors.files import to_storage

if TYPE_CHECKING:
    from jaxref.runtime.batch import Batch
    from jaxref.runtime.runner import Progress
    from jaxref.verify.results import ElementwiseComparison, Result


class ResultCriteria(Protocol):
    """A format's own criteria for results, which replace the derived bounds."""

    def check_batch(self, batch: "Batch", progress: "Progress | None" = None) -> "Result":
        """Check the actual tensors of every sample."""

    def merge_results(self, parts: "Sequence[Result]") -> "Result":
        """Return the result for the concatenation of the batches that gave ``parts``."""

    def compare_sample(
        self, batch: "Batch", result: "Result", name: str, sample: int, /
    ) -> "ElementwiseComparison":
        """Return the elementwise comparison of one sample of a checked tensor."""


class ModelFile:
    """A graph, and its file's other contents. A format overrides the defaults that differ."""

    def __init__(self, graph: Graph, path: Path | None = None) -> None:
        self.graph, self.path = graph, path

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs, in order. A format may know them before it can build the graph."""
        return self.graph.inputs

    @property
    def optional_input_names(self) -> tuple[str, ...]:
        """The inputs that have a default value in the file, which a named input overrides."""
        return ()

    def get_aliases(self) -> dict[str, str]:
        """Return the canonical tensor name for each alias."""
        return {alias: spec.name for spec in self.graph.tensors.values() for alias in spec.aliases}

    def list_source_paths(self) -> list[Path]:
        """Return the files that make up the model, which no command may overwrite."""
        return [] if self.path is None else [self.path]

    def is_computed(self, name: str) -> bool:
        """Return whether ``name`` is an output or an intermediate tensor, and not an input."""
        name = name if name in self.graph.tensors else self.get_aliases().get(name, name)
        return name in (*self.graph.outputs, *self.graph.computed) and name not in self.input_names

    def specialize_graph(self, inputs: Mapping[str, np.ndarray]) -> Graph:
        """Return the graph for ``inputs``, which determine the file's dynamic dimensions."""
        return self.graph

    def list_batch_inputs(self) -> list[str]:
        """Return the inputs whose leading dimension is symbolic, and so may be a batch axis."""
        return []

    def is_shape_independent(self, name: str) -> bool:
        """Return whether the constant ``name`` is certain to be the same for all input shapes."""
        return True

    def read_stored_inputs(self) -> dict[str, np.ndarray] | None:
        """Return the inputs that are stored with the model, or None."""
        return None

    def seeded_inputs(self, seed: int, samples: int | None) -> dict[str, np.ndarray]:
        """Return random inputs that satisfy the graph's input constraints."""
        return generate_inputs(self.graph, seed, samples)

    def read_tensors(self, path: Path, role: str) -> dict[str, np.ndarray] | None:
        """Read a file or directory that only this format's tools write, or return None.

        ``role`` is ``"input"`` or ``"actual"``. A tensor that the file does not name is keyed "".
        """
        return None

    def decode_tensor(self, name: str, values: np.ndarray) -> np.ndarray:
        """Convert ``values`` from the type in which this format's tools store ``name`` in .npy."""
        return values

    def encode_tensor(self, values: np.ndarray) -> np.ndarray:
        """Convert ``values`` to the type in which this format's tools store them in .npy."""
        return to_storage(values)

    def create_result_criteria(self, names: Iterable[str]) -> ResultCriteria | None:
        """Return the file's own criteria, or None unless it has them for all of ``names``."""
        return None

    def run_test(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        """Compute one sample's outputs on a program shared with similar tests, or return None."""
        return None

    def list_tool_commands(self, tool: str) -> list[str]:
        """Return the lines of a shell script that runs each operator with the format's ``tool``."""
        raise JaxrefError(
            f"{tool} does not take {self.graph.name}, whose format is {self.graph.format}"
        )


@dataclass(frozen=True)
class Case:
    """One entry of a suite: ``jaxref.load(path, **options)``."""

    name: str
    path: Path
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Expectation:
    """What a test declares about its outcome."""

    group: str = ""
    """The group under which reports list the test, such as its operator."""
    error_name: str | None = None
    """For a negative test, the error that loading or running it must raise."""
    matches_error: Callable[[JaxrefError], bool] = lambda _error: False
    """Returns whether an error is the one that ``error_name`` names."""
