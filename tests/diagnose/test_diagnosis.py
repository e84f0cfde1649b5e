import json
import runpy

import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, example, ops


@pytest.fixture(scope="module")
def digits():
    return jaxref.load(example("digits_int8.tosa")), np.load(example("digits_int8.input.npy"))


@pytest.fixture(scope="module")
def faulty(digits):
    return jaxref.check(*digits, dict(np.load(example("digits_int8.faulty.npz"))))


@pytest.mark.parametrize("cause", sorted(ops.CATALOGUE.keys() - {"last_window"}))
def test_each_catalogued_fault_is_named(peer, rng, cause):
    peer("torch")
    from benchmarks.fault_cases import CASES

    reference, inputs, actual = dict(CASES)[cause](rng, 10)
    model = jaxref.trace(reference, *inputs)
    report = jaxref.check(model, inputs, actual)
    assert [fault.cause for fault in report.faults] == [cause]
    assert cause in repr(report.explain())


def test_a_shape_mismatch_is_rejected_with_its_cause():
    x = np.arange(10, dtype=np.float32).reshape(1, 5, 2)
    model = jaxref.trace(lambda x: ops.max_pool(x, kernel=2), x)
    with pytest.raises(JaxrefError, match=r"shape \[1, 3, 2\].*last_window:keep at op max_pool_1"):
        jaxref.check(model, x, x[:, [1, 3, 4]])
    model = jaxref.trace(lambda x: ops.relu(x), x)
    with pytest.raises(JaxrefError, match=r"output_layout.*order \[0, 2, 1\]"):
        jaxref.check(model, x, x.mT)


def test_the_faulty_layer_is_found_from_final_outputs_alone(digits):
    [fault] = jaxref.check(*digits, np.load(example("digits_int8.faulty.npz"))["logits"]).faults
    assert (fault.node.name, fault.cause) == ("conv2", "pad_with_zero")


def test_one_flipped_bit_is_given_no_cause(digits):
    model, images = digits
    for sample in range(4):
        logits = np.load(example("digits_int8.output.npy"))[sample]
        logits[0, sample] ^= 1
        assert [fault.cause for fault in jaxref.check(model, images[sample], logits).faults] == [
            None
        ]


@pytest.mark.parametrize(
    ("inject_fault", "pattern"),
    [
        (lambda y: y * np.float32(1.5), "a constant factor of 1.5"),
        (
            lambda y: y + (np.arange(6) == 4),
            "only in index 4 of axis 3; they differ by a constant 1",
        ),
        (lambda y: y + (np.arange(9) > 6)[:, None] * y**2, "only in the last 2 along axis 2"),
        (
            lambda y: np.pad(y[:, 1:-1, 1:-1], [(0, 0), (1, 1), (1, 1), (0, 0)]),
            "borders; they all equal 0",
        ),
    ],
)
def test_an_unknown_fault_is_described(rng, inject_fault, pattern):
    x = rng.standard_normal((1, 9, 9, 6), np.float32)
    report = jaxref.check(jaxref.trace(lambda x: -x, x), x, inject_fault(-x).astype(np.float32))
    assert report.faults[0].cause is None
    assert "unexplained" in str(report)
    assert pattern in str(report)


def test_causes_that_the_data_cannot_distinguish_are_all_named():
    x = np.float32([0.25, 0.75, 1.25, 1.75])
    model = jaxref.trace(lambda x: ops.quantize(x, 0.5, dtype="int8"), x)
    [fault] = jaxref.check(model, x, np.int8([1, 2, 3, 4])).faults
    assert (fault.cause, fault.alternatives[0]) == ("ties_away", "ties_up")


def test_a_saved_profile_makes_the_model_match_the_device(digits, faulty, tmp_path):
    model, images = digits
    faulty.profile().save(tmp_path / "device.json")
    assert json.loads((tmp_path / "device.json").read_text())["version"] == 1
    actual = model.with_profile(tmp_path / "device.json").run(images, intermediates=True)
    np.testing.assert_equal(actual, dict(np.load(example("digits_int8.faulty.npz"))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 3}', "reads profile versions 1 to 2, not 3"),
        ('{"version": 1, "kind": {}}', "unknown field `kind`"),
        ('{"version": 1, "kinds": {"RESCALE": "truncate"}}', "closest: truncation"),
        ('{"version": 1, "kinds": {"RESCALES": "truncation"}}', "RESCALES"),
        ('{"version": 1, "nodes": {"conv9": "pad_with_zero"}}', "node 'conv9'"),
        ('{"version": 1,', "device.json: not valid JSON"),
        ('{"version": 1, "kinds": {}, "kinds": {}}', "'kinds' is given twice"),
    ],
)
def test_an_invalid_profile_is_rejected(digits, tmp_path, text, message):
    (tmp_path / "device.json").write_text(text)
    with pytest.raises(JaxrefError, match=message):
        digits[0].with_profile(tmp_path / "device.json").run(digits[1])


def test_an_explanation_ends_in_the_reference_value_and_the_device_value(faulty):
    explanation = faulty.explain("conv2", (0, 0, 3, 2), sample=1)
    [step], (_, [*_, device_step]) = explanation.steps, explanation.under_cause
    expected, device_value = (
        np.load(example(f"digits_int8.{x}.npz"))["conv2"][1, 0, 0, 3, 2]
        for x in ("tensors", "faulty")
    )
    assert [row[0] for row in step.trace.rows].count("padding") == 3 * 8
    assert step.trace.lines[-1].endswith(f"= {expected}")
    assert device_step.trace.lines[-1].endswith(f"= {device_value}")


def test_an_explanation_shows_each_rounding():
    x = np.int32([7984])
    model = jaxref.trace(lambda x: ops.rescale(x, 1583594044, 40, dtype="int8"), x)
    text = repr(jaxref.check(model, x, np.int8([12])).explain("output", [0]))
    for part in ("11.4991", "rounded (single): 11", "which is 11.5", "reference 11, device 12"):
        assert part in text


def test_the_reproducer_runs_standalone(faulty, tmp_path, capsys):
    faulty.save_reproducer(tmp_path)
    runpy.run_path(str(tmp_path / "reproduce.py"))
    assert "pad_with_zero" in capsys.readouterr().out
    expected = np.load(example("digits_int8.tensors.npz"))["conv2"][faulty.focus[1]]
    np.testing.assert_array_equal(np.load(tmp_path / "expected.npy"), expected)


def test_vectors_detect_faults_that_random_inputs_miss(rng):
    def run_network(x):
        return ops.quantize(ops.max_pool(x, kernel=5, strides=1, padding=1), 0.5, dtype="int8")

    def simulate_device(x, fill, round_values):
        padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1), (0, 0)], constant_values=fill)
        pooled = np.lib.stride_tricks.sliding_window_view(padded, 5, -2).max(-1)
        return np.clip(round_values(pooled / 0.5), -128, 127).astype(np.int8)

    x = rng.standard_normal((1, 12, 4), np.float32) + 1
    model = jaxref.trace(run_network, x)
    undetected = {
        coverage.variant
        for coverage in jaxref.check(model, x, simulate_device(x, -np.inf, np.round)).blind_spots()
    }
    assert {"ties_up", "max_pool_pads_zero"} <= undetected
    assert "truncation" not in undetected
    vectors = jaxref.vectors(model)
    inputs, expected = vectors.inputs["x"], vectors.expected["output"]
    np.testing.assert_array_equal(simulate_device(inputs, -np.inf, np.round), expected)
    assert (simulate_device(inputs, 0, np.round) != expected).any()
    assert (simulate_device(inputs, -np.inf, lambda v: np.floor(v + 0.5)) != expected).any()
    assert "subnormals_flushed:both" in {each.variant for each in vectors.unexposed}
