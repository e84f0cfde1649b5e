"""``Kind``: the declaration of an operator, and the checks derived from its signature."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxref.formats.tosa.call import Call, Check, Lowering
from jaxref.formats.tosa.document import Operation
from jaxref.formats.tosa.elements import SHORT_NAMES

INTEGERS = "i8 i16 i32"
FLOATS = "f16 bf16 f32"
FP8 = "e4m3 e5m2"
ANY = f"bool {INTEGERS} {FLOATS} {FP8}"


def expand_types(elements: str, row: str = "{}") -> list[str]:
    """Return a row of types for each of ``elements``.

    >>> expand_types("i8 i16", "{} i32")
    ['i8 i32', 'i16 i32']
    """
    return [row.replace("{}", element) for element in elements.split()]


@dataclass(frozen=True)
class _Parameter:
    name: str
    element: str
    rank: str = "0+"

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        if self.rank.startswith("["):
            return str(list(shape)) == self.rank
        return len(shape) >= int(self.rank[0]) if "+" in self.rank else str(len(shape)) == self.rank


@dataclass(frozen=True)
class Kind:
    """An operator of the specification.

    ``signature`` reads ``"name type rank, ... -> name type rank"``. A type is an element type, or a
    capital type variable. A rank is ``4``, ``1+``, a shape such as ``[1]``, or omitted. A
    name that starts with ``*`` is a list. Each row of ``types`` gives allowed values for the
    variables in order of appearance, and then for ``acc_type`` if the operator has one.
    """

    signature: str
    types: Sequence[str]
    lower: Lowering
    check: Check = lambda _call: None
    attributes: str = ""
    """The required attributes. The suffix ``:N`` marks a list of N entries."""
    layout: str | None = None
    """The layout of the first operand and the result, or ``"same"`` if all tensors share one."""
    core: str = ""
    """The core operators that it lowers to, separated by spaces."""
    note: str = ""
    """How it differs from their defaults."""

    @cached_property
    def _parameter_lists(self) -> list[list[_Parameter]]:
        parts = self.signature.split("->")
        return [[_Parameter(*s.split()) for s in part.split(",") if s.strip()] for part in parts]

    def check_counts(self, call: Call, operation: Operation) -> None:
        """Check the numbers of operands and results, and the type of the attribute table."""
        lists = (("Input", operation.inputs), ("Output", operation.outputs))
        for parameters, (role, names) in zip(self._parameter_lists, lists, strict=True):
            is_variadic = any(parameter.name.startswith("*") for parameter in parameters)
            is_invalid = (
                len(names) < len(parameters) - 1 if is_variadic else len(names) != len(parameters)
            )
            expected = ", ".join(parameter.name for parameter in parameters) or "none"
            cause = f"it has {len(names)} {role.lower()}s, but takes: {expected}"
            call.check_error_if(is_invalid, f"Wrong{role}List", cause)
        cause = f"its attributes are {operation.attribute_type}"
        call.check_error_if(not operation.has_own_attributes, "WrongAttribute", cause)
        call.raise_violations()

    def check_operands(self, call: Call) -> None:
        """Check the ranks and types, and that the required attributes are well formed."""
        arguments: list[tuple[_Parameter, Any]] = []
        tensor_lists: tuple[Sequence[Any], ...] = call.inputs, call.outputs
        for parameters, tensors in zip(self._parameter_lists, tensor_lists, strict=True):
            arguments += zip(
                itertools.chain(parameters, itertools.cycle(parameters[-1:])), tensors, strict=False
            )
        for parameter, tensor in arguments:
            needs_shape = parameter.rank == "[1]"
            expected = f"{'shape' if needs_shape else 'rank'} {parameter.rank}"
            cause = f"{parameter.name} is {tensor}, but must have {expected}"
            rule = "InputRank1WrongRank" if needs_shape else "WrongRank"
            call.check_error_if(not parameter.accepts_shape(tensor.shape), rule, cause)
            # A signature's rank range ends at MAX_RANK, so exceeding this limit is an ERROR_IF.
            level = call.scope.level
            cause = (
                f"{parameter.name} is {tensor}, but level {level.name} has MAX_RANK {level.rank}"
            )
            call.check_error_if(len(tensor.shape) > level.rank, "WrongRank", cause)
        for name, _, length in (item.partition(":") for item in self.attributes.split()):
            value = getattr(call.attributes, name)
            is_invalid = len(value) != int(length) if length else value == "UNKNOWN"
            cause = f"{name} needs {length} entries, not {value}" if length else f"{name} is unset"
            call.check_error_if(is_invalid, "WrongAttribute", cause)
        self._check_types(call, arguments)
        call.raise_violations()

    def _check_types(self, call: Call, arguments: list[tuple[_Parameter, Any]]) -> None:
        if not self.types or (not call.inputs and "*" in self.signature):
            return
        bindings: dict[str, str] = {}
        is_consistent = all(
            tensor.element
            == (
                bindings.setdefault(parameter.element, tensor.element)
                if parameter.element.isupper()
                else parameter.element
            )
            for parameter, tensor in arguments
        )
        actual_types = [f"{parameter.name} {tensor.element}" for parameter, tensor in arguments]
        if "acc_type" in self.attributes:
            bindings["acc_type"] = SHORT_NAMES.get(
                call.attributes.acc_type, call.attributes.acc_type
            )
            actual_types.append(f"acc_type {bindings['acc_type']}")
        is_legal = is_consistent and " ".join(bindings.values()) in self.types
        cause = f"TOSA 1.0 does not support the types: {', '.join(actual_types)}"
        call.check_error_if(not is_legal, "WrongType", cause)
