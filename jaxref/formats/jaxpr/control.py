"""Primitives that call other jaxprs. All are inlined, so that every step has an error bound."""

from collections.abc import Sequence
from typing import Any

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.jaxpr.operator_calls import OPERATOR_CALL, OperatorCall
from jaxref.formats.jaxpr.shapes import stack_tensors
from jaxref.formats.jaxpr.table import Equation, lowers, reshape, slice_axis
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import is_float

MAX_SCAN_LENGTH = 1024


@lowers(OPERATOR_CALL.name)
def _lower_operator_call(_equation: Equation, *operands: Tensor, call: OperatorCall) -> Any:
    return call.apply(operands)


@lowers("jit", "remat2", "checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _lower_call(equation: Equation, *operands: Tensor, **parameters: Any) -> list[Tensor]:
    # The other parameters concern compiling and differentiating.
    return equation.call_jaxpr(parameters.get("jaxpr") or parameters["call_jaxpr"], operands)


@lowers("scan")
def _lower_scan(
    equation: Equation,
    *operands: Tensor,
    jaxpr: Any,
    length: int,
    num_consts: int,
    num_carry: int,
    reverse: bool,
) -> list[Tensor]:
    if not 0 < length <= MAX_SCAN_LENGTH:
        raise UnsupportedError(f"is unrolled, so length={length} must lie in 1..{MAX_SCAN_LENGTH}")
    shared, carry = operands[:num_consts], list(operands[num_consts : num_consts + num_carry])
    sequences, steps = operands[num_consts + num_carry :], {}
    for index in range(length)[:: -1 if reverse else 1]:
        slices = [reshape(slice_axis(x, 0, index, index + 1), x.shape[1:]) for x in sequences]
        results = equation.call_jaxpr(jaxpr, [*shared, *carry, *slices])
        carry, steps[index] = results[:num_carry], results[num_carry:]
    ordered = zip(*(steps[index] for index in range(length)), strict=True)
    return [*carry, *(stack_tensors(tensors, 0) for tensors in ordered)]


@lowers("platform_index")
def _lower_platform_index(equation: Equation, *, platforms: Sequence[Any]) -> Tensor:
    if None not in platforms:
        raise UnsupportedError(f"has branches for {platforms}, and no default one")
    return equation.constants.add_filled(platforms.index(None), (), equation.dtype)


@lowers("cond")
def _lower_cond(
    equation: Equation,
    index: Tensor,
    *operands: Tensor,
    branches: Sequence[Any],
    branches_platforms: Any = None,
) -> list[Tensor]:
    """Compute every branch, and select the results of one."""
    if (known_index := equation.constants.get_scalar(index)) is not None:
        return equation.call_jaxpr(branches[known_index], operands)
    results: list[Tensor] = []
    for branch_index, branch in enumerate(branches):
        is_taken = ops.equal(index, branch_index)
        # Selecting the operands too keeps NaN gradients of the other branches out of the sum.
        guarded = [ops.select(is_taken, x, 1.0) if is_float(x.dtype) else x for x in operands]
        values = equation.call_jaxpr(branch, guarded)
        pairs = zip(values, results, strict=False)
        results = [ops.select(is_taken, *pair) for pair in pairs] if results else values
    return results
