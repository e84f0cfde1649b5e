"""The kinds with one operand, and their backward kinds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxref import ops
from jaxref.formats.onednn.kind import REQUIRED, Call, Kind, OneOf, to_float32, validate_shape
from jaxref.ops.core.rounding import Tensor


@dataclass(frozen=True)
class _UnarySpec:
    operator: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    get_arguments: Callable[[Call], dict[str, Any]] = lambda op: {}
    """The core operator's arguments after ``x``."""
    has_backward: bool = True
    gradient_from_dst: Callable[[Call, Tensor, Tensor], Tensor] | None = None
    """The gradient from ``y`` and ``dy``, for the backward kinds that have ``use_dst``."""
    note: str = ""


def _mask_gradient(condition: Tensor, dy: Tensor) -> Tensor:
    return ops.select(condition, dy, 0.0)


UNARY_SPECS = {
    "Abs": _UnarySpec("absolute"),
    "Clamp": _UnarySpec(
        "clamp",
        {"min": REQUIRED, "max": REQUIRED},
        lambda op: {"low": op["min"], "high": op["max"]},
        gradient_from_dst=lambda op, y, dy: _mask_gradient(
            ops.greater(y, op["min"]), _mask_gradient(ops.greater(op["max"], y), dy)
        ),
    ),
    "Elu": _UnarySpec(
        "elu",
        {"alpha": REQUIRED},
        lambda op: op.select_attributes("alpha"),
        gradient_from_dst=lambda op, y, dy: ops.select(
            ops.greater(y, 0.0), dy, dy * (y + op["alpha"])
        ),
    ),
    "Exp": _UnarySpec("exp", has_backward=False),
    "GELU": _UnarySpec(
        "gelu",
        {"mode": OneOf(("gelu_erf", "gelu_tanh"))},
        lambda op: {"form": op["mode"].removeprefix("gelu_")},
        note="erf is taken of x / sqrt(2), contrary to the library's docs.",
    ),
    "HardSigmoid": _UnarySpec(
        "hard_sigmoid",
        {"alpha": REQUIRED, "beta": REQUIRED},
        lambda op: op.select_attributes("alpha", "beta"),
    ),
    "HardSwish": _UnarySpec("hard_swish"),
    "LeakyReLU": _UnarySpec(
        "leaky_relu", {"alpha": REQUIRED}, lambda op: {"slope": op["alpha"]}, has_backward=False
    ),
    "Log": _UnarySpec("log", has_backward=False),
    "Mish": _UnarySpec("mish"),
    "Reciprocal": _UnarySpec("reciprocal", has_backward=False),
    "ReLU": _UnarySpec(
        "relu", gradient_from_dst=lambda op, y, dy: _mask_gradient(ops.greater(y, 0.0), dy)
    ),
    "Round": _UnarySpec("round_whole", has_backward=False, note="Ties round to even."),
    "Sigmoid": _UnarySpec("sigmoid", gradient_from_dst=lambda op, y, dy: dy * (y * (1.0 - y))),
    "SoftPlus": _UnarySpec("softplus", {"beta": 1.0}, lambda op: op.select_attributes("beta")),
    "Sqrt": _UnarySpec("sqrt", gradient_from_dst=lambda op, y, dy: dy / (2.0 * y)),
    "Tanh": _UnarySpec("tanh", gradient_from_dst=lambda op, y, dy: dy * (1.0 - y * y)),
}


def _make_unary_kinds(name: str, unary: _UnarySpec) -> Iterator[Kind]:
    def lower_forward(op: Call, x: Tensor) -> Tensor:
        # In float32, so that a narrow type does not round the attributes.
        x = to_float32(x) if unary.attributes else x
        return getattr(ops, unary.operator)(x, **unary.get_arguments(op))

    def lower_backward(op: Call, x: Tensor, dy: Tensor) -> Tensor:
        validate_shape("diff_dst", dy, x.shape)
        if unary.gradient_from_dst and op["use_dst"]:
            return unary.gradient_from_dst(op, to_float32(x), to_float32(dy))
        return ops.vjp(
            unary.operator, "x", to_float32(dy), x=to_float32(x), **unary.get_arguments(op)
        )

    yield Kind(name, "src -> dst", unary.operator, lower_forward, unary.attributes, note=unary.note)
    if unary.has_backward:
        attributes = {**unary.attributes, **({"use_dst": True} if unary.gradient_from_dst else {})}
        note = "The first input is the forward result, unless use_dst is false."
        yield Kind(
            f"{name}Backward",
            "src diff_dst -> diff_src",
            unary.operator,
            lower_backward,
            attributes,
            note=note if unary.gradient_from_dst else "",
        )


KINDS = [
    *(kind for name, unary in UNARY_SPECS.items() for kind in _make_unary_kinds(name, unary)),
    Kind("Square", "src -> dst", "multiply", lambda op, x: x * x),
    Kind(
        "Pow",
        "src -> dst",
        "power",
        lambda op, x: ops.power(to_float32(x), op["beta"]),
        {"beta": REQUIRED},
        note="The exponent is the attribute beta.",
    ),
]
