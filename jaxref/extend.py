"""The public names for adding an operator or a variant from another package.

``docs/extending.md`` shows how.
"""

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar, Unpack

from jaxref.errors import JaxrefError
from jaxref.ops.catalogue.entry import Call, variant
from jaxref.ops.core import decorators
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis, make_reduction_mapping, map_other_axes
from jaxref.ops.core.decorators import OperatorFields, composite
from jaxref.ops.core.element_trace import (
    Element,
    ElementTrace,
    explain_from_slices,
    explain_row,
    make_copy_explainer,
)
from jaxref.ops.core.input_constraints import NONZERO, POSITIVE, InputConstraints, ValueConstraint
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import Operand, Tensor, apply_float_function, as_working, round_to
from jaxref.ops.core.subnormals import UNKNOWN_UNDERFLOW
from jaxref.ops.error_bounds.gradients import make_library_gradient_rule
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
)
from jaxref.ops.error_bounds.rules import (
    bound_unknown,
    compute_sum_error,
    make_correctly_rounded_rule,
    make_library_rule,
    make_movement_rule,
    propagate_errors,
)
from jaxref.ops.error_bounds.subgradients import make_kink_rule

__all__ = [
    "NONZERO",
    "POSITIVE",
    "Call",
    "CallSpec",
    "Element",
    "ElementTrace",
    "ErrorBound",
    "ErrorContext",
    "GradientCall",
    "InputConstraints",
    "Operand",
    "SplitAxis",
    "Tensor",
    "ValueConstraint",
    "add_rounding_error",
    "apply_float_function",
    "as_working",
    "combine_errors",
    "composite",
    "compute_sum_error",
    "explain_row",
    "make_correctly_rounded_rule",
    "make_kink_rule",
    "make_library_gradient_rule",
    "make_library_rule",
    "make_reduction_mapping",
    "map_other_axes",
    "operator",
    "propagate_errors",
    "round_to",
    "variant",
]

P = ParamSpec("P")
R = TypeVar("R")


def operator(
    *arguments: object, **fields: Unpack[OperatorFields]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as an operator, and return its public, compiled form.

    ``docs/extending.md`` lists the keywords. A name that is already registered is an error.
    """
    if arguments:
        raise JaxrefError("write @extend.operator(...) with parentheses, and keywords only")
    if unknown := fields.keys() - OperatorFields.__annotations__.keys():
        names = ", ".join(OperatorFields.__annotations__)
        raise JaxrefError(f"extend.operator has no keyword {min(unknown)!r}; it has {names}")

    def register_operator(function: Callable[P, R]) -> Callable[P, R]:
        return decorators.operator(**_get_safe_defaults(function, fields) | fields)(function)

    return register_operator


def _get_safe_defaults(function: Callable[..., object], fields: OperatorFields) -> OperatorFields:
    """Replace the defaults of a category that hold for jaxref's own operators only."""
    if fields.get("category") != "movement":
        return {"gradient_error": None, "underflow": UNKNOWN_UNDERFLOW}
    parameters = inspect.signature(function).parameters.values()
    operands = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    if len(operands) != 1:
        # Which operands are data, and which are indices, is not known.
        return {
            "error": bound_unknown,
            "input_constraints": InputConstraints(),
            "explain_element": explain_from_slices,
            "gradient_error": None,
        }
    return {
        "error": make_movement_rule(*operands),
        "input_constraints": InputConstraints(copied=operands),
        "explain_element": make_copy_explainer(*operands),
    }
