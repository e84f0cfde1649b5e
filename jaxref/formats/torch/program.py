"""An exported PyTorch program as plain data, which is lowered without PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.tensors import TensorSpec


@dataclass(frozen=True)
class CallSite:
    """One call of a PyTorch function in the user's code. It may become several operators."""

    index: int
    function_name: str
    module_path: str
    """The path of the innermost running module; empty for the root and outside of modules."""
    location: str
    """``FILE:LINE`` of the innermost frame outside of PyTorch and jaxref, or empty."""
    records_gradient: bool = True
    """False under ``torch.no_grad``."""


@dataclass(frozen=True)
class Value:
    """A reference to an input, to a constant or to a result of an instruction."""

    key: str
    index: int = 0


@dataclass(frozen=True)
class Instruction:
    """One call of an ATen operator, with every argument of its schema."""

    key: str
    overload: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[TensorSpec | None, ...]
    """None for a result that is not a tensor of a fixed shape and a supported type."""
    site: CallSite
    is_random: bool
    has_cpu_scalar: bool
    """Whether the second argument is a 0-d tensor on the CPU."""


@dataclass(frozen=True)
class Program:
    """The instructions that the outputs depend on, in order, without mutation or aliasing."""

    inputs: Mapping[str, TensorSpec]
    constants: Mapping[str, tuple[str | None, np.ndarray]]
    """The user's name for each constant, if it has one, and its values."""
    instructions: tuple[Instruction, ...]
    outputs: tuple[Value, ...]
    gradient_error: str | None
    """Why differentiating the instructions would not give PyTorch's gradient, or None."""
