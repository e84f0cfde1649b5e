"""Calling a function that needs jaxref's JAX settings from inside the user's transformations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import export, lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, use_abstract_mesh

from jaxref.ops.core.guards import materialize
from jaxref.ops.core.settings import isolate_settings


def isolate_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function`` of trees of arrays, computed under ``isolate_settings`` wherever called.

    Entering that scope inside the function is not enough: JAX applies batching and lowering rules
    later, under the caller's settings, and they then narrow 64-bit types. So the function is
    batched and lowered in the scope, and the caller's program gets the finished StableHLO.
    Its results are constants to ``grad``, and none may have a 64-bit type.
    """
    call_isolated = _lower_in_isolation(function)

    @jax.jit
    def call(*arguments: Any) -> Any:
        results = call_isolated(*lax.stop_gradient(arguments))
        # shard_map would take an exported call's results to be equal on all devices. This constant,
        # which XLA folds, varies over the same mesh axes as the arguments.
        is_zero = sum((x != x).any() & False for x in jax.tree.leaves(arguments)) == 0
        return jax.tree.map(lambda x: lax.select(is_zero, x, x), results)

    return call


def _lower_in_isolation(function: Callable[..., Any]) -> Callable[..., Any]:
    @custom_vmap
    def call(*arguments: Any) -> Any:
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        # Fused with their producers, the arguments could skip the rounding to their types.
        program = jax.jit(lambda *arguments: function(*jax.tree.map(materialize, arguments)))
        with isolate_settings(), use_abstract_mesh(AbstractMesh((), ())):
            exported = export.export(program)(*specs)
        return exported.call(*arguments)

    @call.def_vmap
    def call_batched(_size: int, is_batched: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        results = _lower_in_isolation(jax.vmap(function, axes))(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return call
