"""Lowering a TOSA document to a graph of core operators."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from jaxref import ops
from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError, add_error_context
from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.document import Block, Document, Operation, Tensor
from jaxref.formats.tosa.draft import find_draft_feature
from jaxref.formats.tosa.elements import DTYPES, SHORT_NAMES, get_packed_size
from jaxref.formats.tosa.operators import KINDS
from jaxref.formats.tosa.rules import DraftFeatureError, IllegalGraphError, Level
from jaxref.formats.tosa.scope import Scope, get_variable_name
from jaxref.formats.tosa.value import Value, is_in_range
from jaxref.graph import Graph, SourceOperator
from jaxref.graph.builder import GraphBuilder
from jaxref.ops.error_bounds.model import Allowances

MAX_INLINED_OPERATIONS = 100_000
"""The limit on the operations inlined from regions, which nested calls multiply."""

_UNKNOWN_DIMENSIONS = "unknown dimensions (infer_shapes, of tosa-tools, resolves them)"


def _lower_region(scope: Scope, name: str, inputs: Sequence[Value]) -> list[Value]:
    """Lower a region's operations on ``inputs``, and return its outputs."""
    block = scope.document.get_region(name)
    values = dict(zip(block.inputs, inputs, strict=True))
    for index, operation in enumerate(block.operators):
        source = SourceOperator((*operation.outputs, f"#{index}")[0], operation.op)
        if scope.depth:
            scope.error_prefix = f"in {name}, {source}: "
            if next(scope.inlined_counter) > MAX_INLINED_OPERATIONS:
                raise UnsupportedError(f"inlining exceeds {MAX_INLINED_OPERATIONS:,} operations")
        with (
            add_error_context(source)
            if scope.depth
            else scope.builder.source(source.name, source.kind)
        ):
            _lower_operation(scope, block, operation, values)
    with nullcontext() if scope.depth else scope.builder.source("outputs", "graph"):
        return [scope.read_tensor(block.get_declaration(name), values) for name in block.outputs]


def _lower_operation(
    scope: Scope, block: Block, operation: Operation, values: dict[str, Value]
) -> None:
    kind, call = KINDS[operation.op], Call(scope, operation.op, operation.attribute)
    kind.check_counts(call, operation)
    call.inputs = [
        scope.read_tensor(block.get_declaration(name), values) for name in operation.inputs
    ]
    call.outputs = [block.get_declaration(name) for name in operation.outputs]
    try:
        kind.check_operands(call)
        kind.check(call)
        _check_sizes(call)
        call.finish_checks()
    except IllegalGraphError as error:
        if scope.document.version.minor and (feature := find_draft_feature(call, error.rules)):
            message = f"unsupported: {feature} need TOSA 1.1, and jaxref runs TOSA 1.0"
            raise DraftFeatureError(message, error.rules) from None
        raise
    results = kind.lower(call)
    result_list = results if isinstance(results, list) else [results]
    for tensor, result in zip(call.outputs, result_list, strict=False):
        value = result if isinstance(result, Value) else Value.from_symbol(result, tensor.element)
        if tensor.variable:
            scope.write_variable(tensor, value)
        elif tensor.name in values:
            raise JaxrefError(f"tensor {tensor.name!r} is defined twice")
        else:
            values[tensor.name] = scope.assign_name(value, tensor)


def _check_sizes(call: Call) -> None:
    tensors: list[Any] = [*call.inputs, *call.outputs]
    for tensor in (tensor for tensor in tensors if tensor.element != "shape"):
        if min(tensor.shape, default=0) < 0:
            call.raise_violations()
            raise UnsupportedError(f"{tensor} has {_UNKNOWN_DIMENSIONS}")
        size = math.prod(tensor.shape) * get_packed_size(tensor.element, 1)
        call.check_limit(
            "log2_size", f"the bit length of the byte size of {tensor}", size.bit_length()
        )
        if not size:
            call.raise_violations()
            raise UnpredictableError(f"the result is unpredictable: {tensor} is empty")


def _reject_unsupported(document: Document) -> None:
    """Raise one error that lists every unsupported operator, type and shape."""
    counts: Counter[str] = Counter()
    for block in document.blocks:
        for operation in (x for x in block.operators if x.op not in KINDS):
            custom = f"{operation.attribute.domain_name}.{operation.attribute.operator_name}"
            reasons = {"CUSTOM": f"{custom!r}", "UNKNOWN": "no operator"}
            counts[f"{operation.op} ({reasons.get(operation.op, 'TOSA 1.1')})"] += 1
        for tensor in block.tensors:
            if tensor.type not in SHORT_NAMES:
                counts[f"type {tensor.type}" + " (TOSA 1.1)" * (tensor.type != "UNKNOWN")] += 1
            elif tensor.is_block_scaled:
                counts["block-scaled tensor (TOSA 1.1)"] += 1
            elif tensor.is_unranked or (
                -1 in tensor.shape and block.name == "main" and tensor.name in block.inputs
            ):
                counts[_UNKNOWN_DIMENSIONS] += 1
    if counts:
        features = ", ".join(f"{feature} x{count}" for feature, count in counts.items())
        raise UnsupportedError(f"unsupported in TOSA 1.0 as jaxref runs it: {features}")


def _infer_layouts(block: Block) -> dict[str, str]:
    """Find the layouts that operators define, and propagate them through elementwise ones."""
    layouts: dict[str, str] = {}
    for operation in (*block.operators, *reversed(block.operators)):
        layout = KINDS[operation.op].layout
        names = operation.inputs[: None if layout == "same" else 1] + operation.outputs
        if layout == "same":
            layout = next((layouts[name] for name in names if name in layouts), None)
        for tensor in filter(None, map(block.declarations.get, names)):
            if layout is not None and len(tensor.shape) == len(layout):
                layouts.setdefault(tensor.name, layout)
    return layouts


def _add_input(scope: Scope, tensor: Tensor) -> Value:
    value = Value.from_symbol(scope.builder.add_input(scope.create_spec(tensor)), tensor.element)
    if tensor.element in ("i4", "i48"):
        widened = replace(value, symbol=value.cast("int64"), low=-(2**63), high=2**63 - 1)
        scope.require(
            is_in_range(widened, *value.bounds), f"a value is outside {value.low}..{value.high}"
        )
    return value


def _declare_variables(scope: Scope, external_state: bool) -> dict[str, Tensor]:
    declarations: dict[str, Tensor] = {}
    for tensor in (t for block in scope.document.blocks for t in block.tensors if t.variable):
        name = get_variable_name(tensor)
        first = declarations.setdefault(name, tensor)
        if str(first) != str(tensor):
            raise UnpredictableError(f"variable {name!r} is declared both {first} and {tensor}")
        declarations[name] = first if len(first.data) else tensor
    for name, tensor in declarations.items():
        with scope.builder.source(name, "VARIABLE"):
            if external_state:
                value = _add_input(scope, Tensor(name, tensor.shape, tensor.type)).symbol
            elif len(tensor.data):
                value = scope.load_constant(tensor).symbol
            else:
                value = ops.broadcast_to(
                    scope.add_constant(0, DTYPES[tensor.element]), shape=tensor.shape
                )
                scope.variables[name, "written"] = scope.add_constant(False, bool)
        scope.variables[name, "value"] = value
    return declarations


def lower_document(document: Document, name: str, level: Level, external_state: bool) -> Graph:
    """Check every rule, and return the graph.

    With ``external_state``, a variable ``v`` becomes the input ``v`` and the output ``v.next``.
    """
    _reject_unsupported(document)
    main, builder = document.get_region("main"), GraphBuilder()
    scope = Scope(document, builder, level, _infer_layouts(main), _lower_region)
    if any(main.get_declaration(x).element == "shape" for x in (*main.inputs, *main.outputs)):
        cause = "a shape is an input or output of the graph"
        if document.version.minor:
            raise DraftFeatureError(f"unsupported: {cause}, which needs TOSA 1.1", ["WrongType"])
        raise IllegalGraphError(f"illegal: {cause}", ["WrongType"])
    inputs = []
    for tensor in map(main.get_declaration, main.inputs):
        with builder.source(tensor.name, "input"):
            inputs.append(_add_input(scope, tensor))
    variables = _declare_variables(scope, external_state)
    results = zip(
        scope.run_region("main", inputs), map(main.get_declaration, main.outputs), strict=True
    )
    with builder.source("outputs", "graph"):
        outputs = [(scope.assign_name(x, t) if t.variable else x).symbol for x, t in results]
        if external_state:
            outputs += [builder.name(scope.variables[v, "value"], f"{v}.next") for v in variables]
    return builder.finish(
        outputs, name=name, format="tosa", allow=Allowances(flush_subnormals=True)
    )
