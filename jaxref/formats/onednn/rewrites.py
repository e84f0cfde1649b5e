"""benchdnn's rewrite flags, which derive other graphs from one dump."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, get_args

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.onednn.attributes import LEGACY_NAMES, format_suggestion, parse_text_attribute
from jaxref.formats.onednn.batch_size import set_batch_size
from jaxref.formats.onednn.dump import (
    MAX_RANK,
    Dump,
    ElementType,
    FpmathMode,
    LogicalTensor,
    Op,
    Property,
    compute_dense_strides,
    get_axis_order,
    is_shape_known,
    normalize_kind_name,
)
from jaxref.formats.onednn.kind import FLOAT_TYPES, WeightGrouping
from jaxref.formats.onednn.kinds import get_kind

OPTION_NAMES = ("in_shapes", "op_attrs", "attr_fpmath", "op_kind", "tensor_property", "dt", "mb")
"""The options, in the order in which benchdnn nests its loops over their lists."""

MAX_RESIZED_SCALES = 1 << 20

_ROW_MAJOR_KINDS = ("Reorder", "StaticReshape", "StaticTranspose")
_NORM_PREFIXES = ("BatchNorm", "LayerNorm", "GroupNorm")
_EXTENTS_PATTERN = r"\d{1,18}(?:x\d{1,18})*"


def format_flag(option: str) -> str:
    """Return benchdnn's command-line flag for ``option``."""
    return "--" + option.replace("_", "-")


def apply_rewrites(dump: Dump, options: Mapping[str, Any]) -> Dump:
    """Apply the rewrites in ``options``."""
    for name in options:
        if name not in OPTION_NAMES:
            raise JaxrefError(
                f"a oneDNN graph has no option {name!r}; supported: {', '.join(OPTION_NAMES)}"
            )
    option_texts = {
        name: str(value).strip() for name, value in options.items() if value is not None
    }
    original = dump
    if any(option_texts.get(name, "") not in ("", "0") for name in ("in_shapes", "mb", "op_attrs")):
        dump = _clear_computed_shapes(dump)
    for name, apply_rewrite in _REWRITES.items():
        if text := option_texts.get(name):
            with add_error_context(f"{format_flag(name)}={text}"):
                if "," in text:
                    raise JaxrefError("a list defines several graphs; run them with `jaxref suite`")
                dump = apply_rewrite(dump, text)
    return _update_quantization_groups(original, dump) if dump.has_rewritten_shapes else dump


def _parse_entries(
    text: str, valid_ids: Any = None, id_kind: str = ""
) -> Iterator[tuple[int, str]]:
    """Split ``ID:VALUE+ID:VALUE``."""
    parsed_ids = set()
    for entry in text.split("+"):
        # benchdnn parses only the leading digits of an id, and a shipped batch file relies on it.
        match = re.fullmatch(r"(\d{1,20})(?:\*[a-z]+)?:(.+)", entry)
        if match is None:
            raise JaxrefError(f"expected ID:VALUE, not {entry!r}")
        id = int(match[1])
        if id in parsed_ids:
            raise JaxrefError(f"id {id} is specified twice")
        if valid_ids is not None and id not in valid_ids:
            raise JaxrefError(f"the graph has no {id_kind} {id}")
        parsed_ids.add(id)
        yield id, match[2]


def _validate_choice(value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise JaxrefError(
            f"{value!r} is not one of {', '.join(choices)}{format_suggestion(value, choices)}"
        )
    return value


def _clear_computed_shapes(dump: Dump) -> Dump:
    """Keep only the axis order of each computed tensor."""
    computed = {id: dump.tensors[id] for id in dump.producers}
    cleared = {
        id: replace(
            old, shape=None, strides=None, order=get_axis_order(old.shape or (), old.strides)
        )
        for id, old in computed.items()
    }
    return replace(dump.replace_tensors(cleared), has_rewritten_shapes=True)


def _apply_shape_and_layout(tensor: LogicalTensor, text: str) -> LogicalTensor:
    """Apply one ``SHAPE``, ``SHAPE*TAG``, ``SHAPE*STRIDES``, ``*TAG`` or ``*STRIDES``."""
    match = re.fullmatch(rf"(-|{_EXTENTS_PATTERN})?(?:\*(?:([a-l]+)|({_EXTENTS_PATTERN})))?", text)
    if match is None:
        raise JaxrefError(f"{text!r} is not a shape such as 2x3x4, 2x3x4*acb or 2x3x4*12x1x3")
    extents, tag, stride_text = match.groups()
    shape = tensor.shape
    if extents is not None:
        shape = () if extents == "-" else tuple(map(int, extents.split("x")))
    strides = None if stride_text is None else tuple(map(int, stride_text.split("x")))
    order = None if tag is None else tuple(ord(letter) - ord("a") for letter in tag)
    rank = len(shape if shape is not None else order or strides or ())
    if rank > MAX_RANK:
        raise JaxrefError(f"{text} has more than {MAX_RANK} axes")
    if (order and sorted(order) != [*range(rank)]) or (strides and len(strides) != rank):
        raise JaxrefError(f"{tag or stride_text} is not a layout of a tensor with {rank} axes")
    return replace(tensor, shape=shape, strides=strides, order=order)


def _apply_in_shapes(dump: Dump, text: str) -> Dump:
    changes, is_layout_changed = {}, False
    entries = list(_parse_entries(text))
    # benchdnn ignores unknown tensor ids, and its own batch files contain some.
    if not any(id in dump.tensors for id, _ in entries):
        warnings.warn(f"--in-shapes={text} names no tensor of the graph", stacklevel=1)
    for id, value in entries:
        if id in dump.producers and id not in dump.outputs:
            raise JaxrefError(f"tensor {id} is computed by {dump.producers[id]}, not an input")
        if id in dump.tensors:
            old = dump.tensors[id]
            new = changes[id] = _apply_shape_and_layout(old, value)
            is_order_unchanged = new.order and new.order == get_axis_order(
                old.shape or (), old.strides
            )
            is_layout_changed |= id not in dump.producers and not is_order_unchanged
    if is_layout_changed:
        for id, op in dump.producers.items():
            order = None if op.kind in _ROW_MAJOR_KINDS else "input"
            changes.setdefault(id, replace(dump.tensors[id], order=order))  # type: ignore[arg-type]
    return dump.replace_tensors(changes)


def _apply_mb(dump: Dump, text: str) -> Dump:
    if not re.fullmatch(r"\d{1,18}", text):
        raise JaxrefError("expected a non-negative integer")
    return set_batch_size(dump, int(text)) if int(text) else dump


def _apply_op_attrs(dump: Dump, text: str) -> Dump:
    ops = {op.id: op for op in dump.ops}
    for id, assignments in _parse_entries(text, ops, "op"):
        attributes: dict[str, Any] = {}
        with add_error_context(ops[id]):
            for assignment in assignments.split("*"):
                name, _, value = assignment.partition(":")
                name = LEGACY_NAMES.get(name, name)
                if (ops[id].kind, name) == ("InterpolateBackward", "sizes"):
                    # It has no effect there, and benchdnn's own batch files put fractions in it.
                    value = re.sub(r"\.\d*", "", value)
                attributes[name] = parse_text_attribute(name, value)
        ops[id] = replace(
            ops[id],
            attributes={**ops[id].attributes, **attributes},
            six_digit_attributes=ops[id].six_digit_attributes - attributes.keys(),
        )
    return replace(dump, ops=tuple(ops.values()))


def _apply_op_kind(dump: Dump, text: str) -> Dump:
    ops = {op.id: op for op in dump.ops}
    for id, kind in _parse_entries(text, ops, "op"):
        op = ops[id]
        with add_error_context(op):
            if kind != "undef":
                ops[id] = replace(op, kind=get_kind(normalize_kind_name(kind)).name)
                continue
            forwarded = [t for t in op.inputs if t in dump.producers or len(op.inputs) == 1]
            if len(forwarded) != 1 or len(op.outputs) != 1 or len(op.inputs) > 2:
                raise JaxrefError(
                    "only a unary operator, or a binary one with one computed input, can be deleted"
                )
        del ops[id]
        for other in ops.values():
            inputs = tuple(forwarded[0] if t == op.outputs[0] else t for t in other.inputs)
            ops[other.id] = replace(other, inputs=inputs)
    if not ops:
        raise JaxrefError("no operator is left")
    return replace(dump, ops=tuple(ops.values()))


def _apply_attr_fpmath(dump: Dump, text: str) -> Dump:
    mode, _, integers = text.partition(":")
    for_integers = _validate_choice(integers or "false", ("true", "false", "1", "0")) in (
        "true",
        "1",
    )
    mode = _validate_choice(mode, get_args(FpmathMode))
    return replace(dump, fpmath_mode=mode, fpmath_for_integers=for_integers)


def _set_tensor_field(dump: Dump, text: str, field: str, choices: Sequence[str]) -> Dump:
    entries = _parse_entries(text, dump.tensors, "tensor")
    changes: dict[int, dict[str, Any]] = {
        id: {field: _validate_choice(v, choices)} for id, v in entries
    }
    return dump.replace_tensors(
        {id: replace(dump.tensors[id], **new) for id, new in changes.items()}
    )


def _apply_dt(dump: Dump, text: str) -> Dump:
    if ":" in text:
        return _set_tensor_field(dump, text, "dtype", get_args(ElementType))
    if _validate_choice(text, (*FLOAT_TYPES, "undef")) == "undef":
        return dump
    excluded = set()
    for op in dump.ops:
        if op.kind == "TypeCast" or op.kind.lower().endswith("quantize"):
            raise JaxrefError(f"{op} fixes its own types; retype single tensors with ID:TYPE")
        with add_error_context(op):
            kind = get_kind(op.kind)
        for ports, tensors in zip(kind.ports, (op.inputs, op.outputs), strict=True):
            for port, tensor in zip(ports, tensors, strict=False):
                if port.variable == "f32" or (
                    port.variable != "T" and op.kind.startswith(_NORM_PREFIXES)
                ):
                    excluded.add(tensor)
    floats = {
        id: t for id, t in dump.tensors.items() if t.dtype in FLOAT_TYPES and id not in excluded
    }
    return dump.replace_tensors({id: replace(tensor, dtype=text) for id, tensor in floats.items()})


_REWRITES: dict[str, Callable[[Dump, str], Dump]] = {
    "in_shapes": _apply_in_shapes,
    "mb": _apply_mb,
    "op_attrs": _apply_op_attrs,
    "op_kind": _apply_op_kind,
    "attr_fpmath": _apply_attr_fpmath,
    "dt": _apply_dt,
    "tensor_property": lambda dump, text: _set_tensor_field(
        dump, text, "property", get_args(Property)
    ),
}


def _update_quantization_groups(original: Dump, dump: Dump) -> Dump:
    """Update per-group scale shapes for a new ``group_shape``, or the reverse."""
    original_ops, ops, tensors = {op.id: op for op in original.ops}, [], {}
    for op in dump.ops:
        shapes = [dump.tensors[id].shape or () for id in op.inputs]
        groups = op.attributes.get("group_shape", ())
        if op.attributes.get("qtype") == "per_group" and len(shapes) > 1:
            regrouped = groups != original_ops[op.id].attributes.get("group_shape")
            resized = shapes[1] != original.tensors[op.inputs[1]].shape
            if regrouped and not resized and (shape := _divide_shape(shapes[0], groups)):
                for id in op.inputs[1:]:
                    tensors[id] = replace(
                        dump.tensors[id], shape=shape, strides=compute_dense_strides(shape)
                    )
            elif not regrouped and (groups := _divide_shape(shapes[0], shapes[1])):
                op = replace(op, attributes={**op.attributes, "group_shape": groups})
        ops.append(op)
    return replace(dump.replace_tensors(tensors), ops=tuple(ops))


def _divide_shape(shape: Sequence[int], divisors: Sequence[int]) -> tuple[int, ...]:
    if not is_shape_known(shape) or len(shape) != len(divisors) or min(divisors, default=0) < 1:
        return ()
    return tuple(extent // divisor for extent, divisor in zip(shape, divisors, strict=True))


def resize_channel_scales(op: Op, shape: Sequence[int], grouping: WeightGrouping | None) -> Op:
    """Repeat or truncate a per-channel Quantize's or Dequantize's scales to a new channel count."""
    attributes, axis = dict(op.attributes), op.attributes.get("axis", 1)
    per_channel = attributes.get("qtype") == "per_channel" and "scales" in attributes
    if not per_channel or not -len(shape) <= axis < len(shape):
        return op
    count = shape[axis]
    if grouping and grouping.is_output_axis(axis, len(shape)) and len(attributes["scales"]) > count:
        count *= grouping.groups
    if count > MAX_RESIZED_SCALES:
        raise JaxrefError(
            f"repeating the scales for {count:,} channels exceeds the limit of"
            f" {MAX_RESIZED_SCALES:,}"
        )
    attributes["scales"] = tuple(islice(cycle(attributes["scales"]), count))
    if "zps" in attributes:
        attributes["zps"] = (attributes["zps"] + (0,) * count)[:count]
    return replace(op, attributes=attributes)
