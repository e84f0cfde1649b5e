"""The decorators that make a core operator, or a composite one, from a function.

In an operator's signature the positional parameters are operands, and the keyword-only ones are
attributes, which are fixed when the operator is compiled.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, get_args

import numpy as np
from jax import Array

from jaxref import cache
from jaxref.errors import JaxrefError, add_error_context
from jaxref.ops.core.arguments import (
    Arguments,
    convert_array,
    convert_attribute,
)
from jaxref.ops.core.axis_mapping import AxisMapping, map_broadcast_axes
from jaxref.ops.core.element_trace import (
    Explainer,
    explain_elementwise,
    make_copy_explainer,
)
from jaxref.ops.core.input_constraints import COPIES_X, InputConstraints
from jaxref.ops.core.promotion import Promotion
from jaxref.ops.core.record import OPERATORS, Category, GradientCall, Operator
from jaxref.ops.core.settings import use_default_tracing
from jaxref.ops.core.subnormals import (
    COPYING,
    FOLLOWS_OPERANDS,
    Underflow,
)
from jaxref.ops.core.validation import Symbolic
from jaxref.ops.error_bounds.gradients import (
    GradientErrorRule,
    bound_arithmetic_gradient,
    bound_linear_gradient,
    make_library_gradient_rule,
)
from jaxref.ops.error_bounds.model import ErrorContext, ErrorRule
from jaxref.ops.error_bounds.rules import make_movement_rule
from jaxref.ops.error_bounds.subgradients import SubgradientRule

P = ParamSpec("P")
R = TypeVar("R")


_DEFINING_MODULES: dict[tuple[str, str], str] = {}

CALL_INTERCEPTOR: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)
"""If set, every call of an operator becomes ``interceptor(function, args, kwargs)``."""


class OperatorFields(TypedDict, total=False):
    """The keywords of ``operator``."""

    category: Category
    error: ErrorRule
    reads_actual: bool
    select_reference: Callable[[ErrorContext], Sequence[Array]]
    check: Callable[[Arguments], None]
    promotion: Promotion
    axis_mapping: AxisMapping
    input_constraints: InputConstraints
    explain_element: Explainer
    vjp_rule: Callable[[GradientCall], Any]
    gradient_error: GradientErrorRule | None
    subgradients: SubgradientRule
    get_input_step: Callable[[Arguments], Array]
    underflow: Underflow
    widen_attributes: Callable[[Arguments, np.dtype], dict[str, Any]]


_CATEGORY_DEFAULTS: dict[Category, OperatorFields] = {
    "arithmetic": {
        "axis_mapping": map_broadcast_axes,
        "explain_element": explain_elementwise,
        "gradient_error": bound_arithmetic_gradient,
        "underflow": FOLLOWS_OPERANDS,
    },
    "elementwise": {
        "axis_mapping": map_broadcast_axes,
        "explain_element": explain_elementwise,
        "gradient_error": make_library_gradient_rule(),
    },
    "movement": {
        "error": make_movement_rule("x"),
        "input_constraints": COPIES_X,
        "explain_element": make_copy_explainer("x"),
        "gradient_error": bound_linear_gradient,
        "underflow": COPYING,
    },
    "selection": {"underflow": FOLLOWS_OPERANDS},
}


def register_definition(kind: str, function: Callable[..., Any], *rules: Any) -> None:
    """Reserve the name of ``function`` among those of its ``kind``, or raise if it is taken.

    The disk cache learns the source of ``function`` and ``rules``, where that is not jaxref's.
    """
    key = kind, function.__name__
    if key in _DEFINING_MODULES:
        raise JaxrefError(
            f"cannot register {function.__module__}.{key[1]}: {_DEFINING_MODULES[key]} already"
            f" defines {kind} named {key[1]!r}"
        )
    _DEFINING_MODULES[key] = function.__module__
    if not function.__module__.startswith("jaxref."):
        for each in filter(callable, (function, *rules)):
            cache.register_source(each)


def operator(**fields: Unpack[OperatorFields]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as a core operator, and return its public, compiled form.

    The keywords are fields of ``Operator``. A name that is already registered is an error.
    """
    if (category := fields.get("category", "other")) not in get_args(Category):
        raise JaxrefError(f"category={category!r} is not one of {', '.join(get_args(Category))}")

    def register_operator(function: Callable[P, R]) -> Callable[P, R]:
        record = Operator(
            function.__name__, function, **_CATEGORY_DEFAULTS.get(category, {}) | fields
        )
        register_definition("an operator", function, *fields.values())
        OPERATORS[record.name] = record

        @functools.wraps(function)
        @use_default_tracing()
        def call_operator(*args: P.args, **kwargs: P.kwargs) -> R:
            if (symbol := _find_symbol(args, kwargs)) is not None:
                with symbol.group_calls(record.name), translate_jax_errors():
                    return symbol.record(record, record.bind(args, kwargs))
            with add_error_context(record.name), translate_jax_errors():
                return record.compute(record.bind(args, kwargs))

        return _make_interceptable(call_operator)

    return register_operator


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function made of core operators, so that a trace shows it as one operator."""
    register_definition("an operator", function)
    parameters = inspect.signature(function, eval_str=True).parameters
    attributes = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}

    def convert_argument(name: str, value: Any) -> Any:
        if name in attributes:
            return convert_attribute(parameters[name], value)
        return convert_array(value, name) if hasattr(value, "detach") else value

    @functools.wraps(function)
    @use_default_tracing()
    def call_operator(*args: P.args, **kwargs: P.kwargs) -> R:
        symbol, kind = _find_symbol(args, kwargs), function.__name__
        with (
            add_error_context(kind) if symbol is None else symbol.group_calls(kind),
            translate_jax_errors(),
        ):
            positional: Any = [convert_argument("operand", value) for value in args]
            named: Any = {name: convert_argument(name, value) for name, value in kwargs.items()}
            return function(*positional, **named)

    return _make_interceptable(call_operator)


@contextmanager
def translate_jax_errors() -> Iterator[None]:
    """Convert JAX's exceptions about shapes and types into one-line errors."""
    try:
        yield
    except JaxrefError:
        raise
    except AttributeError as error:
        if not isinstance(error.obj, int | float | list | None):
            raise
        raise JaxrefError(f"needs an array where it got {type(error.obj).__name__}") from error
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise JaxrefError(str(error).partition("\n")[0]) from error


def _make_interceptable(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call_operator(*args: P.args, **kwargs: P.kwargs) -> R:
        if (interceptor := CALL_INTERCEPTOR.get()) is None:
            return function(*args, **kwargs)
        return interceptor(function, args, kwargs)

    return call_operator


def _find_symbol(args: Sequence[Any], kwargs: Arguments) -> Symbolic | None:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Symbolic):
                return item
    return None
