import numpy as np
import pytest

import jaxref
from jaxref import UnpredictableError
from jaxref.formats.tosa.rules import IllegalGraphError


@pytest.fixture
def create_region(block):
    """Return a function that creates a region of one operator with a constant operand."""

    def create(name, kind, constant, result="y i32"):
        region = block(name)
        region.op(kind, [region.input("x i32"), region.add_constant("i32", constant)], result)
        return region

    return create


@pytest.fixture
def create_loop(create_single_op, create_region):
    main = create_single_op("WHILE_LOOP", ["x i32"], "y i32", cond_graph="test", body_graph="body")
    return lambda stop, body: (main, create_region("test", "GREATER", stop, "y bool"), body)


def test_only_the_branch_taken_can_be_unpredictable(load_graph, create_single_op, create_region):
    main = create_single_op("COND_IF", ["c bool", "x i32"], "y i32", then_graph="a", else_graph="b")
    model = load_graph(main, create_region("a", "ADD", 1), create_region("b", "SUB", 1))
    x = np.array([5, 2**31 - 1], "int32")
    assert model.run({"c": np.array([True, False]), "x": x})["y"].tolist() == [6, 2**31 - 2]
    with pytest.raises(UnpredictableError, match=r"sample 1: in a, op y \(ADD\)"):
        model.run({"c": np.array([False, True]), "x": x})


def test_each_sample_has_its_own_iteration_count(load_graph, create_loop, create_region):
    model = load_graph(*create_loop(0, create_region("body", "SUB", 7)))
    assert model.run(np.array([-3, 7, 100], "int32"))["y"].tolist() == [-3, 0, -5]


def test_an_overflow_in_a_loop_body_is_unpredictable(load_graph, create_loop, create_region):
    with pytest.raises(UnpredictableError, match=r"in body, op y \(ADD\).*overflows"):
        load_graph(*create_loop(0, create_region("body", "ADD", 2**29))).run(np.int32(1))


def test_an_infinite_loop_raises_at_the_iteration_limit(
    load_graph, create_loop, create_region, monkeypatch
):
    monkeypatch.setattr("jaxref.formats.tosa.operators.control.MAX_ITERATIONS", 1000)
    with pytest.raises(jaxref.UnsupportedError, match="not ended in 1,000 iterations"):
        load_graph(*create_loop(0, create_region("body", "ADD", 0))).run(np.int32(1))


def test_a_recursive_region_exceeds_the_nesting_limit(load_graph, create_single_op):
    main = create_single_op("COND_IF", ["c bool"], "y i32", then_graph="main", else_graph="main")
    main.data["operators"][0]["inputs"] = ["c", "c"]
    with pytest.raises(IllegalGraphError, match="NestingTooDeep"):
        load_graph(main)


@pytest.fixture
def create_accumulator(block):
    def create(**initial):
        main = block()
        main.tensor("v f32 1", variable=True, variable_name="total", **initial)
        main.op("IDENTITY", ["v"], "before f32 1")
        main.op("ADD", ["before", main.input("x f32 1")], "sum f32 1")
        main.op("IDENTITY", ["sum"], "v")
        main.op("IDENTITY", ["v"], "y f32 1")
        return main

    return create


def test_a_variable_starts_from_its_initial_value(load_graph, create_accumulator):
    model = load_graph(create_accumulator(data=list(np.float32(2).tobytes())))
    assert [model.run([3.0])["y"].item() for _ in range(2)] == [5, 5]
    with pytest.raises(UnpredictableError, match="'total' is read before"):
        load_graph(create_accumulator()).run([3.0])


def test_external_state_is_carried_from_run_to_run(load_graph, create_accumulator):
    model, total = load_graph(create_accumulator(), state="external"), [0.0]
    for x in (1.0, 2.0, 4.0):
        total = model.run({"x": [x], "total": total})["total.next"]
    assert total.tolist() == [7]


def test_a_loop_writes_a_variable(load_graph, create_loop, create_region):
    main, test, body = create_loop(0, create_region("body", "SUB", 1))
    for region in (main, body):
        region.tensor("v f32", variable=True, data=[0] * 4)
    body.op("IDENTITY", [body.op("ADD", ["v", body.add_constant("f32", 0.5)], "sum f32")], "v")
    main.op("IDENTITY", ["v"], "count f32")
    model = load_graph(main, test, body.set_outputs("y"))
    assert [model.run(np.int32(5), precise=p)["count"].item() for p in (False, True)] == [2.5, 2.5]


def test_bounds_follow_the_iterations_of_a_loop(load_graph, create_loop, create_region):
    main, test, body = create_loop(0, create_region("body", "SUB", 1))
    for region in (main, body):
        region.tensor("v f32", variable=True, data=[0] * 4)
    body.op("IDENTITY", [body.op("ADD", ["v", body.add_constant("f32", 0.1)], "sum f32")], "v")
    main.op("IDENTITY", ["v"], "count f32")
    model, count = load_graph(main, test, body.set_outputs("y")), np.int32(200)
    sums = np.cumsum(np.full(200, 0.1, np.float32))
    # The sequential float32 sum is about 20 ULP from the exact one.
    for total, verdict in ((sums[-1], "pass"), (sums[-1] * np.float32(1.0001), "fail")):
        actual = {"count": total.reshape(model.graph.tensors["count"].shape)}
        assert jaxref.check(model, count, actual, budget=0).verdict == verdict
