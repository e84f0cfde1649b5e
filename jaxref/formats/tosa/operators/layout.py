"""Operators that move elements: data layout, scatter and gather, and the data nodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array

from jaxref import ops
from jaxref.formats.tosa.call import Call, Check, Lowering
from jaxref.formats.tosa.operators.elementwise import check_same_shape
from jaxref.formats.tosa.operators.windows import split_pairs
from jaxref.formats.tosa.signature import ANY, FLOATS, FP8, INTEGERS, Kind, expand_types
from jaxref.formats.tosa.value import Value, is_in_range


def _check_concat(call: Call) -> None:
    call.check_error_if(not call.inputs, "ConcatNoInputList", "it has no inputs")
    call.raise_violations()
    first, axis = call.inputs[0], call.attributes.axis
    inputs_text = ", ".join(map(str, call.inputs))
    has_mixed_ranks = any(x.rank != first.rank for x in call.inputs)
    call.check_error_if(
        has_mixed_ranks, "ConcatInputRankMismatch", f"the ranks of {inputs_text} differ"
    )
    call.check_axis()
    other_extents = {(x.shape[:axis], x.shape[axis + 1 :]) for x in call.inputs}
    call.check_error_if(
        len(other_extents) > 1,
        "ConcatInputDimMismatch",
        f"{inputs_text} differ on an axis other than {axis}",
    )
    call.raise_violations()
    [(before, after)], length = other_extents, sum(x.shape[axis] for x in call.inputs)
    call.check_output_shape((*before, length, *after), "ConcatShapeSumMismatch")
    call.check_limit("tensor_list_size", "the number of inputs", len(call.inputs))


def _lower_concat(call: Call) -> Value:
    y = ops.concatenate([x.symbol for x in call.inputs], axis=call.attributes.axis)
    return call.create_result(y, [bound for x in call.inputs for bound in x.bounds])


def _check_same_rank(call: Call) -> None:
    x = call.inputs[0]
    cause = f"the ranks of the input {x} and the output {call.output} differ"
    call.check_error_if(x.rank != len(call.output.shape), "RankMismatch", cause)


def _check_length(call: Call, name: str, entries: tuple[int, ...], rule: str) -> None:
    expected_length = call.inputs[0].rank * (2 if name == "padding" else 1)
    call.check_error_if(
        len(entries) != expected_length,
        rule,
        f"{name} {list(entries)} needs {expected_length} entries",
    )


def _check_pad(call: Call) -> None:
    x, padding = call.inputs[0], call.inputs[1].entries
    _check_same_rank(call)
    _check_length(call, "padding", padding, "PadShapeMismatch")
    negative = min(padding, default=0) < 0
    call.check_error_if(negative, "PadSmallerZero", f"padding {list(padding)} is negative")
    call.raise_violations()
    shape = [size + sum(pair) for size, pair in zip(x.shape, split_pairs(padding), strict=True)]
    call.check_output_shape(shape, "PadOutputShapeMismatch")


def _lower_pad(call: Call) -> Value:
    x, padding, fill = call.inputs
    y = ops.pad(x.symbol, fill.symbol, padding=split_pairs(padding.entries))
    return call.create_result(y, (*x.bounds, *fill.bounds))


def _check_reshape(call: Call) -> None:
    x, shape = call.inputs
    cause = f"the input {x} and the output {call.output} differ in size"
    has_size_mismatch = math.prod(x.shape) != math.prod(call.output.shape)
    call.check_error_if(has_size_mismatch, "TensorSizeInputOutputMismatch", cause)
    call.check_output_shape(shape.entries, "WrongOutputShape")


def _check_reverse(call: Call) -> None:
    call.check_axis()
    check_same_shape(call)


def _check_slice(call: Call) -> None:
    x, start, size = call.inputs[0], call.inputs[1].entries, call.inputs[2].entries
    _check_same_rank(call)
    _check_length(call, "start", start, "InputSizeStartLengthMismatch")
    _check_length(call, "size", size, "InputSizeStartLengthMismatch")
    call.raise_violations()
    call.check_error_if(min(start) < 0, "StartSmallerZero", f"start {list(start)} is negative")
    call.check_error_if(min(size) < 1, "SizeSmallerEqualZero", f"size {list(size)} is not positive")
    is_out_of_range = any(a + b > extent for a, b, extent in zip(start, size, x.shape, strict=True))
    cause = f"start {list(start)} plus size {list(size)} is outside {x}"
    call.check_error_if(is_out_of_range, "StartSizeOutsideBounds", cause)
    call.check_output_shape(size, "SizeOutputShapeMismatch")


def _get_slice_limits(call: Call) -> dict[str, Any]:
    start, size = (x.entries for x in call.inputs[1:])
    return {"starts": start, "stops": list(map(int.__add__, start, size))}


def _check_tile(call: Call) -> None:
    x, multiples = call.inputs[0], call.inputs[1].entries
    _check_same_rank(call)
    _check_length(call, "multiples", multiples, "TileMultiplesLengthMismatch")
    call.raise_violations()
    shape = list(map(int.__mul__, x.shape, multiples))
    call.check_output_shape(shape, "TileMultiplesOutputShapeMismatch")


def _check_transpose(call: Call) -> None:
    [x], perms = call.inputs, call.attributes.perms
    _check_same_rank(call)
    _check_length(call, "perms", perms, "TransposePermsLengthMismatch")
    is_out_of_range = not all(0 <= axis < x.rank for axis in perms)
    call.check_error_if(
        is_out_of_range, "IndexOutsideBounds", f"perms {list(perms)} is out of range for {x}"
    )
    call.check_error_if(
        len({*perms}) < len(perms), "IndexUsedTwice", f"perms {list(perms)} has duplicates"
    )
    call.raise_violations()
    shape = [x.shape[axis] for axis in perms]
    call.check_output_shape(shape, "TransposePermsOutputShapeMismatch")


def _create_movement_lowering(
    function: Callable[..., Array], attributes: Callable[[Call], dict]
) -> Lowering:
    def lower(call: Call) -> Value:
        x = call.inputs[0]
        return call.create_result(function(x.symbol, **attributes(call)), x.bounds)

    return lower


def _check_indexing(call: Call) -> None:
    values, indices, *updates = call.inputs
    rows = (values.shape[0], indices.shape[1], values.shape[2])
    cause = f"the batches of {values} and the indices {indices} differ"
    call.check_error_if(indices.shape[0] != rows[0], "BatchMismatch", cause)
    for x in updates:
        call.check_error_if(
            x.shape != rows, "WrongInputShape", f"the input {x} must be {list(rows)}"
        )
    call.check_output_shape(values.shape if updates else rows, "WrongOutputShape")


def _validate_indices(call: Call) -> Array:
    indices, last = call.inputs[1], call.inputs[0].shape[1] - 1
    in_range = is_in_range(indices, 0, last)
    call.require(in_range, f"an index is outside 0..{last}")
    return indices.symbol if in_range is True else ops.clamp(indices.symbol, 0, last)


def _lower_gather(call: Call) -> Value:
    values = call.inputs[0]
    return call.create_result(
        ops.gather(values.symbol, _validate_indices(call), axis=1, batch_axes=1), values.bounds
    )


def _lower_scatter(call: Call) -> Value:
    (values, _, updates), indices = call.inputs, _validate_indices(call)
    # Scatter each index's position and gather it again. A mismatch means a duplicate index.
    positions = ops.positions(indices, axis=1)
    buffer = ops.broadcast_to(call.scope.add_constant(0, "int32"), shape=values.shape[:2])
    scattered = ops.scatter_elements(buffer, indices, positions, axis=1)
    call.require(
        ops.equal(ops.gather_elements(scattered, indices, axis=1), positions),
        "an index is duplicated",
    )
    element_indices = ops.broadcast_to(
        ops.reshape(indices, shape=(*indices.shape, 1)), shape=updates.shape
    )
    y = ops.scatter_elements(values.symbol, element_indices, updates.symbol, axis=1)
    return call.create_result(y, (*values.bounds, *updates.bounds))


def _lower_identity(call: Call) -> Value:
    [x] = call.inputs
    return replace(x, symbol=ops.identity(x.symbol))


def _lower_constant(call: Call) -> Value:
    return call.scope.load_constant(call.output)


def _declare_movement(operands: str, check: Check, lower: Lowering) -> Kind:
    return Kind(f"{operands} -> output T", expand_types(ANY), lower, check)


_STORABLE = expand_types(f"{ANY} i4 i48")
_INDEXABLE = expand_types(f"{INTEGERS} {FLOATS} {FP8}")

KINDS = {
    "CONCAT": _declare_movement("*input T 1+", _check_concat, _lower_concat),
    "PAD": _declare_movement("input T 1+, padding shape, pad_const T [1]", _check_pad, _lower_pad),
    "RESHAPE": _declare_movement(
        "input T, shape shape",
        _check_reshape,
        _create_movement_lowering(ops.reshape, lambda call: {"shape": call.output.shape}),
    ),
    "REVERSE": _declare_movement(
        "input T 1+",
        _check_reverse,
        _create_movement_lowering(ops.reverse, lambda call: {"axis": call.attributes.axis}),
    ),
    "SLICE": _declare_movement(
        "input T 1+, start shape, size shape",
        _check_slice,
        _create_movement_lowering(ops.strided_slice, _get_slice_limits),
    ),
    "TILE": _declare_movement(
        "input T 1+, multiples shape",
        _check_tile,
        _create_movement_lowering(ops.tile, lambda call: {"multiples": call.inputs[1].entries}),
    ),
    "TRANSPOSE": _declare_movement(
        "input T 1+",
        _check_transpose,
        _create_movement_lowering(ops.transpose, lambda call: {"order": call.attributes.perms}),
    ),
    "GATHER": Kind(
        "values T 3, indices i32 2 -> output T 3", _INDEXABLE, _lower_gather, _check_indexing
    ),
    "SCATTER": Kind(
        "values T 3, indices i32 2, input T 3 -> output T 3",
        _INDEXABLE,
        _lower_scatter,
        _check_indexing,
    ),
    "CONST": Kind("-> output T", _STORABLE, _lower_constant),
    "CONST_SHAPE": Kind("-> output T", ["shape"], _lower_constant),
    "IDENTITY": Kind(
        "input T -> output T", _STORABLE, _lower_identity, check_same_shape, layout="same"
    ),
    # A variable is a tensor that is marked as one, so reading and writing it are plain copies.
    "VARIABLE": Kind("-> *variable T", (), lambda _call: []),
    **dict.fromkeys(
        ("VARIABLE_READ", "VARIABLE_WRITE"),
        Kind("input T -> output T", _STORABLE, _lower_identity, check_same_shape),
    ),
}
