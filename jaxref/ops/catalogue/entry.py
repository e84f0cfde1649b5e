"""How a variant is registered in the catalogue, and the call that it rewrites."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import register_definition
from jaxref.ops.core.plugins import load_plugins
from jaxref.ops.core.record import CATALOGUE, OPERATORS, Variant
from jaxref.ops.core.rounding import Tensor

CONVOLUTIONS = ("conv", "conv_transpose")
CONTRACTIONS = (*CONVOLUTIONS, "matmul")


@dataclass(frozen=True)
class Call:
    """A call of a core operator. Calling this repeats it, with some arguments changed."""

    operator: str
    arguments: Arguments
    shape: tuple[int, ...]
    dtype: np.dtype
    """The shape and type of the result."""
    run: Callable[[Arguments], Tensor]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __call__(self, **changes: Any) -> Tensor:
        return self.run({**self.arguments, **changes})

    def call_if_changed(self, **changes: Any) -> Tensor | None:
        """Repeat the call with other attributes, or return None if they are the ones it has."""
        is_unchanged = all(
            name not in self.tensors and self[name] == value for name, value in changes.items()
        )
        return None if is_unchanged else self(**changes)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The operands that are tensors, in order."""
        operands = OPERATORS[self.operator].list_operands(self.arguments)
        return {name: self[name] for name in operands if hasattr(self[name], "dtype")}


def variant(
    *operators: str,
    forms: Sequence[str] = ("",),
    needs_quantized_operands: bool = False,
    edge: Literal["input", "output"] | None = None,
    allow: Mapping[str, Any] | None = None,
    describe: Callable[[str, list[np.dtype], bool], str | None] | None = None,
    is_hardware: bool = False,
) -> Callable[[Callable[..., Tensor | None]], None]:
    """Register a function as a variant of ``operators``, or of every operator if none is named.

    It takes a ``Call`` and, if there are ``forms``, one of them. It returns the variant's result,
    or None where the variant cannot apply. Its docstring is the summary that reports show.
    """

    if not all(isinstance(name, str) for name in operators):
        raise JaxrefError("write @variant(...) with parentheses, and operators by name")

    def register_variant(function: Callable[..., Tensor | None]) -> None:
        if unknown := [name for name in operators if name not in OPERATORS]:
            raise JaxrefError(f"variant {function.__name__}: {unknown[0]!r} is not a core operator")
        if not function.__doc__:
            raise JaxrefError(f"variant {function.__name__} needs a docstring, which reports show")

        def rewrite_call(call: Call, form: str) -> Tensor | None:
            return function(call, form) if form else function(call)

        summary = " ".join(inspect.cleandoc(function.__doc__ or "").split()).rstrip(".")
        entry = Variant(
            function.__name__,
            summary,
            rewrite_call,
            operators,
            tuple(forms),
            needs_quantized_operands,
            edge,
            allow or {},
            describe,
            is_hardware,
        )
        register_definition("a variant", function)
        CATALOGUE[entry.name] = entry

    return register_variant


def parse_variant(variant_id: str) -> tuple[Variant, str]:
    """Return the variant and the form of an id, ``NAME`` or ``NAME:FORM``."""
    name, _, form = variant_id.partition(":")
    load_plugins()
    if name not in CATALOGUE:
        suggestions = (
            ", ".join(get_close_matches(name, list(CATALOGUE), cutoff=0.4)) or "see the manual"
        )
        raise JaxrefError(f"unknown variant {name!r} (the closest: {suggestions})")
    entry = CATALOGUE[name]
    if form and form not in entry.forms:
        raise JaxrefError(f"variant {name} has no form {form!r}; it has {list(entry.forms)}")
    return entry, form or entry.forms[0]
