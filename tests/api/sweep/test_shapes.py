"""Planning, shrinking and describing shapes, with predicates in place of kernels."""

import math

import pytest

from jaxref import JaxrefError
from jaxref.api.sweep.conditions import infer_conditions
from jaxref.api.sweep.shapes import parse_shape_space
from jaxref.api.sweep.shrinking import probe_dimensions, shrink_shape

SPACE = parse_shape_space("m k, k n", {}, {})


def test_the_plan_has_every_tile_edge_of_every_dimension_within_the_size_limit():
    shapes = SPACE.plan_shapes(0)
    for name in "mkn":
        assert {1, 2, 31, 32, 33, 97, 1023, 1024, 1025} <= {shape[name] for shape in shapes}
    assert max(math.prod(shape.values()) for shape in shapes) <= 2**19
    assert shapes == SPACE.plan_shapes(0) != SPACE.plan_shapes(1)


def test_extents_can_be_fixed_ranged_and_tied_to_a_multiple():
    space = parse_shape_space("a b c", {"a": 7, "b": range(10, 50, 3)}, {"b": 2, "c": 16})
    shapes = space.plan_shapes(0)
    assert {shape["a"] for shape in shapes} == {7}
    assert {10, 46} <= {shape["b"] for shape in shapes} <= set(range(10, 50, 6))
    assert {16, 48, 1008, 1024} <= {shape["c"] for shape in shapes} <= set(range(16, 1025, 16))


@pytest.mark.parametrize("signature", ["m k+1", "m, -3", "m * , k", 3])
def test_an_invalid_signature_is_rejected(signature):
    with pytest.raises(JaxrefError, match="shapes"):
        parse_shape_space(signature, {}, {})


@pytest.mark.parametrize(
    ("predicate", "minimal", "conditions"),
    [
        (lambda m, k, n: k % 32, (1, 1, 1), "k is no multiple of 32"),
        (lambda m, k, n: k > 32 and k % 32, (1, 33, 1), "k is at least 33; k is no multiple of 32"),
        (lambda m, k, n: n > 1000, (1, 1, 1001), "n is at least 1001"),
        (lambda m, k, n: m % 64 == 0, (64, 1, 1), "m is a multiple of 64"),
        (lambda m, k, n: m == n > 1, (2, 1, 2), "m is at least 2; m equals n"),
        (lambda m, k, n: m > n, (2, 1, 1), "m exceeds n"),
        (lambda m, k, n: m > 16 and n > 8, (17, 1, 9), "m is at least 17; n is at least 9"),
        (lambda m, k, n: k == 1, (1, 1, 1), "k is 1"),
    ],
)
def test_a_failure_is_shrunk_and_its_conditions_are_inferred(predicate, minimal, conditions):
    shapes = {True: [], False: []}

    def is_failing(shape):
        shapes[bool(predicate(**shape))].append(shape)
        return bool(predicate(**shape))

    shape = shrink_shape(SPACE, next(filter(is_failing, SPACE.plan_shapes(0))), is_failing)
    probe_dimensions(SPACE, shape, is_failing)
    assert tuple(shape.values()) == minimal
    assert "; ".join(infer_conditions(shapes[True], shapes[False])) == conditions
