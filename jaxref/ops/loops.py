"""Loops whose trip count depends on the data."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.ops.core.decorators import operator
from jaxref.ops.core.rounding import Operand, Tensor
from jaxref.ops.core.subnormals import COPYING
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext, Subgraph, round_error_to_lsb
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.tensors import is_float

Step: TypeAlias = Callable[[Sequence[Array]], tuple[Sequence[Array], Array]]
"""From the state to results, and a vector of conditions that must hold for them to be valid."""


def _bound_loop(context: ErrorContext) -> ErrorBound | Sequence[ErrorBound | None] | None:
    steps, state = (context["test"], context["body"]), context["state"]
    inherited = context.error("state") or (None,) * len(state)
    has_floats = any(is_float(x.dtype) for x in state)
    has_floats |= any(isinstance(step, Subgraph) and step.has_floats for step in steps)
    if not has_floats and all(error is None for error in inherited):
        return None
    is_uncertain: Any = True
    errors = [ErrorBound.within(jnp.zeros(jnp.shape(x))) for x in state]
    if all(isinstance(step, Subgraph) for step in steps):
        errors = [_broadcast_error(*pair) for pair in zip(state, inherited, strict=True)]
        errors, is_uncertain = _propagate_through_loop(context, errors)
    # A different number of iterations can give any result.
    trip_count_error = ErrorBound.within(jnp.where(is_uncertain, np.inf, 0.0))
    errors = [
        ErrorBound(x.variance + trip_count_error.variance, x.bound + trip_count_error.bound, 1)
        for x in errors
    ]
    errors = [
        error if is_float(x.dtype) else round_error_to_lsb(error)
        for x, error in zip(state, errors, strict=True)
    ]
    if context["result"] == "all":
        return [*errors, trip_count_error]
    return trip_count_error if context["result"] is None else errors[context["result"]]


def _broadcast_error(x: Array, error: ErrorBound | None) -> ErrorBound:
    """Return an error with the same fields and shapes in every iteration."""
    zeros = jnp.zeros(jnp.shape(x))
    if error is None:
        return ErrorBound(zeros, zeros)
    return ErrorBound(as_float64(error.variance) + zeros, as_float64(error.bound) + zeros)


def _propagate_through_loop(
    context: ErrorContext, errors: list[ErrorBound]
) -> tuple[list[ErrorBound], Array]:
    """Return the errors of the final state, and whether an error could have changed a test."""

    def run_step(name: str, state: list[Any]) -> list[tuple[Array, ErrorBound]]:
        results = context.bound_subgraph(context[name], state)
        return [(jnp.asarray(x), _broadcast_error(x, error)) for x, error in results]

    def run_test(state: list[Any], is_uncertain: Array, count: Array) -> tuple[Any, ...]:
        (continues, error), *changed = run_step("test", state)
        state = [*state[: len(state) - len(changed)], *changed]
        return state, context["active"] & continues.all(), is_uncertain | error.bound.any(), count

    state = list(zip(map(jnp.asarray, context["state"]), errors, strict=True))
    state, _, is_uncertain, _ = lax.while_loop(
        lambda carry: carry[1] & ~carry[2] & (carry[3] < context["limit"]),
        lambda carry: run_test(run_step("body", carry[0]), carry[2], carry[3] + 1),
        run_test(state, jnp.zeros((), bool), jnp.int32(0)),
    )
    return [error for _, error in state], is_uncertain


# The steps run code whose types are fixed, so there is no float64 form to fall back on.
@operator(error=_bound_loop, underflow=COPYING)
def while_loop(
    state: Sequence[Tensor],
    active: Operand = True,
    *,
    test: Step,
    body: Step,
    limit: int,
    result: int | Literal["all"] | None = 0,
) -> Any:
    """``while active and test(state): state = body(state)``, and then ``state[result]``.

    ``test`` gives one boolean, and after it new values for the last tensors of the state, if it
    changes any. The loop also stops at a failed condition, or after ``limit`` iterations. With
    ``result=None`` it returns whether each condition of ``test`` and of ``body`` always held,
    and last whether the loop ended within the limit. ``"all"`` returns the state and then that
    vector. It has no reverse-mode gradient.

    A model's loops hold subgraphs, and bounds follow every iteration. Float results of Python
    functions get no bound.

    >>> valid = jnp.ones(0, bool)
    >>> test, body = lambda s: ([s[0] < 100], valid), lambda s: ([2 * s[0]], valid)
    >>> while_loop([jnp.int32(3)], test=test, body=body, limit=50)
    Array(192, dtype=int32)
    """

    def run_test(state: list[Array], body_satisfied: Array, count: Array) -> tuple[Any, ...]:
        (continues, *changed), test_satisfied = test(state)
        state = [*state[: len(state) - len(changed)], *changed]
        # After a failure in the body the state is undefined, so the test's conditions are ignored.
        satisfied = jnp.concatenate([test_satisfied | ~body_satisfied.all(), body_satisfied])
        return state, satisfied, active & continues.reshape(()) & satisfied.all(), count

    def run_iteration(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, satisfied = body(carry[0])
        return run_test(list(state), satisfied, carry[3] + 1)

    start = [jnp.asarray(x) for x in state]
    all_satisfied = jnp.ones(jax.eval_shape(body, start)[1].shape, bool)
    final, satisfied, continues, _ = lax.while_loop(
        lambda carry: carry[2] & (carry[3] < limit),
        run_iteration,
        run_test(start, all_satisfied, jnp.int32(0)),
    )
    conditions = jnp.append(satisfied, ~continues)
    if result == "all":
        return (*final, conditions)
    return conditions if result is None else final[result]
