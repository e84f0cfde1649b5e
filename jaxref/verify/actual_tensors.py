"""Storing a device's tensors in a batch, together with the inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch

# An output may be an input or a constant too, so the device's values need keys of their own.
_PREFIX = "\0"


def get_actual_key(name: str) -> str:
    """Return the key under which a batch holds the device's values of a tensor."""
    return _PREFIX + name


def get_tensor_name(key: str) -> str:
    """Return the name of the tensor that a batch holds under a key."""
    return key.removeprefix(_PREFIX)


def add_actual_tensors(graph: Graph, inputs: Batch, actual: Mapping[str, Any]) -> Batch:
    """Add the device's tensors to a batch of inputs."""
    actual_batch = Batch().add_tensors((graph.tensors[name] for name in actual), actual, "actual")
    for name in actual:
        samples = actual_batch.samples if name in actual_batch.stacked else None
        # Repeated runs on one input are a batch too; one result is never broadcast to many samples.
        if samples != (inputs.samples or actual_batch.samples):
            description = "is one sample" if samples is None else f"has {samples} samples"
            raise JaxrefError(
                f"actual {name!r} {description}, but the batch has"
                f" {inputs.samples or actual_batch.samples}"
            )
    arrays = {
        **inputs.arrays,
        **{get_actual_key(name): x for name, x in actual_batch.arrays.items()},
    }
    return replace(
        actual_batch,
        arrays=arrays,
        stacked=inputs.stacked | set(map(get_actual_key, actual_batch.stacked)),
    )


def get_known_values(graph: Graph, batch_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs, and the device's values of computed tensors under their own names."""
    computed = {
        name: batch_values[get_actual_key(name)]
        for name in graph.producers
        if get_actual_key(name) in batch_values
    }
    return {name: x for name, x in batch_values.items() if not name.startswith(_PREFIX)} | computed


def get_subgraph_batch(subgraph: Graph, batch: Batch) -> Batch:
    """Return the inputs of a region of the graph, and the device's values of its outputs."""
    keys = {
        name: name if name in batch.arrays else get_actual_key(name) for name in subgraph.inputs
    }
    keys |= {get_actual_key(name): get_actual_key(name) for name in subgraph.outputs}
    stacked = frozenset(name for name, key in keys.items() if key in batch.stacked)
    return Batch({name: batch.arrays[key] for name, key in keys.items()}, stacked, batch.samples)


def select_samples(batch: Batch, samples: Sequence[int]) -> Batch:
    """Return some samples of a batch, stacked as it is."""
    rows = {
        name: np.concatenate([batch.get_rows(name, s, s + 1) for s in samples])
        for name in batch.stacked
    }
    return Batch({**batch.arrays, **rows}, batch.stacked, batch.samples and len(samples))


def select_region_arrays(
    graph: Graph, batch: Batch, names: Sequence[str], known_names: Collection[str]
) -> Batch:
    """Return the inputs, and the device's values of ``names`` and of what their regions read."""
    roots = [*names, *(rule.tensor for rule in graph.requirements)]
    read = {x for node in graph.list_required_nodes(roots, known_names) for x in node.reads}
    read.update(roots)
    keys = [x for x in batch.arrays if not x.startswith(_PREFIX) or get_tensor_name(x) in read]
    # Without a stacked array, the samples could not be told apart.
    if len(keys) == len(batch.arrays) or (batch.stacked and batch.stacked.isdisjoint(keys)):
        return batch
    return replace(
        batch, arrays={x: batch.arrays[x] for x in keys}, stacked=batch.stacked & {*keys}
    )
