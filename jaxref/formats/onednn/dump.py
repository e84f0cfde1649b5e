"""A oneDNN Graph dump as plain data, and the reader of its JSON."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.onednn.attributes import (
    LEGACY_NAMES,
    PARTITION_ATTRIBUTES,
    parse_json_attribute,
)

T = TypeVar("T")

MAX_RANK = 12

# A JSON string, or an infinity or NaN as C++ streams print it.
_STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]|\\.)*+"?|(-?inf\b|-?nan\b(?:\(\w*\))?)', re.DOTALL)

ElementType = Literal[
    "f32", "f16", "bf16", "s32", "s64", "s8", "u8", "s4", "u4", "f8_e5m2", "f8_e4m3", "boolean",
    "undef",
]  # fmt: skip
Property = Literal["undef", "variable", "constant", "host_scalar"]
FpmathMode = Literal["strict", "bf16", "f16", "tf32", "any"]


@dataclass(frozen=True)
class LogicalTensor:
    """A logical tensor. A field that is None is inferred."""

    dtype: str
    shape: tuple[int, ...] | None = None
    """A negative extent is unknown."""
    strides: tuple[int, ...] | None = None
    order: tuple[int, ...] | Literal["input"] | None = None
    """Without strides: the axes from slowest to fastest, or those of the producer's first input."""
    property: str = "undef"


@dataclass(frozen=True)
class Op:
    """An operator, with only the attributes that the file specifies."""

    id: int
    kind: str
    attributes: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    six_digit_attributes: frozenset[str] = frozenset()
    """The float attributes that the file prints with at most six significant digits."""

    def __str__(self) -> str:
        return f"op {self.id} ({self.kind})"


@dataclass(frozen=True)
class Dump:
    """Operators in topological order, and their tensors by id."""

    ops: tuple[Op, ...]
    tensors: Mapping[int, LogicalTensor]
    fpmath_mode: str = "strict"
    fpmath_for_integers: bool = False
    has_rewritten_shapes: bool = False
    """Whether a rewrite may have changed the shapes that the file was written for."""

    @cached_property
    def producers(self) -> dict[int, Op]:
        """The operator that computes each tensor."""
        return {tensor: op for op in self.ops for tensor in op.outputs}

    @cached_property
    def consumers(self) -> dict[int, list[Op]]:
        """The operators that read each tensor. A tensor without consumers has no entry."""
        consumers: dict[int, list[Op]] = {}
        for op in self.ops:
            for tensor in op.inputs:
                consumers.setdefault(tensor, []).append(op)
        return consumers

    # The file's own lists of ports are often absent, and sometimes wrong.
    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """The tensors that no operator produces, in order of first use."""
        return tuple(tensor for tensor in self.consumers if tensor not in self.producers)

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """The tensors without consumers, and those that an End marks."""
        marked = [op.inputs[0] for op in self.ops if op.kind == "End" and op.inputs]
        unconsumed = [tensor for tensor in self.producers if tensor not in self.consumers]
        return tuple(dict.fromkeys(unconsumed + marked))

    def replace_tensors(self, tensors: Mapping[int, LogicalTensor]) -> "Dump":
        """Return the dump with some tensors replaced."""
        return replace(self, tensors={**self.tensors, **tensors})


_Id = Annotated[int, msgspec.Meta(ge=0)]
_Extents = Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_RANK)]


class _TensorRecord(msgspec.Struct):
    id: _Id
    dtype: ElementType
    shape: _Extents
    stride: _Extents | None = None
    property_type: Property = "undef"


class _AttributeRecord(msgspec.Struct):
    type: str
    value: Any


class _OpRecord(msgspec.Struct):
    id: _Id
    kind: str
    inputs: list[_TensorRecord]
    outputs: list[_TensorRecord]
    attrs: dict[str, _AttributeRecord] = {}


class _FileRecord(msgspec.Struct):
    graph: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    fpmath_mode: FpmathMode = "strict"
    fpmath_mode_apply_to_int: Literal["true", "false"] | bool = False


def normalize_kind_name(kind: str) -> str:
    """Return the current name of a kind, which may be a legacy name.

    >>> normalize_kind_name("ConvolutionBackpropFilters")
    'ConvolutionBackwardWeights'
    """
    return re.sub("Backprop(Filters)?", lambda match: "Backward" + "Weights" * bool(match[1]), kind)


def read_dump(path: Path) -> Dump:
    """Read the JSON that ``ONEDNN_GRAPH_DUMP=graph`` writes."""
    try:
        content = _parse_json(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise JaxrefError(f"not valid JSON: {error}") from None
    with add_error_context("not a oneDNN Graph dump"):
        file = _convert_record(content, _FileRecord)
    ops, records = [], []
    for index, entry in enumerate(file.graph):
        with add_error_context(
            f"op {entry.get('id', f'number {index + 1}')} ({entry.get('kind')})"
        ):
            records.append(_convert_record(entry, _OpRecord))
            ops.append(_build_op(records[-1]))
    ordered = sort_topologically(ops)
    tensors = {output.id: _build_tensor(output) for record in records for output in record.outputs}
    computed = set(tensors)
    for op, record in zip(ops, records, strict=True):
        with add_error_context(op):
            for declaration in record.inputs:
                tensor = _build_tensor(declaration)
                first = tensors.get(declaration.id, tensor)
                tensors[declaration.id] = _merge_declarations(
                    declaration.id, first, tensor, declaration.id in computed
                )
    for_integers = file.fpmath_mode_apply_to_int in (True, "true")
    return Dump(ordered, tensors, file.fpmath_mode, for_integers)


def _parse_json(data: bytes) -> Any:
    """Parse the library's JSON, in which names are arbitrary bytes and floats may be ``inf``."""

    def convert_token(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        return "NaN" if "nan" in match[1] else match[1].replace("inf", "Infinity")

    text = data.decode(json.detect_encoding(data), "replace")
    return json.loads(_STRING_OR_NON_FINITE.sub(convert_token, text), strict=False)


def _convert_record(content: Any, record: type[T]) -> T:
    try:
        return msgspec.convert(content, record)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise JaxrefError(str(error)) from None


def _build_op(record: _OpRecord) -> Op:
    attributes = {
        LEGACY_NAMES.get(name, name): entry
        for name, entry in record.attrs.items()
        if name not in PARTITION_ATTRIBUTES
    }
    return Op(
        record.id,
        normalize_kind_name(record.kind),
        {
            name: parse_json_attribute(name, entry.type, entry.value)
            for name, entry in attributes.items()
        },
        tuple(tensor.id for tensor in record.inputs),
        tuple(tensor.id for tensor in record.outputs),
        frozenset(name for name, entry in attributes.items() if _has_six_digits(entry)),
    )


def _has_six_digits(entry: _AttributeRecord) -> bool:
    values = entry.value if isinstance(entry.value, list) else [entry.value]
    return entry.type.startswith("f32") and all(float(f"{x:.6g}") == x for x in values)


def _build_tensor(record: _TensorRecord) -> LogicalTensor:
    # A shape with any unknown extent is dumped as one negative number, and so are strides.
    shape = None if len(record.shape) == 1 and record.shape[0] < 0 else record.shape
    strides = record.stride
    if strides is not None and (min(strides, default=0) < 0 or len(strides) != len(shape or ())):
        strides = None
    return LogicalTensor(
        record.dtype, shape, strides if shape else None, property=record.property_type
    )


def _merge_declarations(
    id: int, first: LogicalTensor, second: LogicalTensor, computed: bool
) -> LogicalTensor:
    """Merge two declarations of one tensor, each of which may be incomplete."""
    if len({first.dtype, second.dtype} - {"undef"}) > 1:
        raise JaxrefError(f"tensor {id} is {second.dtype} here, but {first.dtype} elsewhere")
    if first.shape is not None and second.shape is not None:
        # One of benchdnn's own graphs reads a computed tensor under a shape that broadcasts to it.
        consumed_shape = [-1 if computed and extent == 1 else extent for extent in second.shape]
        if not are_shapes_compatible(first.shape, consumed_shape):
            raise JaxrefError(
                f"tensor {id} has shape {list(second.shape)}, but {list(first.shape)} elsewhere"
            )
    return LogicalTensor(
        second.dtype if first.dtype == "undef" else first.dtype,
        first.shape if is_shape_known(first.shape) or second.shape is None else second.shape,
        first.strides
        or (
            None if is_shape_known(first.shape) and second.shape != first.shape else second.strides
        ),
        property=second.property if first.property == "undef" else first.property,
    )


def is_shape_known(shape: Sequence[int] | None) -> bool:
    """Return whether the rank and all extents of ``shape`` are known."""
    return shape is not None and min(shape, default=0) >= 0


def are_shapes_compatible(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two shapes are equal on every axis where both extents are known."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or min(a, b) < 0 for a, b in pairs)


def sort_topologically(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Sort operators so that each follows its producers, and otherwise keep the file's order."""
    producers: dict[int, int] = {}
    ids: set[int] = set()
    for index, op in enumerate(ops):
        if op.id in ids:
            raise JaxrefError(f"{op}: another operator has this id")
        ids.add(op.id)
        for tensor in op.outputs:
            if tensor in producers:
                raise JaxrefError(
                    f"{op}: tensor {tensor} is also produced by {ops[producers[tensor]]}"
                )
            producers[tensor] = index
    sorter = TopologicalSorter(
        {index: [producers[t] for t in op.inputs if t in producers] for index, op in enumerate(ops)}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = [str(ops[index]) for index in error.args[1]]
        abbreviated = cycle if len(cycle) < 8 else [*cycle[:6], "...", cycle[-1]]
        raise JaxrefError(f"the graph has a cycle: {' -> '.join(abbreviated)}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready, index)
        ordered.append(ops[index := heappop(ready)])
        sorter.done(index)
    return tuple(ordered)


def get_axis_order(shape: Sequence[int], strides: Sequence[int] | None) -> tuple[int, ...]:
    """Return the axes by decreasing stride. Of equal strides, the larger extent is the slower axis.

    >>> get_axis_order((2, 3, 4), (12, 1, 3))
    (0, 2, 1)
    """
    if not strides or min(strides) <= 0:
        return tuple(range(len(shape)))
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis])))


def compute_dense_strides(
    shape: Sequence[int], order: Iterable[int] | None = None
) -> tuple[int, ...]:
    """Return the strides of a dense buffer. ``order`` lists its axes from slowest to fastest.

    >>> compute_dense_strides((2, 3, 4), (0, 2, 1))
    (12, 1, 3)
    """
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if order is None else order)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
