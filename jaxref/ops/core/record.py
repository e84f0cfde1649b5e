"""The records of core operators and of their variants, and the tables that hold them."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_origin

import jax
import numpy as np
from jax import Array

from jaxref import cache
from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import (
    Arguments,
    convert_array,
    convert_attribute,
    copy_array,
    is_narrow_float,
    round_arithmetic_scalar,
    round_scalar,
)
from jaxref.ops.core.axis_mapping import AxisMapping, map_no_axes
from jaxref.ops.core.element_trace import (
    Explainer,
    explain_from_slices,
)
from jaxref.ops.core.input_constraints import InputConstraints
from jaxref.ops.core.promotion import Promotion
from jaxref.ops.core.rounding import (
    F32,
    F64,
    Tensor,
    get_working_type,
    round_to,
    widen_float,
)
from jaxref.ops.core.settings import isolate_settings
from jaxref.ops.core.sharding import apply_with_sharding
from jaxref.ops.core.subnormals import (
    MIN_EXPONENT,
    UNKNOWN_UNDERFLOW,
    Underflow,
    UnderflowCall,
    UnderflowTrait,
    create_subnormal_error,
    detect_underflow,
    get_exponent_range,
    get_min_exponent,
    has_small_values,
    mark_flushed_results,
)
from jaxref.ops.core.validation import Symbolic, is_traced, reject_truncation
from jaxref.ops.error_bounds.gradients import (
    GradientErrorRule,
)
from jaxref.ops.error_bounds.model import ErrorContext, ErrorRule
from jaxref.ops.error_bounds.rules import bound_unknown
from jaxref.ops.error_bounds.subgradients import SubgradientRule
from jaxref.tensors import bit_width, is_float

Category = Literal[
    "arithmetic",
    "elementwise",
    "quantization",
    "movement",
    "contraction",
    "reduction",
    "normalization",
    "selection",
    "other",
]
"""What an operator does with its operands' elements.

``"elementwise"`` and ``"arithmetic"`` map the elements at one index, after broadcasting; the second
also has a derivative that needs no library function. ``"quantization"`` does so with parameters
along an axis. ``"movement"`` copies elements, and ``"selection"`` picks some by their order.
``"contraction"`` sums the products of its first two operands, and ``"reduction"`` combines many
elements of one.
"""


@dataclass(frozen=True, eq=False)
class Variant:
    """A named way in which real implementations differ. ``ops/catalogue`` holds them all."""

    name: str
    summary: str
    rewrite: Callable[[Any, str], Tensor | None]
    """From a call and one of the forms to the variant's result, or to None if it cannot apply."""
    operators: tuple[str, ...]
    """The core operators that it is a variant of; empty for all."""
    forms: tuple[str, ...]
    needs_quantized_operands: bool
    """Whether a float operator on dequantized tensors must first be restated on integers."""
    edge: Literal["input", "output"] | None
    """For a mismatch at an interface, the end of a region at which it can occur."""
    allow: Mapping[str, Any]
    """The fields of ``Allowances`` that a device with this variant needs."""
    describe: Callable[[str, list[np.dtype], bool], str | None] | None
    """From the form, the operands' types and whether the match is bit-exact, to the summary of a
    diagnosis, or to None if that match identifies nothing. The default is ``summary``."""
    is_hardware: bool
    """Whether it models correct hardware, and so is not a fault that test vectors look for."""


def widen_type_attributes(arguments: Arguments, dtype: np.dtype) -> dict[str, Any]:
    """Return ``arguments`` with float64 for ``dtype`` and ``accumulator``, for a float result."""
    names = ("dtype", "accumulator") if is_float(dtype) else ()
    return {**arguments, **{name: F64 for name in names if name in arguments}}


@dataclass(frozen=True)
class GradientCall:
    """A request for the gradient of one call, for the operand ``wrt``."""

    operator: "Operator"
    arguments: Arguments
    wrt: str
    dy: Any
    """The cotangent of the result, or a tuple with one or None for each result."""
    build_gradient: Callable[..., Any]
    """From another operand's name, and keywords that replace arguments, to its gradient."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def create_unsupported_error(self) -> JaxrefError:
        """Return the error for a gradient that has no backward operator."""
        return JaxrefError(f"there is no backward operator for {self.wrt} of {self.operator.name}")


@dataclass(frozen=True, eq=False)
class Operator:
    """Everything that is known about a core operator.

    ``function`` returns one array, or a tuple of several. Every default may cost speed or a
    verdict, and none gives a wrong result. ``_CATEGORY_DEFAULTS`` has those that a category sets.
    """

    name: str
    function: Callable[..., Any]
    category: Category = "other"
    error: ErrorRule = bound_unknown
    reads_actual: bool = False
    """Whether the error rule sees the device's results, to reject a near but infeasible one."""
    select_reference: Callable[[ErrorContext], Sequence[Array]] | None = None
    """Where several results are valid, returns those closest to the device's, as the reference."""
    check: Callable[[Arguments], None] = lambda _arguments: None
    """Rejects operand values that have no meaning, wherever they are known before compiling."""
    promotion: Promotion = field(default_factory=Promotion)
    axis_mapping: AxisMapping = map_no_axes
    input_constraints: InputConstraints = field(default_factory=InputConstraints)
    explain_element: Explainer = explain_from_slices
    vjp_rule: Callable[[GradientCall], Any] | None = None
    """Builds a gradient from operators, or returns None to leave it to ``jax.vjp``."""
    gradient_error: GradientErrorRule | None = None
    """The error rule of a gradient that ``jax.vjp`` computes. Without one it is rejected."""
    subgradients: SubgradientRule | None = None
    """The other gradients that conform at a kink. Without it, only that of ``jax.vjp`` does."""
    get_input_step: Callable[[Arguments], Array] | None = None
    """For a quantizer, the change in ``x`` that moves each result by 1 LSB."""
    underflow: Underflow = UNKNOWN_UNDERFLOW
    widen_attributes: Callable[[Arguments, np.dtype], dict[str, Any]] = widen_type_attributes
    """From a call and its result's type, to the arguments with which it does not round that."""

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of the result follows from the broadcast operands at its index."""
        return self.category in ("arithmetic", "elementwise")

    @property
    def variants(self) -> dict[str, Variant]:
        """The catalogued variants that are particular to this operator."""
        return {name: each for name, each in CATALOGUE.items() if self.name in each.operators}

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The operator's parameters."""
        return inspect.signature(self.function, eval_str=True)

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the parameters that take tensors."""
        parameters = self.signature.parameters.values()
        return tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)

    @functools.cached_property
    def real_attributes(self) -> tuple[str, ...]:
        """The attributes annotated ``float``. Each may be a traced scalar, as an operand is."""
        parameters = self.signature.parameters.values()
        return tuple(
            x.name for x in parameters if x.kind is x.KEYWORD_ONLY and x.annotation is float
        )

    def list_operands(self, arguments: Arguments) -> list[str]:
        """Return ``operands``, and the real attributes that are tensors in this call."""
        return [
            *self.operands,
            *(x for x in self.real_attributes if hasattr(arguments[x], "dtype")),
        ]

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
        """Name every argument of a call, fill in defaults, and make the attributes hashable."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise JaxrefError(str(error)) from None
        bound.apply_defaults()
        arguments = {
            name: self._convert_operand(name, value)
            if name in self.operands
            else convert_attribute(self.signature.parameters[name], value)
            for name, value in bound.arguments.items()
        }
        return self._convert_scalars(arguments)

    def accumulator(self, arguments: Arguments) -> np.dtype:
        """Return the type in which this call sums or otherwise computes its result."""
        operands = jax.tree.leaves([arguments[name] for name in self.operands])
        types = [operand.dtype for operand in operands if hasattr(operand, "dtype")]
        floats = [dtype for dtype in types if is_float(dtype)]
        return get_accumulator_type(arguments.get("accumulator"), *(floats or types[:2]))

    def apply(self, arguments: Arguments) -> Any:
        """Trace one call, from bound arguments."""
        return self.function(**arguments)

    def compute(self, arguments: Arguments) -> Any:
        """Compile and run one call, from bound arguments."""
        self.check(arguments)
        return self.execute(arguments)

    def execute(self, arguments: Arguments) -> Any:
        """``compute`` without validating the operands' values."""
        arrays = {
            name: jax.tree.map(copy_array, arguments[name])
            for name in self.list_operands(arguments)
            if not isinstance(arguments[name], int | float | None)
        }
        fixed = {name: value for name, value in arguments.items() if name not in arrays}

        def run_compiled(method: Callable[..., Any], *dtypes: np.dtype) -> Any:
            def apply_method(arrays: Arguments) -> Any:
                return apply_with_sharding(
                    lambda named: method(named, *dtypes), arrays, fixed, self.axis_mapping
                )

            # An operand that gives only a shape is kept, since it may also give the devices.
            return _COMPILED_CALLS.get_or_compute(
                (method, fixed, dtypes), lambda: jax.jit(apply_method, keep_unused=True)
            )(arrays)

        if is_traced(arrays):
            jax.tree.map(reject_truncation, arrays)
            return run_compiled(self.apply)
        # No transformation awaits the result, so 64 bits can be enabled for this call alone.
        with isolate_settings(), jax.core.eval_context():
            if not self._is_near_underflow(arguments):
                return run_compiled(self.apply)
            result, underflows, underflows_float64 = run_compiled(self._apply_and_detect_underflow)
            if underflows_float64:
                raise create_subnormal_error()
            dtypes = [x.dtype for x in jax.tree.leaves(result)]
            return run_compiled(self.apply_in_float64, *dtypes) if underflows else result

    def apply_in_float64(self, arguments: Arguments, *dtypes: np.dtype) -> Any:
        """``apply`` with narrower subnormals kept, rounding once to the results' ``dtypes``."""
        if not self.underflow.may_flush(arguments):
            return self.apply(arguments)
        widened = self.widen_attributes(arguments, dtypes[0])
        promoted = self.promotion.get_dtype(arguments)
        for name in self.list_operands(arguments):
            x = arguments[name]
            if hasattr(x, "dtype"):
                widened[name] = widen_float(x) if is_float(x.dtype) else x
            elif promoted is not None and name in self.promotion.operands and is_float(promoted):
                widened[name] = np.asarray(round_arithmetic_scalar(x, promoted), F64)
        results, structure = jax.tree.flatten(self.apply(widened))
        return jax.tree.unflatten(structure, map(round_to, results, dtypes))

    def _is_near_underflow(self, arguments: Arguments) -> bool:
        if not self.underflow.may_flush(arguments):
            return False
        values = {
            name: np.asarray(x) if isinstance(x, Array) else x for name, x in arguments.items()
        }
        ranges = {
            name: get_exponent_range(x)
            for name, x in values.items()
            if isinstance(x, float | np.ndarray)
        }
        # The caller may amplify the result, and gelu's is subnormal from about -10.
        if self.underflow.has_trait(UnderflowTrait.DECAYING) and ranges.get("x", (0, 0))[1] >= 3:
            return True
        if any(getattr(x, "dtype", F32) == F64 for x in values.values()):
            return True
        return self.underflow.estimate_min_exponent(ranges, arguments) < MIN_EXPONENT[F32]

    def _apply_and_detect_underflow(self, arguments: Arguments) -> tuple[Any, Any, Any]:
        """Return the results, and whether XLA may have flushed a narrower or a float64 value."""
        results, flags = self.apply(arguments), [False, False]
        for x in (arguments[name] for name in self.operands if hasattr(arguments[name], "dtype")):
            flags[int(x.dtype == F64)] |= has_small_values(x, get_min_exponent(x))
        first = jax.tree.leaves(results)[0]
        call = UnderflowCall(arguments, first, self.apply, lambda x: get_min_exponent(arguments[x]))
        is_marked = self.underflow.has_trait(UnderflowTrait.ABSOLUTE_BOUND) and first.dtype == F64
        flags[int(first.dtype == F64)] |= detect_underflow(self.underflow, call, is_marked)
        if is_marked:
            results = mark_flushed_results(arguments, results, self.apply)
        return results, flags[0], flags[1]

    def _convert_operand(self, name: str, value: Any) -> Any:
        parameter = self.signature.parameters[name]
        has_number_default = isinstance(parameter.default, int | float)
        if value is None and (has_number_default or name in self.promotion.operands):
            raise JaxrefError(f"{name} must be a tensor or a number, not None")
        if get_origin(parameter.annotation) is Sequence:
            return tuple(_as_operand(item, name) for item in value)
        return _as_operand(value, name)

    def _is_float64_call(self, arguments: Arguments) -> bool:
        """Tell whether a ``numpy.float64`` scalar keeps its type, or counts as a Python number.

        NumPy functions of Python numbers return such scalars, so they do not widen a result.
        """
        if any(map(is_narrow_float, jax.tree.leaves([arguments[x] for x in self.operands]))):
            return False
        values = jax.tree.leaves([arguments[x] for x in self.promotion.operands or self.operands])
        types = [x.dtype for x in values if not isinstance(x, int | float)]
        return not types or F64 in types

    def _convert_scalars(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Round each Python number to the type in which the call uses it."""
        for name in (name for name in self.operands if isinstance(arguments[name], np.float64)):
            convert = np.asarray if self._is_float64_call(arguments) else float
            arguments[name] = convert(arguments[name])
        types = [getattr(arguments[name], "dtype", None) for name in self.operands]
        tensor_types = [dtype for dtype in types if dtype is not None]
        declared = [arguments.get("dtype") or F32, arguments.get("accumulator") or F32]
        working = F64 if not tensor_types or F64 in tensor_types + declared else F32
        promoted = self.promotion.get_dtype(arguments)
        for name in (name for name in self.operands if isinstance(arguments[name], int | float)):
            if promoted is not None and name in self.promotion.operands:
                if is_float(promoted):
                    dtype = working if self.promotion.arithmetic else promoted
                    arguments[name] = round_scalar(arguments[name], dtype)
            elif isinstance(x := arguments[name], float) and (x % 1 or "zero_point" not in name):
                arguments[name] = round_scalar(arguments[name], working)
        return arguments


OPERATORS: dict[str, Operator] = {}
CATALOGUE: dict[str, Variant] = {}

_COMPILED_CALLS = cache.MemoryCache(1024)


def get_accumulator_type(accumulator: np.dtype | None, *operands: np.dtype) -> np.dtype:
    """Return ``accumulator``, or else float32 or wider, int32, or int64 for 16-bit integers."""
    if accumulator is not None:
        return accumulator
    if floats := [get_working_type(dtype) for dtype in operands if is_float(dtype)]:
        return max(floats, key=bit_width)
    widest = max(map(bit_width, operands), default=32)
    return np.dtype(np.int64 if widest in (16, 64) else np.int32)


def _as_operand(value: Any, name: str) -> Any:
    if value is None or isinstance(value, Symbolic | Array | int | float):
        return value
    return convert_array(value, name)
