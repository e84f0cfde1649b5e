"""The table of ONNX operators, and the helpers that their lowering functions share.

A lowering function takes the operator's inputs by position and its attributes by name, including
the defaults of the model's opset. It may also declare a ``call`` parameter. Tensors are symbols,
or NumPy arrays during constant folding of shape arithmetic.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.ops.core.rounding import F32, F64, Tensor
from jaxref.tensors import bit_width, is_float

MAX_GENERATED_ELEMENTS = 1 << 28
"""The maximum element count of a tensor that is generated from its shape."""

T = TypeVar("T")
LowerFunction: TypeAlias = Callable[..., Any]

Static: TypeAlias = Annotated[Any, "static"]
"""Marks an input whose values are required at compile time. It is passed as a NumPy array, or as a
list or number in the opsets where it is an attribute."""


@dataclass(frozen=True)
class Call:
    """The context of a lowering function, in addition to its inputs and attributes."""

    version: int
    """The opset in which the operator last changed."""
    output_names: tuple[str, ...]
    """The node's output names. An omitted output is named ""."""
    require: Callable[..., None]
    """Adds a precondition for a defined result: ``(condition, rule[, error type])``."""
    add_constant: Callable[[np.ndarray], Tensor]
    """Adds an array to the graph as a constant, so that operators on it get error bounds."""


@dataclass(frozen=True)
class Translation:
    """The lowering of one ONNX operator to core operators."""

    lower: LowerFunction
    core: tuple[str, ...]
    """The core operators that it emits, excluding those that only reshape or convert."""
    note: str
    """Unsupported cases, and differences from the core operator's defaults."""
    parameters: frozenset[str]
    """The parameter names that ``lower`` accepts."""
    static_indices: frozenset[int]
    """The indices of the inputs whose values are required at compile time."""


TABLE: dict[str, Translation] = {}


def register_lowering(
    name: str, core: str = "", note: str = "", forwards_to: LowerFunction | None = None
) -> Callable[[LowerFunction], LowerFunction]:
    """Add a lowering function to ``TABLE``. ``core`` lists its core operators, space-separated.

    ``forwards_to`` is the function that receives its remaining keyword attributes.
    """

    def add_translation(lower: LowerFunction) -> LowerFunction:
        parameters = inspect.signature(lower).parameters
        names = frozenset({*parameters, *inspect.signature(forwards_to or lower).parameters})
        static_indices = frozenset(
            index for index, each in enumerate(parameters.values()) if each.annotation is Static
        )
        TABLE[name] = Translation(lower, tuple(core.split()), note, names, static_indices)
        return lower

    return add_translation


def look_up_attribute(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    """Return ``choices[value]``. Raise ``UnsupportedError`` if ``value`` is not a key."""
    if value not in choices:
        supported = ", ".join(map(repr, choices))
        raise UnsupportedError(f"{name}={value!r} is not one of the supported values: {supported}")
    return choices[value]


def to_list(values: Static) -> list[Any]:
    """Return a static input as a flat list, which is empty if the input is omitted."""
    return [] if values is None else np.ravel(values).tolist()


def to_scalar(name: str, values: Static) -> Any:
    """Return the only element of a static input."""
    if np.size(values) != 1:
        raise JaxrefError(f"{name} must have one element, got shape {list(np.shape(values))}")
    return to_list(values)[0]


def validate_generated_size(element_count: float) -> None:
    """Reject a tensor that is generated from its shape and has too many elements."""
    if element_count > MAX_GENERATED_ELEMENTS:
        raise UnsupportedError(
            f"the result has {element_count} elements, which exceeds the limit of"
            f" {MAX_GENERATED_ELEMENTS:,}"
        )


def normalize_axis(axis: int, rank: int) -> int:
    """Return ``axis`` as a non-negative index."""
    if not -rank <= axis < rank:
        raise JaxrefError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def reshape_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Apply ``ops.reshape``, unless ``x`` already has ``shape``."""
    if tuple(shape) == x.shape:
        return x
    return x.reshape(shape) if isinstance(x, np.ndarray) else ops.reshape(x, shape=shape)


def flatten_tensor(x: Tensor) -> Tensor:
    """Return ``x`` reshaped to rank 1."""
    return reshape_tensor(x, [math.prod(x.shape)])


def permute_axes(x: Tensor, order: Sequence[int]) -> Tensor:
    """Apply ``ops.transpose``, unless ``order`` is the identity permutation."""
    return x if list(order) == list(range(x.ndim)) else ops.transpose(x, order=order)


def convert_dtype(x: Tensor, dtype: Any) -> Tensor:
    """Apply ``ops.cast`` with ONNX semantics: float-to-integer conversion truncates."""
    if x is None or x.dtype == dtype:
        return x
    return ops.cast(x, dtype=dtype, rounding="half_even" if is_float(dtype) else "toward_zero")


def slice_axis(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """Return ``x[start:stop:step]`` along ``axis``. ``step`` must be positive."""
    if (start, stop, step) == (0, x.shape[axis], 1):
        return x
    if isinstance(x, np.ndarray):
        return x[(slice(None),) * axis + (slice(start, stop, step),)]
    starts, stops, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    starts[axis], stops[axis], steps[axis] = start, stop, step
    return ops.strided_slice(x, starts=starts, stops=stops, steps=steps)


def compute_in_float(lower: LowerFunction) -> LowerFunction:
    """Make a composite lowering compute in float32 or wider, and round its result once.

    All inputs must have the same dtype. Integers are computed in float64.
    """

    @functools.wraps(lower)
    def lower_in_float(*inputs: Tensor, **attributes: Any) -> Tensor:
        dtype = inputs[0].dtype
        working_dtype = F32 if is_float(dtype) and bit_width(dtype) <= 32 else F64
        return convert_dtype(
            lower(*(convert_dtype(x, working_dtype) for x in inputs), **attributes), dtype
        )

    return lower_in_float
