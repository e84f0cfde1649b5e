"""Seeded inputs in every operator's domain, scaled to avoid saturation and underflow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxref.graph.input_constraints import get_default_rms, infer_input_constraints
from jaxref.graph.structure import Graph
from jaxref.ops.core.input_constraints import ValueConstraint
from jaxref.tensors import get_element_type, is_float, limits
from jaxref.tensors.arrays import allocate_aligned

# Below this RMS, in LSB, rounding would leave nearly every value at the zero point.
_MIN_INTEGER_RMS = 0.4


def generate_inputs(
    graph: Graph,
    seed: int,
    samples: int | None = None,
    constraints: Mapping[str, ValueConstraint] | None = None,
) -> dict[str, np.ndarray]:
    """Return random inputs, deterministic in ``seed``. ``constraints`` are inferred by default."""
    generator = np.random.default_rng(seed)
    constraints = constraints or infer_input_constraints(graph)
    inputs = {}
    for spec in (graph.tensors[name] for name in graph.inputs):
        shape = spec.shape if samples is None else (samples, *spec.shape)
        generate_values = _generate_floats if is_float(spec.dtype) else _generate_integers
        values = generate_values(generator, constraints[spec.name], shape, spec.dtype)
        inputs[spec.name] = np.asarray(values).astype(spec.dtype, copy=False)
    return inputs


def _generate_floats(
    generator: np.random.Generator,
    constraint: ValueConstraint,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    sample_dtype: Any = np.float64 if dtype == np.float64 else np.float32
    min_rms = 2.0**-3 if get_element_type(dtype).bits <= 8 else 2.0**-12
    rms = constraint.rms and min(max(constraint.rms, min_rms), 2.0**14)
    if constraint.octaves is None:
        values = generator.standard_normal(
            dtype=sample_dtype, out=allocate_aligned(shape, np.dtype(sample_dtype))
        )
    else:
        values = np.exp2(
            (2 * generator.random(shape, sample_dtype) - 1) * sample_dtype(constraint.octaves)
        )
        if not constraint.positive:
            values *= 2 * generator.integers(0, 2, shape, np.int8) - 1
    values *= sample_dtype(rms)
    return values


def _generate_integers(
    generator: np.random.Generator,
    constraint: ValueConstraint,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    lowest, highest = map(int, limits(dtype))
    # Wide integers stay small, so that sums and products of them do not overflow.
    low, high = constraint.span or (1 if constraint.octaves else -128, 255)
    high = min(high, highest)
    low = min(max(low, lowest), high)
    if constraint.distinct:
        return low + np.resize(generator.permutation(high - low + 1), shape)
    if constraint.span or constraint.octaves or constraint.rms >= get_default_rms(dtype):
        sample_dtype = np.int16 if max(-low, high) < 2**15 else np.int64
        return generator.integers(low, high, shape, sample_dtype, endpoint=True)
    offsets = generator.standard_normal(shape, np.float32) * np.float32(
        max(constraint.rms, _MIN_INTEGER_RMS)
    )
    quantized = np.rint(offsets + np.float32(constraint.center))
    # Values below the range are reflected, so that unsigned values do not accumulate at zero.
    return np.clip(low + np.abs(quantized - low), lowest, highest)
