from dataclasses import replace

import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.api.examples import example
from jaxref.graph import GraphBuilder
from jaxref.runtime import hlo
from jaxref.runtime.workload import analyze_workload
from jaxref.tensors import TensorSpec


def list_kinds(unit):
    return [source.kind for source in unit.operators]


def test_units_flops_and_memory_are_those_of_the_compiled_program(rng):
    w = rng.random((128, 256), "f4")
    model = jaxref.trace(lambda x: ops.tanh(ops.relu(ops.matmul(x, w))), np.zeros((64, 128), "f4"))
    workload = analyze_workload(model.graph)
    [stage] = workload.stages
    assert (workload.status, stage.name) == ("ok", "run")
    assert list_kinds(stage.units[0]) == ["matmul"]
    assert list_kinds(stage.units[-1])[-2:] == ["relu", "tanh"]
    assert stage.flops == pytest.approx(2 * 64 * 128 * 256, rel=0.1)
    sizes = {
        role: [x.nbytes for x in stage.tensors if x.role == role]
        for role in ("input", "constant", "temporary", "output")
    }
    assert sizes == {
        "input": [32768],
        "constant": [131072],
        "temporary": [65536],
        "output": [65536],
    }
    assert stage.peak_bytes - stage.temporary_bytes == pytest.approx(32768 + 131072 + 65536, abs=64)


def test_work_on_constants_is_a_stage_of_its_own():
    builder = GraphBuilder()
    x = builder.add_input(TensorSpec("x", (4, 128), "f32"))
    w = ops.dequantize(builder.add_constant(np.ones((128, 64), "i1"), "codes"), 0.5)
    graph = builder.finish([builder.name(ops.matmul(x, w), "y")], name="g", format="jaxref")
    prepare, run = analyze_workload(graph).stages
    assert {kind for unit in prepare.units for kind in list_kinds(unit)} == {"dequantize"}
    assert {kind for unit in run.units for kind in list_kinds(unit)} == {"matmul"}
    assert [(x.role, x.nbytes) for x in prepare.tensors] == [
        ("constant", 8192),
        ("prepared", 32768),
    ]
    assert prepare.tensors[1] in run.tensors
    assert "codes" not in [x.name for x in run.tensors]


@pytest.mark.parametrize("name", ["digits_f32.tosa", "digits_int8.tosa"])
def test_a_unit_names_only_operators_that_follow_one_another(name):
    graph = jaxref.load(example(name)).graph
    workload = analyze_workload(graph)
    assert [source.kind for source in workload.absorbed] in (["RESHAPE"], [])
    for unit in workload.units:
        indices = [graph.sources.index(source) for source in unit.operators]
        assert np.all(np.diff(indices) == 1), unit


def test_what_cannot_be_compiled_is_listed_and_not_raised():
    graph = jaxref.trace(lambda x: ops.tanh(ops.relu(ops.exp(x))), np.zeros(3, "f4")).graph

    def raise_unsupported(*_, **__):
        raise NotImplementedError("no such kernel")

    first, middle, last = graph.nodes
    broken = [
        replace(x, operator=replace(x.operator, function=raise_unsupported)) for x in (first, last)
    ]
    workload = analyze_workload(replace(graph, nodes=(broken[0], middle, broken[1])))
    assert (workload.status, workload.stages) == ("unsupported", ())
    assert workload.unsupported == (
        f"{first.source}: no such kernel",
        f"{last.source}: no such kernel",
    )


def test_program_text_in_an_unknown_format_is_not_parsed():
    assert hlo.parse_module("module @jit_f { func.func public @main() }") is None
    assert hlo.parse_module("ENTRY %main () -> f32[] {\n  ROOT %x := something new\n}") is None
