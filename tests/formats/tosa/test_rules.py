import itertools

import numpy as np
import pytest

from jaxref import UnpredictableError
from jaxref.formats.tosa.rules import IllegalGraphError

LOW, HIGH = -(2**31), 2**31 - 1
ZERO = ("i8", [0])
POOL = {"kernel": [2, 2], "stride": [2, 2], "pad": [0] * 4, "nan_mode": "PROPAGATE"}
SCALE32 = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}


@pytest.mark.parametrize(
    ("rule", "kind", "operands", "output", "attributes"),
    [
        ("WrongInputList", "ADD", ["a i32 2"], "y i32 2", {}),
        ("WrongType", "ADD", ["a i8 2", "b i8 2"], "y i8 2", {}),
        ("RankMismatch", "ADD", ["a i32 2", "b i32 1 2"], "y i32 2", {}),
        ("BroadcastShapesMismatch", "SUB", ["a i32 2", "b i32 3"], "y i32 3", {}),
        ("AxisLargerRank", "REVERSE", ["a i8 2"], "y i8 2", {"axis": 1}),
        ("WrongRank", "ABS", ["a f32 1 1 1 1 1 1 1"], "y f32 1 1 1 1 1 1 1", {}),
        ("PoolingOutputShapeNonInteger", "MAX_POOL2D", ["a i8 1 5 4 1"], "y i8 1 2 2 1", POOL),
        ("WrongAttribute", "MAXIMUM", ["a i32 2", "b i32 2"], "y i32 2", {}),
        ("InputZeroPointNotZero", "NEGATE", ["a i16 1", ("i16", [1]), "z i16 1"], "y i16 1", {}),
    ],
)
def test_an_illegal_graph_names_its_operator_and_rule(
    load_graph, create_single_op, rule, kind, operands, output, attributes
):
    with pytest.raises(IllegalGraphError, match=rf"op y \({kind}\).*ERROR_IF {rule}") as error_info:
        load_graph(create_single_op(kind, operands, output, **attributes))
    assert error_info.value.rules == {rule}


def test_a_rule_on_a_dynamic_operand_is_checked_at_run_time(load_graph, create_single_op):
    model = load_graph(
        create_single_op("NEGATE", ["x i16 1", "zero i16 1", ("i16", [0])], "y i16 1")
    )
    assert model.run({"x": [5], "zero": [0]})["y"].tolist() == [-5]
    with pytest.raises(IllegalGraphError, match="InputZeroPointNotZero"):
        model.run({"x": [5], "zero": [1]})


def test_exceeding_a_level_limit_is_unpredictable_except_at_level_none(
    load_graph, create_single_op
):
    wide = POOL | {"kernel": [1, 8193], "stride": [1, 1]}
    main = create_single_op("MAX_POOL2D", ["x i8 1 1 8193 1"], "y i8 1 1 1 1", **wide)
    with pytest.raises(UnpredictableError, match="MAX_KERNEL 8192"):
        load_graph(main)
    assert load_graph(main, level="none").outputs[0].shape == (1, 1, 1, 1)


A, B = "a i32 1", "b i32 1"
RESCALE = [A, ("i32", [1 << 30]), ("i8", [10]), ("i32", [0]), ("i32", [0])]
RESCALE16 = ["a i48 1", ("i16", [4]), ("i8", [2]), "b i48 1", ("i32", [0])]
STEEP = ("i16", [-32768] * 257 + [32767] * 256)


@pytest.mark.parametrize(
    ("kind", "operands", "output", "attributes", "last_valid", "first_invalid"),
    [
        ("ADD", [A, B], "y i32 1", {}, [[HIGH - 1], [1]], [[HIGH], [1]]),
        ("SUB", [A, B], "y i32 1", {}, [[-1], [LOW]], [[0], [LOW]]),
        ("MUL", [A, B, ("i8", [1])], "y i32 1", {}, [[HIGH], [2]], [[-(2**30)], [-4]]),
        ("MUL", [A, B, "s i8 1"], "y i32 1", {}, [[HIGH], [9], [0]], [[1], [1], [64]]),
        ("INTDIV", [A, B], "y i32 1", {}, [[1], [1]], [[1], [0]]),
        ("INTDIV", [A, B], "y i32 1", {}, [[LOW + 1], [-1]], [[LOW], [-1]]),
        ("ABS", [A], "y i32 1", {}, [[LOW + 1]], [[LOW]]),
        ("LOGICAL_LEFT_SHIFT", ["a i8 1", "b i8 1"], "y i8 1", {}, [[1], [7]], [[1], [8]]),
        ("POW", ["a f32 1", "b f32 1"], "y f32 1", {}, [[1e-40], [0.0]], [[0.0], [0.0]]),
        ("CAST", ["a f32 1"], "y i8 1", {}, [[np.inf]], [[np.nan]]),
        ("TABLE", ["a i16 1", STEEP], "y i32 1", {}, [[-1]], [[0]]),
        ("REDUCE_SUM", ["a i32 3"], "y i32 1", {}, [[HIGH, -1, 1]], [[HIGH, 1, -1]]),
        ("RESCALE", RESCALE, "y i32 1", SCALE32, [[511]], [[512]]),
        ("RESCALE", RESCALE, "y i32 1", SCALE32, [[-512]], [[-513]]),
        ("RESCALE", RESCALE16, "y i32 1", {"rounding_mode": 1}, [[HIGH], [0]], [[HIGH + 1], [0]]),
        ("IDENTITY", ["a i48 1"], "y i48 1", {}, [[2**47 - 1]], [[2**47]]),
        (
            "GATHER",
            ["a i8 1 1 1", "b i32 1 1"],
            "y i8 1 1 1",
            {},
            [[[[1]]], [[0]]],
            [[[[1]]], [[1]]],
        ),
        (
            "SCATTER",
            [("i8", [[[0], [0]]]), "b i32 1 2", ("i8", [[[1], [2]]])],
            "y i8 1 2 1",
            {},
            [[[1, 0]]],
            [[[1, 1]]],
        ),
    ],
)
def test_a_require_fails_exactly_past_its_limit(
    load_graph, create_single_op, kind, operands, output, attributes, last_valid, first_invalid
):
    model = load_graph(create_single_op(kind, operands, output, **attributes))
    model.run(dict(zip(model.graph.inputs, last_valid, strict=True)))
    with pytest.raises(UnpredictableError, match="unpredictable"):
        model.run(dict(zip(model.graph.inputs, first_invalid, strict=True)))


def test_a_bias_that_overflows_names_its_sample(load_graph, create_single_op):
    operands = ["x i8 1 1 1 1", ("i8", [[[[1]]]]), ("i32", [HIGH - 5]), ZERO, ZERO]
    window = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": "INT32"}
    model = load_graph(create_single_op("CONV2D", operands, "y i32 1 1 1 1", **window))
    with pytest.raises(UnpredictableError, match=r"sample 2.*bias"):
        model.run(np.array([-128, 5, 6], "int8").reshape(3, 1, 1, 1, 1))


def test_a_partial_sum_may_not_overflow_even_if_the_total_fits(load_graph, create_single_op):
    # With a zero point of 127, -128 represents -255. The weights are 128, except the last, -127.
    count = 2**31 // (255 * 128) + 2
    weights = np.append(np.full(count - 1, 127), -128).reshape(1, count, 1)
    operands = [f"a i8 1 1 {count}", ("i8", weights), ("i8", [127]), ("i8", [-1])]
    model = load_graph(create_single_op("MATMUL", operands, "y i32 1 1 1"))
    a = np.full((1, 1, count), -128, "int8")
    a[..., -2] = 127 - (2**31 - 255 * 128 * (count - 2)) // 128
    assert model.run(a)["y"].item() == LOW + 255 * 127
    a[..., -2] -= 1
    with pytest.raises(UnpredictableError, match="partial sum"):
        model.run(a)


def test_range_analysis_never_misses_an_overflow(load_graph, block, rng):
    operations = {"ADD": int.__add__, "SUB": int.__sub__, "MAXIMUM": max, "MINIMUM": min}
    x, overflow_count = np.array([-128, -1, 0, 127], "int8"), 0
    for _ in range(12):
        main = block()
        name = main.op("CAST", [main.input("x i8 4")], "wide i32 4")
        name = main.op("LOGICAL_LEFT_SHIFT", [name, main.add_constant("i32", [23])], "start i32 4")
        steps = [[int(item) << 23 for item in x]]
        for index, kind in enumerate(rng.choice(list(operations), 4).tolist()):
            operand = int(rng.integers(LOW, HIGH)) * 3 // 5
            names = [name, main.add_constant("i32", [operand])]
            name = main.op(kind, names, f"t{index} i32 4", nan_mode="PROPAGATE")
            steps.append([operations[kind](item, operand) for item in steps[-1]])
        if all(LOW <= item <= HIGH for item in itertools.chain(*steps)):
            assert load_graph(main).run(x)[name].tolist() == steps[-1]
        else:
            overflow_count += 1
            with pytest.raises(UnpredictableError, match="overflows"):
                load_graph(main).run(x)
    assert 0 < overflow_count < 12
