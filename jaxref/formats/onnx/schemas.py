"""Validation of nodes against ONNX's schemas, and rejection of unsupported operators."""

import functools
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.operators import TABLE, UNSUPPORTED
from jaxref.formats.onnx.protos import get_attribute_value, get_type_name

OLDEST_OPSET, NEWEST_OPSET = 7, 29
"""The supported opsets. Another is accepted for an operator whose schema is unchanged in it."""

_STANDARD_DOMAINS = ("", "ai.onnx")


def get_opset(owner: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    """Return the version of the standard operators that a model or function imports, if any."""
    versions = [each.version for each in owner.opset_import if each.domain in _STANDARD_DOMAINS]
    if not versions or versions[0] < 1:
        return None
    if versions[0] > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {versions[0]}, but onnx {onnx.__version__} supports up to"
            f" {defs.onnx_opset_version()}; upgrade onnx"
        )
    return versions[0]


def _describe_if_unsupported(node: onnx.NodeProto) -> str | None:
    if node.domain not in _STANDARD_DOMAINS:
        return f"{node.domain}.{node.op_type} (not a standard operator)"
    if node.op_type in TABLE:
        return None
    reasons = [reason for reason, names in UNSUPPORTED.items() if node.op_type in names]
    return f"{node.op_type} ({reasons[0]})" if reasons else str(node.op_type)


def reject_unsupported_operators(nodes: Sequence[onnx.NodeProto]) -> None:
    """Raise one ``UnsupportedError`` that lists all the operators without a lowering."""
    if descriptions := sorted(set(filter(None, map(_describe_if_unsupported, nodes)))):
        raise UnsupportedError(f"unsupported operators: {', '.join(descriptions)}")


def get_schema(node: onnx.NodeProto, opset: int | None) -> defs.OpSchema:
    """Return the schema of a node's operator in ``opset``."""
    if opset is None:
        raise JaxrefError("the model imports no opset of the standard operators")
    return _look_up_schema(node.op_type, opset)


@functools.cache
def _look_up_schema(name: str, opset: int) -> defs.OpSchema:
    supported_opset = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    try:
        schema, supported_schema = (
            defs.get_schema(name, opset),
            defs.get_schema(name, supported_opset),
        )
    except defs.SchemaError:
        raise JaxrefError(f"opset {opset} has no such operator") from None
    if schema.since_version != supported_schema.since_version:
        raise UnsupportedError(
            f"the operator's version in opset {opset} is not supported; convert the model to an"
            f" opset from {OLDEST_OPSET} to {NEWEST_OPSET} with onnx.version_converter"
        )
    return schema


def validate_signature(schema: defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Any]) -> None:
    """Reject a node whose inputs, outputs or attributes do not match ``schema``."""
    for role, count, low, high in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not low <= count <= high:
            limit = f"at least {low}" if count < low else f"at most {high}"
            raise JaxrefError(f"got {count} {role}, expected {limit}")
    _validate_input_types(schema, inputs)
    declared: dict[str, Any] = schema.attributes
    node_attributes = {each.name: each for each in node.attribute}
    for name, attribute in node_attributes.items():
        if name not in declared:
            suggestions = get_close_matches(str(name), declared, 1)
            raise JaxrefError(
                f"unknown attribute {name!r}"
                + "".join(f"; did you mean {x!r}?" for x in suggestions)
            )
        if attribute.type != declared[name].type.value or attribute.ref_attr_name:
            raise JaxrefError(f"the attribute {name} must be of type {declared[name].type.name}")
    if missing := [
        name for name, each in declared.items() if each.required and name not in node_attributes
    ]:
        raise JaxrefError(f"the attribute {', '.join(missing)} is missing")


def _validate_input_types(schema: defs.OpSchema, inputs: Sequence[Any]) -> None:
    formals = schema.inputs
    bound_dtypes: dict[str, np.dtype] = {}
    for index, x in enumerate(inputs):
        formal = formals[min(index, len(formals) - 1)]
        if x is None:
            if formal.option != defs.OpSchema.FormalParameterOption.Optional:
                raise JaxrefError(f"input {formal.name} is missing")
            continue
        if f"tensor({get_type_name(helper.np_dtype_to_tensor_dtype(x.dtype))})" not in formal.types:
            raise JaxrefError(f"input {formal.name} cannot be {x.dtype.name} in this opset")
        if bound_dtypes.setdefault(formal.type_str, x.dtype) != x.dtype:
            raise JaxrefError(
                f"input {formal.name} is {x.dtype.name}, but must be"
                f" {bound_dtypes[formal.type_str].name} to match an earlier input"
            )


def get_attributes(schema: defs.OpSchema, node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes, with its opset's defaults for omitted ones."""
    defaults = (each.default_value for each in schema.attributes.values())
    return {
        each.name: get_attribute_value(each) for each in (*defaults, *node.attribute) if each.name
    }
