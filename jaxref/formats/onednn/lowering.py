"""Lowering of a dump to a graph of core operators, with shape inference."""

import functools
from dataclasses import replace

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.onednn.dump import (
    Dump,
    LogicalTensor,
    Op,
    are_shapes_compatible,
    compute_dense_strides,
    get_axis_order,
    is_shape_known,
)
from jaxref.formats.onednn.kind import Call, WeightGrouping, convert_dtype
from jaxref.formats.onednn.kinds import get_kind
from jaxref.formats.onednn.precision import list_inexact_values, restore_interpolate_scales
from jaxref.formats.onednn.rewrites import resize_channel_scales
from jaxref.graph import Graph, GraphBuilder, Symbol
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.error_bounds.model import Allowances
from jaxref.tensors import TensorSpec, as_dtype

# The fraction bits of the narrowest type that each fpmath_mode allows for multiplication operands.
_OPERAND_BITS = {"strict": None, "tf32": 10, "f16": 10, "bf16": 7, "any": 7}
_CONVERSION_KINDS = ("Quantize", "Dequantize", "DynamicQuantize", "DynamicDequantize", "TypeCast")


def lower_dump(dump: Dump, name: str) -> tuple[Graph, Dump]:
    """Return the graph, and the dump with every tensor's type, shape and strides filled in."""
    lowering = _Lowering(dump)
    ops = tuple(lowering.lower_op(op) for op in dump.ops)
    allowances = Allowances(
        operand_bits=_OPERAND_BITS[dump.fpmath_mode],
        coarse_log=True,
        six_digit_values=list_inexact_values(ops),
    )
    outputs = [lowering.symbols[tensor] for tensor in dump.outputs]
    graph = lowering.builder.finish(outputs, name=name, format="onednn", allow=allowances)
    return graph, replace(dump, ops=ops, tensors=lowering.tensors)


class _Lowering:
    def __init__(self, dump: Dump) -> None:
        self.dump, self.builder = dump, GraphBuilder()
        self.symbols: dict[int, Tensor] = {}
        self.tensors: dict[int, LogicalTensor] = {}
        self.layouts = _infer_layouts(dump)
        self.groupings = _find_weight_groupings(dump)

    def lower_op(self, op: Op) -> Op:
        with self.builder.source(str(op.id), op.kind):
            kind = get_kind(op.kind)
            attributes = kind.resolve_attributes(op.attributes)
            inputs = [self._get_operand(op, tensor) for tensor in op.inputs]
            declared = [self.dump.tensors[tensor] for tensor in op.outputs]
            types = kind.infer_output_types(
                [self.tensors[tensor].dtype for tensor in op.inputs],
                [tensor.dtype for tensor in declared],
            )
            if not declared:
                return op
            grouping = self.groupings.get(op.outputs[0])
            if self.dump.has_rewritten_shapes:
                op = resize_channel_scales(op, inputs[0].shape, grouping)
            if op.kind == "Interpolate":
                shapes = inputs[0].shape, declared[0].shape
                op = restore_interpolate_scales(op, *shapes, attributes["data_format"])
            call = Call(
                self.builder,
                {**attributes, **op.attributes},
                tuple(map(as_dtype, types)),
                declared[0].shape if is_shape_known(declared[0].shape) else None,
                functools.partial(self._resolve_strides, op, declared[0]),
                grouping,
            )
            results = kind.lower(call, *inputs)
            results = [results] if isinstance(results, Symbol) else results
            for id, tensor, dtype, result in zip(op.outputs, declared, types, results, strict=True):
                if tensor.shape is not None and not are_shapes_compatible(
                    tensor.shape, result.shape
                ):
                    raise JaxrefError(
                        f"tensor {id} is declared {list(tensor.shape)}, but is inferred as"
                        f" {list(result.shape)}"
                    )
                spec = self._register_tensor(
                    op, id, replace(tensor, dtype=dtype, shape=result.shape)
                )
                self.symbols[id] = self.builder.name(convert_dtype(result, spec.dtype), spec)
        return op

    def _get_operand(self, op: Op, id: int) -> Tensor:
        if id not in self.symbols:
            tensor = self.dump.tensors[id]
            if tensor.dtype == "undef" or not is_shape_known(tensor.shape):
                missing_field = "type" if tensor.dtype == "undef" else "shape"
                flag = f"--dt={id}:TYPE" if missing_field == "type" else f"--in-shapes={id}:SHAPE"
                raise JaxrefError(
                    f"input tensor {id} has no known {missing_field}; set it with {flag}"
                )
            self.symbols[id] = self.builder.add_input(self._register_tensor(op, id, tensor))
        return self.symbols[id]

    def _register_tensor(self, op: Op, id: int, tensor: LogicalTensor) -> TensorSpec:
        assert tensor.shape is not None
        with add_error_context(f"tensor {id}"):
            strides = self._resolve_strides(op, tensor, tensor.shape)
        self.tensors[id] = replace(tensor, strides=strides, order=None)
        layout = self.layouts.get(id) if 2 <= len(tensor.shape) <= 5 else None
        return TensorSpec(str(id), tensor.shape, as_dtype(tensor.dtype), layout, strides=strides)

    def _resolve_strides(
        self, op: Op, tensor: LogicalTensor, shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        if tensor.strides is not None:
            if len(tensor.strides) != len(shape):
                raise JaxrefError(
                    f"strides {list(tensor.strides)} do not match the shape {list(shape)}"
                )
            return tensor.strides
        order = tensor.order
        if order == "input":
            first = self.tensors[op.inputs[0]]
            order = get_axis_order(first.shape or (), first.strides)
        return compute_dense_strides(shape, order if order and len(order) == len(shape) else None)


def _find_weight_groupings(dump: Dump) -> dict[int, WeightGrouping]:
    """Find the weights of each grouped ConvTranspose, and the tensors converted into them."""
    groupings = {}
    for op in reversed(dump.ops):
        if op.kind == "ConvTranspose" and op.attributes.get("groups", 1) > 1 and op.inputs[1:]:
            attributes = get_kind(op.kind).resolve_attributes(op.attributes)
            groupings[op.inputs[1]] = WeightGrouping(
                attributes["groups"], attributes["weights_format"]
            )
        elif (
            op.kind in _CONVERSION_KINDS and op.inputs and op.outputs and op.outputs[0] in groupings
        ):
            groupings[op.inputs[0]] = groupings[op.outputs[0]]
    return groupings


def _infer_layouts(dump: Dump) -> dict[int, str]:
    """Return the layout of each tensor that an operator with a ``data_format`` reads or writes."""
    layouts = {}
    for op in dump.ops:
        with add_error_context(op):
            kind = get_kind(op.kind)
            attributes = kind.resolve_attributes(op.attributes)
        for ports, tensors in zip(kind.ports, (op.inputs, op.outputs), strict=True):
            for port, tensor in zip(ports, tensors, strict=False):
                role = port.name.removeprefix("diff_")
                attribute = "weights_format" if role == "weights" else "data_format"
                if role in ("src", "dst", "weights") and attribute in attributes:
                    layouts[tensor] = attributes[attribute]
    return layouts
