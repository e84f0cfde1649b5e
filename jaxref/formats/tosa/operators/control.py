"""COND_IF and WHILE_LOOP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import Array

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.signature import Kind
from jaxref.formats.tosa.value import Value
from jaxref.graph.builder import GraphBuilder
from jaxref.graph.subgraph import NestedGraph
from jaxref.ops.loops import while_loop
from jaxref.tensors import TensorSpec

MAX_ITERATIONS = 1 << 24
"""A loop that has not ended by then is assumed never to end."""


def _get_region_signature(call: Call, graph: str) -> list[list[Any]]:
    block = call.scope.document.get_region(getattr(call.attributes, graph))
    return [
        [block.get_declaration(name) for name in names] for names in (block.inputs, block.outputs)
    ]


def _check_types_match(
    call: Call, expected_tensors: Any, declared_tensors: Sequence, rule: str, subject: str
) -> None:
    expected, found = (
        ", ".join(map(str, tensors)) for tensors in (expected_tensors, declared_tensors)
    )
    call.check_error_if(expected != found, rule, f"{subject} ({found}), but must be ({expected})")


def _check_nesting(call: Call) -> None:
    level = call.scope.level
    cause = f"it is nested deeper than the {level.nesting} of level {level.name}"
    call.check_error_if(call.scope.depth >= level.nesting, "NestingTooDeep", cause)
    lengths = len(call.inputs) - (call.kind == "COND_IF"), len(call.outputs)
    call.check_limit("tensor_list_size", "the length of a list", *lengths)


def _check_if(call: Call) -> None:
    condition, *inputs = call.inputs
    cause = f"the condition is {condition}, not one bool"
    call.check_error_if(condition.element != "bool", "CondIfCondNotMatchingBool", cause)
    call.check_error_if(math.prod(condition.shape) != 1, "CondIfCondShapeNotSizeOne", cause)
    for branch in ("Then", "Else"):
        graph = f"{branch.lower()}_graph"
        sides = zip(
            ("Input", "Output"),
            (inputs, call.outputs),
            _get_region_signature(call, graph),
            strict=True,
        )
        for side, expected_tensors, declared_tensors in sides:
            rule = f"CondIf{side}List{branch}GraphMismatch"
            _check_types_match(
                call,
                expected_tensors,
                declared_tensors,
                rule,
                f"the {side.lower()}s of {graph} are",
            )
    _check_nesting(call)


def _lower_if(call: Call) -> list[Value]:
    """Run both graphs and select, as a batch must anyway. Only the taken one's REQUIREs count."""
    (condition, *inputs), scope = call.inputs, call.scope
    taken, branches = condition.get_scalar(), []
    graphs = call.attributes.then_graph, call.attributes.else_graph
    for graph, active in zip(graphs, (taken, ops.bitwise_not(taken)), strict=True):
        inner = scope.create_nested(active)
        branches.append((inner.run_region(graph, inputs), inner.variables))
    (first, first_state), (second, second_state) = branches
    for name, state in first_state.items():
        if state is not second_state[name]:
            scope.variables[name] = ops.select(taken, state, second_state[name])
    return [
        Value.from_symbol(ops.select(taken, a.symbol, b.symbol), a.element, (*a.bounds, *b.bounds))
        for a, b in zip(first, second, strict=True)
    ]


def _check_while(call: Call) -> None:
    (test_inputs, test_outputs), (taken, body_outputs) = (
        _get_region_signature(call, "cond_graph"),
        _get_region_signature(call, "body_graph"),
    )
    for declared_tensors, rule, subject in (
        (call.outputs, "OutputList", "the outputs are"),
        (test_inputs, "CondGraph", "the inputs of cond_graph are"),
        (taken, "BodyGraphInput", "the inputs of body_graph are"),
        (body_outputs, "BodyGraphOutput", "the outputs of body_graph are"),
    ):
        _check_types_match(call, call.inputs, declared_tensors, f"InputList{rule}Mismatch", subject)
    cause = f"cond_graph gives ({', '.join(map(str, test_outputs))}), not one bool"
    other_type = [x.element for x in test_outputs] != ["bool"]
    call.check_error_if(other_type, "CondGraphOutputNotMatchingBool", cause)
    several = any(math.prod(x.shape) != 1 for x in test_outputs)
    call.check_error_if(several, "CondGraphOutputShapeNotSizeOne", cause)
    _check_nesting(call)


def _lower_region(call: Call, region: str, state: Sequence[Array]) -> NestedGraph:
    """Lower a region to a function from the operands and variables to its results and variables."""
    builder, count = GraphBuilder(), len(call.inputs)
    symbols = [builder.add_input(TensorSpec(str(i), x.shape, x.dtype)) for i, x in enumerate(state)]
    variables: dict[tuple[str, str], Array] = dict(
        zip(call.scope.variables, symbols[count:], strict=True)
    )
    inner = replace(
        call.scope.create_nested(None), builder=builder, active=None, variables=variables
    )
    inputs = [
        Value.from_symbol(symbol, x.element)
        for symbol, x in zip(symbols, call.inputs, strict=False)
    ]
    with builder.source(region, "region"):
        results = [*(x.symbol for x in inner.run_region(region, inputs)), *variables.values()]
        outputs = [builder.name(x, f"result {i}") for i, x in enumerate(results)]
    return NestedGraph(builder.finish(outputs, name=region, format="tosa"))


def _lower_while(call: Call) -> list[Array]:
    scope, attributes = call.scope, call.attributes
    state = [*(x.symbol for x in call.inputs), *scope.variables.values()]
    test, body = (
        _lower_region(call, region, state)
        for region in (attributes.cond_graph, attributes.body_graph)
    )
    active = scope.add_constant(True, "bool") if scope.active is None else scope.active
    *results, met = while_loop(
        state, active, test=test, body=body, limit=MAX_ITERATIONS, result="all"
    )
    rules = (*test.graph.requirements, *body.graph.requirements)
    for index, rule in enumerate(rules):
        scope.require(ops.gather(met, scope.add_constant(index, "int32")), rule.rule, rule.error)
    ended = ops.gather(met, scope.add_constant(len(rules), "int32"))
    scope.require(
        ended, f"the loop has not ended in {MAX_ITERATIONS:,} iterations", UnsupportedError
    )
    scope.variables.update(zip(list(scope.variables), results[len(call.inputs) :], strict=True))
    return results[: len(call.inputs)]


KINDS = {
    "COND_IF": Kind("condition C, *input T -> *output T", (), _lower_if, _check_if),
    "WHILE_LOOP": Kind("*input T -> *output T", (), _lower_while, _check_while),
}
