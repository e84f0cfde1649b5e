"""Every operator composes with jit, vmap, jvp, grad, sharding and export, and takes torch tensors.

All operators are traced. Values are compared for a subset that rotates with the source of
``jaxref.ops``, and for all if ``JAXREF_PROPERTY_SEED`` is set.
"""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxref import JaxrefError, ops
from jaxref.ops.core import correlation

pytest.importorskip("torch")
import torch

from .operator_cases import CASES
from .test_properties import FULL_SEED, bind_call
from .transformations import (
    get_batch_extent,
    get_smallest_factor,
    list_dtypes,
    make_call,
    make_partition_spec,
)

SUBSET_COUNT = 40
SOURCE = b"".join(x.read_bytes() for x in sorted(Path(ops.__file__).parent.glob("*.py")))
NAMES = sorted(CASES)
SUBSET = NAMES if FULL_SEED else NAMES[zlib.crc32(SOURCE) % SUBSET_COUNT :: SUBSET_COUNT]


def parametrize_calls(names):
    pairs = [(name, dtype) for name in names for dtype in list_dtypes(name)]
    return pytest.mark.parametrize(("name", "dtype"), pairs, ids=str)


@pytest.fixture(autouse=True)
def enable_64_bit_types():
    with jax.enable_x64(True):
        yield


def make_torch_tensor(x):
    """Return ``x`` with a stride of 2, as a tensor that requires grad if it is a float one."""
    if x.dtype.kind not in "biuf" or x.dtype.isbuiltin != 1:
        return x
    return torch.tensor(np.stack([x, x], -1), requires_grad=x.dtype.kind == "f")[..., 0]


def export_with_symbolic_batch(call):
    axes, result_axis = call.find_batch_axes()
    extent = get_batch_extent(call, axes)
    # Attributes that count elements of the batch axis need a batch that is long enough.
    constraints = [f"batch >= {extent}"] * (call.name in ("strided_slice", "pad"))
    [batch] = jax.export.symbolic_shape("batch", constraints=constraints)
    specs = [
        jax.ShapeDtypeStruct([batch if i == axis else n for i, n in enumerate(x.shape)], x.dtype)
        for x, axis in zip(call.arrays, axes, strict=True)
    ]
    arguments = dict(call.arguments)
    if "shape" in arguments and result_axis is not None:
        shape = list(call.result.shape)
        shape[result_axis] = batch * (shape[result_axis] // extent)
        arguments["shape"] = shape
    return jax.export.export(jax.jit(bind_call(call.name, arguments)[0]))(*specs)


@parametrize_calls(NAMES)
def test_operator_traces_with_sharded_batch_and_symbolic_batch(name, dtype):
    call = make_call(name, dtype)
    axes, result_axis = call.find_batch_axes()
    device_count = get_smallest_factor(get_batch_extent(call, axes))
    mesh = AbstractMesh((device_count,), ("devices",), (AxisType.Explicit,))

    def make_spec(shape, dtype, axis):
        sharding = NamedSharding(mesh, make_partition_spec(axis))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def apply_transformations(*arrays):
        if not call.is_differentiable:
            return call.function(*arrays), None
        return call.function(*arrays), call.compute_gradient(*arrays)

    def apply_to_shard(*shards):
        return call.function(*(x[0] for x in shards))[None]

    sharded = [make_spec(x.shape, x.dtype, i) for x, i in zip(call.arrays, axes, strict=True)]
    stacked = [make_spec((mesh.size, *x.shape), x.dtype, 0) for x in call.arrays]
    with jax.sharding.use_abstract_mesh(mesh):
        result = jax.eval_shape(apply_transformations, *sharded)[0]
        mapped = jax.eval_shape(jax.vmap(call.function), *stacked)
        map_shards = jax.shard_map(apply_to_shard, out_specs=make_partition_spec(0))
        assert jax.eval_shape(map_shards, *stacked).shape == mapped.shape
    assert (result.shape, mapped.shape) == (call.result.shape, (mesh.size, *call.result.shape))
    assert result_axis is None or result.sharding.spec[result_axis] == "devices"
    if call.is_differentiable:
        assert jax.eval_shape(call.compute_tangent, *call.arrays).shape == result.shape
    export_with_symbolic_batch(call)


@parametrize_calls(SUBSET)
def test_transformed_operator_matches_the_oracle(name, dtype):
    call = make_call(name, dtype)
    call.assert_result(export_with_symbolic_batch(call).call(*call.arrays), "export")
    stacked = [np.stack([np.ones_like(x), x]) for x in call.arrays]
    call.assert_result(jax.jit(jax.vmap(call.function))(*stacked)[1], "vmap")
    call.assert_result(call.function(*map(make_torch_tensor, call.arrays)), "torch")
    if call.is_differentiable:
        # With tangents and cotangents of 1, both modes give the sum of the Jacobian.
        tangent, gradients = jax.jit(
            lambda *x: (call.compute_tangent(*x), call.compute_gradient(*x))
        )(*call.arrays)
        forward, reverse = (np.concatenate(x, None, dtype=float) for x in ([tangent], gradients))
        if np.isfinite(forward).all() and np.isfinite(reverse).all():
            tolerance = 1e-5 * (1 + np.abs(forward).sum() + np.abs(reverse).sum())
            assert abs(forward.sum() - reverse.sum()) <= tolerance


def test_one_export_serves_every_batch_size(rng, monkeypatch):
    # The limit makes the convolution build its patch matrix in chunks.
    monkeypatch.setattr(correlation, "_PATCH_ELEMENTS", 200)
    w, functional = rng.standard_normal((6, 2, 3, 3)), torch.nn.functional

    def apply_network(x):
        x = ops.pad(x, padding=[(0, 0), (0, 0), (1, 1), (1, 1)], mode="reflect")
        x = ops.conv(x, w, data_format="NCX", weights_format="OIX")
        x = ops.group_norm(x, groups=2, data_format="NCX")
        x = ops.convert_layout(ops.max_pool(x, kernel=2, data_format="NCX"), "NCX", "nCx2c")
        return ops.reshape(x, shape=(x.shape[0], -1))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 6, 6"), "float64")
    exported = jax.export.export(jax.jit(apply_network))(spec)
    for batch_size in (1, 3):
        x = rng.standard_normal((batch_size, 2, 6, 6))
        y = functional.conv2d(
            functional.pad(torch.tensor(x), (1, 1, 1, 1), "reflect"), torch.tensor(w)
        )
        y = (
            functional.max_pool2d(functional.group_norm(y, 2), 2)
            .unflatten(1, (3, 2))
            .movedim(2, -1)
        )
        np.testing.assert_allclose(exported.call(x), y.flatten(1), atol=1e-12)


def test_sharded_operators_match_the_oracle_on_several_devices():
    command = [sys.executable, "-m", "ops.transformations", *SUBSET]
    directory, environment = Path(__file__).parents[1], {**os.environ, "JAX_PLATFORMS": "cpu"}
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_narrow_index_type_is_rejected_for_a_symbolic_extent():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), "float32")
    with pytest.raises(JaxrefError, match="int8 may not hold"):
        jax.eval_shape(lambda x: ops.positions(x, axis=0, dtype="int8"), spec)
