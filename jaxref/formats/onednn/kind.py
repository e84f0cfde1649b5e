"""The record that defines an operator kind, and the context of its lowering function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.attributes import format_suggestion
from jaxref.graph import GraphBuilder
from jaxref.ops.core.rounding import F32, Tensor
from jaxref.tensors import expand_layout

REQUIRED: Any = ...
"""The sentinel default of a required attribute."""

FLOAT_TYPES = ("f32", "bf16", "f16")


@dataclass(frozen=True)
class OneOf:
    """A string attribute's values. The first is the default, unless the attribute is required."""

    values: tuple[str, ...]
    required: bool = False


DATA_FORMAT = {"data_format": OneOf(("NXC", "NCX"))}


class Port(NamedTuple):
    """An input or output of a kind. Ports with the same ``variable`` have the same type."""

    name: str
    variable: str
    optional: bool


class WeightGrouping(NamedTuple):
    """The weight layout of a grouped ConvTranspose, whose O axis has one group's channels."""

    groups: int
    weights_format: str

    def get_axis(self, letter: str, rank: int) -> int:
        """Return the index of axis ``"I"`` or ``"O"``."""
        return expand_layout(self.weights_format, rank).index(letter)

    def is_output_axis(self, axis: int, rank: int) -> bool:
        """Return whether ``axis``, which may be negative, is the O axis."""
        return 3 <= rank <= 5 and self.get_axis("O", rank) in (axis, axis + rank)


@dataclass(frozen=True)
class Call:
    """The context for lowering one operator of a graph."""

    builder: GraphBuilder
    attributes: Mapping[str, Any]
    """Every attribute of the kind, with defaults filled in."""
    types: tuple[np.dtype, ...]
    """The type of each output."""
    shape: tuple[int, ...] | None
    """The declared shape of the first output, or None unless it is fully known."""
    strides: Callable[[tuple[int, ...]], tuple[int, ...]]
    """Returns the strides of the first output for a shape."""
    grouping: WeightGrouping | None
    """Set if the first output becomes the weights of a grouped ConvTranspose."""

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def select_attributes(self, *names: str) -> dict[str, Any]:
        """Return the attributes ``names``, as keyword arguments for a core operator."""
        return {name: self.attributes[name] for name in names}

    def get_channel_axis(self, x: Tensor) -> int:
        """Return the channel axis of ``x`` under ``data_format``."""
        if x.ndim < 2:
            raise JaxrefError(f"src {list(x.shape)} needs a batch axis and a channel axis")
        return 1 if self["data_format"] == "NCX" else x.ndim - 1

    def make_zeros(self, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        """Return a placeholder for a forward operand whose values do not affect the gradient."""
        return ops.broadcast_to(self.builder.add_constant(np.zeros((), dtype)), shape=shape)

    def validate_output_count(self, counts: Sequence[int], reason: str) -> None:
        """Reject an output count that is not in ``counts``. ``reason`` names what requires them."""
        if len(self.types) not in counts:
            expected = " or ".join(map(str, counts))
            raise JaxrefError(f"has {len(self.types)} outputs, but {reason} requires {expected}")


@dataclass(frozen=True)
class Kind:
    """The definition of an operator kind.

    ``signature`` has the form ``src weights [bias] -> dst:U``. Brackets mark an optional port, and
    ``...`` a variadic input. A colon is followed by a type, or by a type variable whose allowed
    types are in ``types``. The default variable is ``T``, and by default it allows the float types.

    ``lower(call, *inputs)`` returns the outputs, which are then rounded to their declared types.
    """

    name: str
    signature: str
    operators: str
    """The core operators that implement it, space-separated."""
    lower: Callable[..., Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The default of each attribute, ``REQUIRED``, or a ``OneOf``."""
    types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    note: str = ""
    """How it differs from those operators, or from what its name suggests."""

    @cached_property
    def ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs."""

        def parse_port(token: str) -> Port:
            name, _, variable = token.strip("[]").partition(":")
            return Port(name, variable or "T", token.startswith("["))

        inputs, outputs = ([*map(parse_port, side.split())] for side in self.signature.split("->"))
        return inputs, outputs

    def resolve_attributes(self, specified: Mapping[str, Any]) -> dict[str, Any]:
        """Validate an operator's attributes, and fill in the defaults."""
        for name in specified:
            if name not in self.attributes:
                supported = ", ".join(self.attributes) or "none"
                raise JaxrefError(f"this kind has no attribute {name}; supported: {supported}")
        attributes = {}
        for name, default in self.attributes.items():
            if isinstance(default, OneOf):
                if name in specified and specified[name] not in default.values:
                    raise JaxrefError(
                        f"{name} is {specified[name]!r}, not one of {', '.join(default.values)}"
                        + format_suggestion(specified[name], default.values)
                    )
                default = REQUIRED if default.required else default.values[0]
            attributes[name] = specified.get(name, default)
            if attributes[name] is REQUIRED:
                raise JaxrefError(f"attribute {name} is required")
        return attributes

    def infer_output_types(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
        """Validate the number and types of an operator's tensors, and infer ``undef`` outputs."""
        bound_types: dict[str, tuple[str, str]] = {}
        dtypes = []
        for role, ports, types in zip(
            ("inputs", "outputs"), self.ports, (inputs, outputs), strict=True
        ):
            if ports and ports[-1].name.endswith("..."):
                ports = ports * max(len(types), 1)
            if not sum(not port.optional for port in ports) <= len(types) <= len(ports):
                raise JaxrefError(
                    f"has {len(types)} {role}, but the signature is {self.untyped_signature}"
                )
            for port, dtype in zip(ports, types, strict=False):
                is_literal = not port.variable.isupper()
                choices = (
                    (port.variable,) if is_literal else self.types.get(port.variable, FLOAT_TYPES)
                )
                if dtype == "undef" and role == "outputs":
                    dtype = (
                        choices[0] if is_literal else bound_types.get(port.variable, ("", dtype))[1]
                    )
                if dtype not in choices:
                    raise JaxrefError(f"{port.name} is {dtype}, not one of {', '.join(choices)}")
                bound_port, bound_dtype = bound_types.setdefault(port.variable, (port.name, dtype))
                if dtype != bound_dtype:
                    raise JaxrefError(f"{port.name} is {dtype}, but {bound_port} is {bound_dtype}")
                dtypes.append(dtype)
        return dtypes[len(inputs) :]

    @property
    def untyped_signature(self) -> str:
        """The signature without its types."""
        inputs, outputs = (
            ", ".join(f"[{port.name}]" if port.optional else port.name for port in ports)
            for ports in self.ports
        )
        return f"({inputs}) -> ({outputs})"


def convert_dtype(x: Tensor, dtype: np.dtype) -> Tensor:
    """Apply ``ops.cast``, unless ``x`` already has ``dtype``."""
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def to_float32(x: Tensor) -> Tensor:
    """Widen an operand of a composite kind, so that only its result is rounded."""
    return convert_dtype(x, F32)


def reshape_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Apply ``ops.reshape``, unless ``x`` already has ``shape``."""
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=shape)


def align_to_axis(values: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
    """Reshape a vector of ``x.shape[axis]`` elements to broadcast against ``x`` along ``axis``."""
    validate_shape(name, values, (x.shape[axis],))
    return reshape_tensor(values, (x.shape[axis], *[1] * (x.ndim - axis - 1)))


def validate_shape(name: str, x: Tensor, shape: Sequence[int]) -> None:
    """Raise ``JaxrefError`` unless ``x`` has ``shape``."""
    if x.shape != tuple(shape):
        raise JaxrefError(f"{name} has shape {list(x.shape)}, but must have {list(shape)}")
