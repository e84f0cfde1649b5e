"""Keeping each call of ``jaxref.ops`` as one equation of a jaxpr, instead of its implementation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxref.errors import UnsupportedError
from jaxref.graph.builder import GraphBuilder
from jaxref.ops.core.decorators import CALL_INTERCEPTOR
from jaxref.tensors import TensorSpec

OPERATOR_CALL = Primitive("jaxref_operator")
OPERATOR_CALL.multiple_results = True

# This is part of the key of JAX's caches, and differs for each trace. So a nested jit or loop body
# is always traced again, from the current globals, and the caller never gets OPERATOR_CALL.
_use_trace_id = jax.make_user_context(0)
_TRACE_IDS = count(1)


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """A call of an operator, whose traced arguments are the equation's operands."""

    function: Callable[..., Any]
    structure: Any
    leaves: Sequence[Any]
    """The flattened arguments, with None for each traced one."""

    def apply(self, operands: Sequence[Any]) -> Any:
        """Call the operator with ``operands`` for the traced arguments."""
        remaining = iter(operands)
        leaves = [next(remaining) if x is None else x for x in self.leaves]
        args, kwargs = self.structure.unflatten(leaves)
        with set_interceptor(None):
            return self.function(*args, **kwargs)

    def infer_results(self, operands: Sequence[Any]) -> Any:
        """Return symbols with the shapes and types of the results."""
        builder = GraphBuilder(validating=True)
        specs = (TensorSpec(str(i), x.shape, x.dtype) for i, x in enumerate(operands))
        return self.apply(list(map(builder.add_input, specs)))


@contextmanager
def intercept_operator_calls() -> Iterator[None]:
    """Within the block, an operator that is called on tracers binds ``OPERATOR_CALL``."""
    with _use_trace_id(next(_TRACE_IDS)), set_interceptor(_bind_call):
        yield


def calls_operators(function: Callable[..., Any], specs: Sequence[TensorSpec]) -> bool:
    """Tell whether ``function`` calls ``jaxref.ops`` by name, and not only Python's operators."""
    called = []

    def record_call(operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        called.append(operator)
        return _bind_call(operator, args, kwargs)

    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in specs]
    # The function need not be valid in JAX.
    with suppress(Exception), intercept_operator_calls(), set_interceptor(record_call):
        jax.eval_shape(lambda *tensors: function(*tensors), *arguments)
    return bool(called)


@contextmanager
def set_interceptor(interceptor: Callable[..., Any] | None) -> Iterator[None]:
    """Within the block, ``interceptor(operator, args, kwargs)`` replaces each operator call."""
    token = CALL_INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        CALL_INTERCEPTOR.reset(token)


def _bind_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves, structure = jax.tree.flatten((args, kwargs))
    operands = [x for x in leaves if isinstance(x, Tracer)]
    call = OperatorCall(function, structure, [None if isinstance(x, Tracer) else x for x in leaves])
    if not operands:
        with _use_trace_id(0):
            return call.apply(())
    results = jax.tree.structure(call.infer_results(operands))
    return jax.tree.unflatten(results, OPERATOR_CALL.bind(*operands, call=call))


@OPERATOR_CALL.def_abstract_eval
def _infer_types(*operands: Any, call: OperatorCall) -> list[ShapedArray]:
    return [ShapedArray(x.shape, x.dtype) for x in jax.tree.leaves(call.infer_results(operands))]


def _batch_call(
    operands: Sequence[Any], axes: Sequence[int | None], *, call: OperatorCall
) -> tuple[list[Any], list[int]]:
    """Call the operator once for each index, since its attributes refer to unbatched axes."""
    pairs = list(zip(operands, axes, strict=True))
    length = next(x.shape[axis] for x, axis in pairs if axis is not None)

    def call_at(index: int) -> Any:
        slices = (
            x if axis is None else jax.lax.index_in_dim(x, index, axis, keepdims=False)
            for x, axis in pairs
        )
        return OPERATOR_CALL.bind(*slices, call=call)

    results = [jnp.stack(each) for each in zip(*map(call_at, range(length)), strict=True)]
    return results, [0] * len(results)


def _reject_differentiation(*_operands: Any, call: OperatorCall) -> None:
    raise UnsupportedError(
        f"JAX cannot differentiate ops.{call.function.__name__} inside a traced function, or beside"
        " a custom derivative. Trace the forward function, and call model.vjp()"
    )


batching.primitive_batchers[OPERATOR_CALL] = _batch_call
ad.primitive_jvps[OPERATOR_CALL] = _reject_differentiation
