"""``DerivedFile``: a transformed model, such as its backward graph, for any input shapes."""

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from jaxref.formats.base import ModelFile
from jaxref.graph import Graph


class DerivedFile(ModelFile):
    """The graphs that ``transform`` makes from those of ``source``. It may append inputs."""

    def __init__(self, source: ModelFile, transform: Callable[[Graph], Graph]) -> None:
        super().__init__(transform(source.graph))
        self._source, self._transform = source, transform
        self._graphs = WeakKeyDictionary({source.graph: self.graph})

    def specialize_graph(self, inputs: Mapping[str, np.ndarray]) -> Graph:
        graph = self._source.specialize_graph(inputs)
        if graph not in self._graphs:
            self._graphs[graph] = self._transform(graph)
        return self._graphs[graph]

    def list_batch_inputs(self) -> list[str]:
        return self._source.list_batch_inputs()

    def is_shape_independent(self, name: str) -> bool:
        return self._source.is_shape_independent(name)
