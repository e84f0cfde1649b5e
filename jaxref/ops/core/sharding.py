"""Tracing an operator whose operands are sharded over the explicit axes of a mesh.

JAX makes each primitive derive its result's sharding from its operands' there, and rejects many
reshapes, slices, gathers and products as ambiguous. So an operator's body is traced with automatic
axes, which XLA partitions, and only the sharding of its results is declared.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import Axes, AxisMapping, CallSpec, resolve_axes


def apply_with_sharding(
    function: Callable[[Arguments], Any],
    arrays: Arguments,
    attributes: Arguments,
    axis_mapping: AxisMapping,
) -> Any:
    """Trace ``function`` on the tracers ``arrays`` and ``attributes``, whatever their sharding."""

    def apply_function(arrays: Arguments) -> Any:
        return function({**arrays, **attributes})

    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    mesh = next((each for each in meshes if each.explicit_axes), None)
    if mesh is None:
        return apply_function(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        # The nested jit lets the second trace reuse the first.
        apply_automatic = jax.sharding.auto_axes(jax.jit(apply_function), axes=mesh.explicit_axes)
        results = jax.eval_shape(lambda x: apply_automatic(x, out_sharding=PartitionSpec()), arrays)
        call = CallSpec({**arrays, **attributes}, jax.tree.leaves(results)[0].shape)
        candidates = _list_sharded_axes(call, arrays, axis_mapping)
        specs = jax.tree.map(lambda x: _select_partition_spec(x.shape, candidates, mesh), results)
        return apply_automatic(arrays, out_sharding=specs)


def _list_sharded_axes(
    call: CallSpec, arrays: Arguments, axis_mapping: AxisMapping
) -> list[tuple[int, Any]]:
    """Return result axes, each with the mesh axes of an operand axis that it follows, best first.

    The choice affects communication only, so where ``axis_mapping`` omits an operand's axis, the
    result axis of the same index and extent is assumed to follow it.
    """
    declared = {
        (name, axis): split.result_axis
        for split in axis_mapping(call)
        for name, axis in split.operand_axes.items()
    }
    mapped, assumed = [], []
    for name in (name for name in call.shapes if name in arrays):
        x = jax.tree.leaves(arrays[name])[0]
        for axis, mesh_axes in enumerate(jax.typeof(x).sharding.spec):
            if (name, axis) in declared:
                mapped.append((declared[name, axis], mesh_axes))
            elif call.result_shape[axis : axis + 1] == (x.shape[axis],):
                assumed.append((axis, mesh_axes))
    return [(axis, names) for axis, names in mapped + assumed if axis is not None and names]


def _select_partition_spec(
    shape: tuple[int, ...], candidates: list[tuple[int, Any]], mesh: AbstractMesh
) -> PartitionSpec:
    """Shard by the ``candidates`` that divide ``shape``, using each axis of either at most once."""
    entries: list[Any] = [None] * len(shape)
    used_names: set[str] = set()
    for axis, mesh_axes in candidates:
        names = mesh_axes if isinstance(mesh_axes, tuple) else (mesh_axes,)
        is_free = axis < len(shape) and entries[axis] is None and used_names.isdisjoint(names)
        if is_free and shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
            entries[axis] = mesh_axes
            used_names.update(names)
    return PartitionSpec(*entries)


def match_varying_axes(start: Array, *operands: Array) -> Array:
    """Return ``start`` unchanged, but varying over each ``shard_map`` axis that an operand does.

    A loop's state must have that type before its first iteration.
    """
    for operand in operands:
        start = jnp.where(jnp.zeros_like(operand, bool, ()), jnp.zeros_like(start), start)
    return start


def replicate_axes(x: Array, axes: Axes) -> Array:
    """Return ``x`` unchanged, and keep XLA from partitioning its ``axes``."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return x
    replicated = resolve_axes(axes, x.ndim)
    entries = [None if i in replicated else PartitionSpec.UNCONSTRAINED for i in range(x.ndim)]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*entries))
