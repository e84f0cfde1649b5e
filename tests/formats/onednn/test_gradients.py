"""Each backward kind against ``jax.vjp`` of its forward kind."""

import jax
import numpy as np
import pytest

from .dumps import (
    ATTRIBUTES,
    CONV,
    NCX,
    POOL,
    THREE_OUTPUTS,
    WITH_BACKWARD,
    WITH_DST,
    X,
    load_dump,
    make_op,
    run_op,
)

SAME_CONV = {**CONV, "auto_pad": "SAME_LOWER"}
NCX_CONV = {**CONV, **NCX}


def make_case(
    forward,
    inputs,
    backward,
    input_names,
    gradient_indices,
    backward_attributes=None,
    outputs=("f32",),
    **attributes,
):
    """``input_names`` lists the backward inputs: ``x0`` is a forward input, ``y1`` an output.
    ``gradient_indices`` lists the forward inputs whose gradients it returns."""
    values = (
        make_op(forward, inputs, outputs, **attributes),
        backward,
        input_names.split(),
        gradient_indices,
    )
    return pytest.param(*values, {**attributes, **(backward_attributes or {})}, id=backward)


def make_unary_case(kind, input_names, backward_attributes=None, **attributes):
    return make_case(
        kind,
        [X],
        f"{kind}Backward",
        input_names,
        [0],
        backward_attributes,
        **ATTRIBUTES.get(kind, attributes),
    )


def make_conv_cases(kind, x, w, **overrides):
    shapes = [[int(extent) for extent in each.split("x")] for each in (x, w)]
    data = {"dst_shape": shapes[0]} if kind == "Convolution" else {}
    weights = {"weights_shape": shapes[1]}
    yield make_case(kind, [x, w], f"{kind}BackwardData", "dy x1", [0], data, **overrides)
    yield make_case(kind, [x, w], f"{kind}BackwardWeights", "x0 dy", [1], weights, **overrides)


CASES = [
    *(
        make_unary_case(kind, "x0 dy", {"use_dst": 0} if kind in WITH_DST else {})
        for kind in WITH_BACKWARD
    ),
    *(make_unary_case(kind, "y0 dy") for kind in WITH_DST),
    make_unary_case("GELU", "x0 dy", mode="gelu_tanh"),
    make_unary_case("SoftMax", "dy y0"),
    make_unary_case("LogSoftmax", "dy y0", axis=2),
    make_unary_case("MaxPool", "x0 dy", **POOL, dilations=[1, 2]),
    make_unary_case("AvgPool", "dy", {"src_shape": [2, 7, 6, 4]}, **POOL, exclude_pad=1),
    make_unary_case("AvgPool", "dy", {"src_shape": [2, 7, 6, 4]}, **POOL, **NCX, exclude_pad=0),
    make_unary_case("Interpolate", "x0 dy", mode="linear", sizes=[9, 4]),
    make_unary_case("Interpolate", "x0 dy", **NCX, mode="nearest", scales=[2.5, 0.5]),
    make_case("BiasAdd", [X, "7"], "BiasAddBackward", "dy", [1], **NCX),
    make_case("PReLU", [X, "7"], "PReLUBackward", "x0 x1 dy", [0, 1], **NCX),
    make_case("PReLU", [X, "2x1x6x1"], "PReLUBackward", "x0 x1 dy", [0, 1]),
    *make_conv_cases("Convolution", "2x8x6x4", "3x2x2x6", **CONV),
    *make_conv_cases("Convolution", "2x8x6x4", "3x2x2x6", **SAME_CONV),
    *make_conv_cases("Convolution", "2x4x7x6", "6x2x3x2", **NCX_CONV, weights_format="OIX"),
    *make_conv_cases("ConvTranspose", X, "3x2x3x4", **SAME_CONV),
    *make_conv_cases("ConvTranspose", "2x4x7x6", "4x3x3x2", **NCX_CONV, weights_format="IOX"),
    make_case(
        "BatchNormForwardTraining",
        [X, *"4444"],
        "BatchNormTrainingBackward",
        "x0 dy y3 y4 x3",
        [0, 3, 4],
        outputs=["f32"] * 5,
        epsilon=0.1,
    ),
    *(
        make_case(
            "LayerNorm",
            [X, side, side],
            "LayerNormBackward",
            "x0 dy y1 y2 x1 x2",
            [0, 1, 2],
            outputs=THREE_OUTPUTS,
            begin_norm_axis=axis,
        )
        for axis, side in ((-1, "4"), (2, "6x4"))
    ),
]


@pytest.mark.parametrize(
    ("forward", "backward", "input_names", "gradient_indices", "attributes"), CASES
)
def test_a_backward_kind_is_the_vjp_of_its_forward_kind(
    tmp_path, rng, forward, backward, input_names, gradient_indices, attributes
):
    model = load_dump(tmp_path, forward)
    xs = list(model.seeded_inputs().values())
    dy = rng.standard_normal(model.outputs[0].shape, "f")

    @jax.jit
    def run_forward_and_backward(*xs):
        ys, pullback = jax.vjp(lambda *xs: jax.tree.leaves(model.function(*xs)), *xs)
        return ys, pullback([dy, *(0 * y for y in ys[1:])])

    ys, gradients = run_forward_and_backward(*xs)
    values_by_name = {
        "dy": dy,
        **{f"{n}{i}": v for n, vs in (("x", xs), ("y", ys)) for i, v in enumerate(vs)},
    }
    arrays = [np.asarray(values_by_name[name]) for name in input_names]
    shapes = ["x".join(map(str, array.shape)) for array in arrays]
    actual = run_op(
        tmp_path, make_op(backward, shapes, ["f32"] * len(gradient_indices), **attributes), *arrays
    )
    for index, gradient in zip(gradient_indices, actual, strict=True):
        assert np.abs(gradient).max() > 0
        np.testing.assert_allclose(gradient, gradients[index], rtol=1e-4, atol=2e-5)


def test_batch_norm_backward_with_one_output_treats_statistics_as_constants(tmp_path):
    op_record = make_op("BatchNormTrainingBackward", ["2x1", "2x1", "1", "1", "1"], epsilon=1)
    arrays = [np.float32(each) for each in ([[5], [7]], [[2], [6]], [6], [3], [9])]
    assert run_op(tmp_path, op_record, *arrays)[0].tolist() == [[1], [3]]
