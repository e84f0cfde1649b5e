"""Measuring which catalogued faults some inputs detect, and generating edge-case inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxref.diagnose.candidates import list_fault_candidates
from jaxref.graph import Graph
from jaxref.ops.catalogue import CATALOGUE
from jaxref.passes.patterns import list_quantizer_scales
from jaxref.passes.rewriting import extract_subgraph
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_executor import NodeExecutor
from jaxref.runtime.policy import get_chunk_length
from jaxref.tensors import bit_width, get_element_type, is_float, is_integer, limits
from jaxref.verify.actual_tensors import add_actual_tensors, select_samples
from jaxref.verify.checker import Checker

_SEEDS_PER_KIND = 8


@dataclass(frozen=True)
class FaultCoverage:
    """A catalogued fault at the operators of one kind, and the samples that would detect it."""

    variant: str
    kind: str
    summary: str
    samples: tuple[int, ...]
    """Empty for an undetected fault."""

    def __str__(self) -> str:
        return f"{self.variant} at {self.kind}: {self.summary}"


def measure_fault_coverage(checker: Checker, inputs: Batch) -> list[FaultCoverage]:
    """Simulate a device with each fault on ``inputs``, and record the samples that fail."""
    graph = extract_subgraph(checker.graph, checker.checked_names, ())
    faults = [name for name, variant in CATALOGUE.items() if not variant.is_hardware]
    faulty = [
        pair
        for pair in list_fault_candidates(graph, faults)
        if len({each.kind for each in pair[0].sources}) == 1
    ]
    detecting_samples: list[tuple[int, ...]] = [()] * len(faulty)
    length = max(get_chunk_length(graph), 64)
    for start in range(0, len(inputs), length):
        part = select_samples(inputs, range(start, min(start + length, len(inputs))))
        executor = NodeExecutor(part)
        expected = executor.run(graph, checker.checked_names)
        for index, (_, variant) in enumerate(faulty):
            if not detecting_samples[index]:
                failing = _list_failing_samples(
                    checker, part, expected, executor.run(variant, checker.checked_names)
                )
                detecting_samples[index] = tuple(start + sample for sample in failing)
    return [
        FaultCoverage(
            candidate.variant_id, candidate.sources[0].kind, candidate.variant.summary, samples
        )
        for (candidate, _), samples in zip(faulty, detecting_samples, strict=True)
    ]


def _list_failing_samples(
    checker: Checker,
    inputs: Batch,
    expected: Mapping[str, np.ndarray],
    faulty_values: Mapping[str, np.ndarray],
) -> Sequence[int]:
    if any(faulty_values[name].shape != expected[name].shape for name in expected):
        return range(len(inputs))
    if all(faulty_values[name].tobytes() == expected[name].tobytes() for name in expected):
        return ()
    actual = (
        faulty_values
        if inputs.samples
        else {name: values[0, ...] for name, values in faulty_values.items()}
    )
    tensors = checker.check_batch(
        add_actual_tensors(checker.graph, inputs, actual)
    ).tensors.values()
    return sorted({sample for tensor in tensors for sample in tensor.failing_samples})


def generate_edge_case_inputs(
    graph: Graph, generate_seeded_inputs: Callable[[int], Mapping[str, np.ndarray]], seed: int
) -> list[tuple[str, dict[str, np.ndarray]]]:
    """Return named samples with cases that random data lacks: ties, extremes, tiny variances."""
    generator, samples = np.random.default_rng(seed), []
    for offset in range(_SEEDS_PER_KIND):
        inputs = dict(generate_seeded_inputs(seed + offset))
        # Inputs with a restricted domain, such as variances and indices, are not modified.
        names = [name for name, values in inputs.items() if _is_unconstrained(values)]
        samples.append(("random", inputs))
        changes = [dict(_generate_edge_cases(graph, inputs[name], generator)) for name in names]
        for kind in dict.fromkeys(kind for change in changes for kind in change):
            changed = {
                name: change[kind]
                for name, change in zip(names, changes, strict=True)
                if kind in change
            }
            # Even seeds modify only the data, and odd ones the weights too.
            selected = list(changed.items())[: None if offset % 2 else 1]
            samples.append(
                (kind, inputs | {name: x.astype(inputs[name].dtype) for name, x in selected})
            )
    return samples


def _is_unconstrained(values: np.ndarray) -> bool:
    if values.size < 2:
        return False
    if is_float(values.dtype):
        return bool((values < 0).any())
    return is_integer(values.dtype) and (bit_width(values.dtype) <= 8 or bool((values < 0).any()))


def _generate_edge_cases(
    graph: Graph, values: np.ndarray, generator: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    shape, (low, high) = values.shape, limits(values.dtype)
    real = values.astype(np.float64)
    if not is_float(values.dtype):
        low, high = max(low, -(1 << 15)), min(high, (1 << 15) - 1)
        yield "full range", generator.integers(low, high, shape, endpoint=True)
        yield "extremes", generator.choice([low, high], shape)
        yield "highest", np.full(shape, high)
        yield "all negative" if low else "all zero", generator.integers(low, low // 2 + 1, shape)
        return
    yield "all negative", -np.abs(real) - 1
    yield "tiny variance", real * 1e-3
    yield "large", np.clip(real * 200, low, high)
    yield "subnormal", np.tanh(real) * get_element_type(values.dtype).smallest_normal
    halves = generator.integers(-20, 20, shape) + 0.5
    yield "ties", halves * generator.choice(list_quantizer_scales(graph) or [1.0])
