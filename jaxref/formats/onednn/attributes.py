"""oneDNN Graph's attribute names and types, and parsers for their values in dumps and flags."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from jaxref.errors import JaxrefError

ATTRIBUTE_NAMES_BY_TYPE = {
    "f32": "alpha beta epsilon max min momentum",
    "f32[]": "scales",
    "s64": "axis begin_norm_axis groups",
    "s64[]": "axes dilations dst_shape kernel order output_padding pads_begin pads_end shape sizes"
    " src_shape strides weights_shape zps group_shape",
    "bool": "exclude_pad keep_dims keep_stats per_channel_broadcast special_zero transpose_a"
    " transpose_b use_affine use_dst",
    "string": "auto_broadcast auto_pad coordinate_transformation_mode data_format mode qtype"
    " rounding_type weights_format accumulation_mode",
}
"""The attributes of each type, in the order in which the library's C API numbers them."""

ATTRIBUTE_TYPES = {
    name: type_name
    for type_name, names in ATTRIBUTE_NAMES_BY_TYPE.items()
    for name in names.split()
}

LEGACY_NAMES = {
    "filter_format": "weights_format",
    "filter_shape": "weights_shape",
    "input_shape": "src_shape",
    "output_shape": "dst_shape",
}

PARTITION_ATTRIBUTES = ("partition_id", "backend")
"""Attributes that ``graph-N-partitioning.json`` adds to each operator. They affect no result."""

MAX_WINDOW_EXTENT = 1 << 20
"""The maximum kernel extent, stride, dilation, padding or interpolated extent."""

_WINDOW_ATTRIBUTES = (
    "kernel",
    "strides",
    "dilations",
    "pads_begin",
    "pads_end",
    "output_padding",
    "sizes",
)
_S64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_VALUE_TYPES: dict[str, Any] = {
    "f32": float,
    "f32[]": tuple[float, ...],
    "s64": _S64,
    "s64[]": tuple[_S64, ...],
    "bool": Literal[0, 1] | bool,
    "string": str,
}
_BOOLEAN_LITERALS = {"0": False, "1": True, "false": False, "true": True}


def format_suggestion(name: str, candidates: Any) -> str:
    """Return an error-message suffix with the closest match in ``candidates``, or ""."""
    by_lowercase = {each.lower(): each for each in candidates}
    matches = get_close_matches(name.lower(), by_lowercase, 3, 0.55)
    matches.sort(key=lambda each: not each.startswith(name.lower()))
    return f"; did you mean {by_lowercase[matches[0]]}?" if matches else ""


def get_attribute_type(name: str) -> str:
    """Return the type name that a dump uses for the attribute ``name``."""
    if name not in ATTRIBUTE_TYPES:
        raise JaxrefError(f"unknown attribute {name!r}{format_suggestion(name, ATTRIBUTE_TYPES)}")
    return ATTRIBUTE_TYPES[name]


def parse_json_attribute(name: str, type_name: str, value: Any) -> Any:
    """Return an attribute's value as the library stores it, with floats rounded to float32."""
    if type_name != get_attribute_type(name):
        raise JaxrefError(f"attribute {name} has type {get_attribute_type(name)}, not {type_name}")
    try:
        value = msgspec.convert(value, _VALUE_TYPES[type_name])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise JaxrefError(f"attribute {name} is not a valid {type_name}: {error}") from None
    if name in _WINDOW_ATTRIBUTES and max(map(abs, value), default=0) > MAX_WINDOW_EXTENT:
        raise JaxrefError(
            f"attribute {name}={list(value)} exceeds the limit of {MAX_WINDOW_EXTENT:,}"
        )
    if type_name.startswith("f32"):
        with np.errstate(over="ignore"):
            value = np.array(value, np.float32).tolist()
    if type_name == "bool":
        return bool(value)
    return tuple(value) if type_name.endswith("[]") else value


def parse_text_attribute(name: str, text: str) -> Any:
    """Parse an attribute's value in the syntax of ``--op-attrs``.

    >>> parse_text_attribute("strides", "2x1"), parse_text_attribute("keep_dims", "true")
    ((2, 1), True)
    """
    type_name = get_attribute_type(name)
    parsers: dict[str, Any] = {
        "f32": float,
        "s64": int,
        "bool": _BOOLEAN_LITERALS.__getitem__,
        "string": str,
    }
    parse = parsers[type_name.removesuffix("[]")]
    try:
        value = [*map(parse, text.split("x"))] if type_name.endswith("[]") else parse(text)
    except (ValueError, KeyError):
        raise JaxrefError(f"attribute {name} must have type {type_name}, got {text!r}") from None
    return parse_json_attribute(name, type_name, value)
