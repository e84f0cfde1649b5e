"""The table of ATen operators that have a lowering, and what their lowerings share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxref import ops
from jaxref.graph.builder import GraphBuilder
from jaxref.ops.core.rounding import Tensor, get_working_type
from jaxref.tensors import is_float

Lowering: TypeAlias = Callable[..., Any]
"""From a ``Call`` and the arguments of the operator's schema, to its result.

Several results are a tuple, in which a function without parameters stands for a result that is
built only if it is read. A result that is None or left out at the end is unsupported.
"""
LoweringT = TypeVar("LoweringT", bound=Lowering)

RANDOM_MESSAGE = "the result is random; call module.eval(), or pass the mask or noise as an input"

TABLE: dict[str, Lowering] = {}
"""The lowerings by overload name, such as ``aten.add.Tensor``."""


@dataclass(frozen=True)
class Call:
    """One call of an ATen operator, with the shape and type that PyTorch gives its first result."""

    builder: GraphBuilder
    shape: tuple[int, ...]
    dtype: np.dtype
    has_cpu_scalar: bool = False
    """Whether the second argument is a 0-d tensor on the CPU."""

    def promote(self, x: Any) -> Any:
        """Convert a tensor, a Python number or None to the result's type."""
        return convert_operand(x, self.dtype)

    def fill(self, value: float) -> Tensor:
        """Return a tensor of the result's shape and type, with ``value`` in every element."""
        # A float constant would be listed among the model's parameters.
        is_boolean = str(float(value)) in ("0.0", "1.0")
        with np.errstate(over="ignore"):
            scalar = np.asarray(value).astype(np.bool_ if is_boolean else self.dtype)
        return broadcast_to(self.promote(self.builder.add_constant(scalar)), self.shape)


def register_lowering(overloads: str) -> Callable[[LoweringT], LoweringT]:
    """Register a lowering for space-separated ``overloads``, where ``.default`` is implied."""

    def register_function(function: LoweringT) -> LoweringT:
        for overload in overloads.split():
            TABLE[f"aten.{overload}" + ".default" * ("." not in overload)] = function
        return function

    return register_function


def compute_in_working_type(lowering: Lowering) -> Lowering:
    """Make a lowering of several steps compute in at least float32, and round once."""

    @functools.wraps(lowering)
    def lower_widened(call: Call, *args: Any, **kwargs: Any) -> Tensor:
        widened = replace(call, dtype=get_working_type(call.dtype))
        return call.promote(lowering(widened, *args, **kwargs))

    return lower_widened


def convert_operand(x: Any, dtype: np.dtype) -> Any:
    """Convert as PyTorch does, which truncates a float to an integer. None stays None."""
    if isinstance(x, int | float):
        return float(x) if is_float(dtype) else bool(x) if dtype == np.bool_ else int(x)
    if x is None or x.dtype == dtype:
        return x
    if is_float(x.dtype) and dtype.name == "float8_e4m3fn":
        # PyTorch saturates to this type, without changing the gradient.
        x, largest = convert_operand(x, get_working_type(x.dtype)), float(jnp.finfo(dtype).max)
        x = ops.straight_through(ops.clamp(x, -largest, largest), x)
    truncates = is_float(x.dtype) and not is_float(dtype)
    return ops.cast(x, dtype=dtype, rounding="toward_zero" if truncates else "half_even")


def reshape(x: Tensor, shape: Any) -> Tensor:
    """``ops.reshape``, without a node where ``x`` has that shape."""
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=shape)


def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """``ops.broadcast_to``, without a node where ``x`` has that shape."""
    return x if x.shape == tuple(shape) else ops.broadcast_to(x, shape=shape)


def slice_axis(x: Tensor, axis: int, selection: slice) -> Tensor:
    """Return ``selection`` of one axis of ``x``. Its step is positive."""
    starts, stops, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    starts[axis], stop, steps[axis] = selection.indices(x.shape[axis])
    stops[axis] = max(stop, starts[axis])
    if (starts[axis], stops[axis], steps[axis]) == (0, x.shape[axis], 1):
        return x
    return ops.strided_slice(x, starts=starts, stops=stops, steps=steps)


def stop_gradient(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Return the values of ``x`` as a tensor through which no gradient flows."""
    if not is_float(x.dtype):
        return x
    return ops.straight_through(x, Call(builder, x.shape, x.dtype).fill(0))
