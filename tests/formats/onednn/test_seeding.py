from pathlib import Path

import numpy as np

import jaxref

from .dumps import THREE_OUTPUTS, X, load_dump, make_op


def test_statistics_inputs_are_computed_from_each_sample(tmp_path):
    model = load_dump(
        tmp_path, make_op("BatchNormTrainingBackward", [X, X, *"444"], THREE_OUTPUTS, epsilon=0.1)
    )
    x, _, mean, variance, _ = model.seeded_inputs(samples=3).values()
    np.testing.assert_allclose(mean, x.mean((1, 2, 3)), atol=1e-6)
    np.testing.assert_allclose(variance, x.var((1, 2, 3)), rtol=1e-5)


def test_a_forward_result_lies_in_its_operators_range(tmp_path):
    _, y = load_dump(tmp_path, make_op("SoftMaxBackward", [X, X])).seeded_inputs().values()
    np.testing.assert_allclose(y.sum(1), 1, rtol=1e-5)
    y, _ = load_dump(tmp_path, make_op("SigmoidBackward", [X, X])).seeded_inputs().values()
    assert y.min() > 0 and y.max() < 1


def test_attention_statistics_reproduce_normalized_probabilities(tmp_path):
    model = load_dump(
        tmp_path,
        make_op("MatMul", ["5x8", "8x9"]),
        make_op("Subtract", ["2=f32", "3=5x1"], ["4=f32"], id=1),
        make_op("Exp", ["4=f32"], ["5=f32"], id=2),
    )
    np.testing.assert_allclose(model.run(model.seeded_inputs())["5"].sum(1), 1, rtol=1e-5)


def test_a_causal_mask_excludes_later_positions():
    model = jaxref.load(Path(__file__).parents[3] / "data" / "onednn" / "attention.json")
    probabilities = model.run(model.seeded_inputs(), intermediates=["16"])["16"]
    assert not np.triu(probabilities, 1).any() and np.tril(probabilities)[..., 0].all()
