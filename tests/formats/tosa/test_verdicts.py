"""desc.json tests: the specification's verdict, suites of them, and Arm's model as a target."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxref
from jaxref.api.suites.runner import run_case
from jaxref.formats.base import Case
from jaxref.formats.tosa.results import Status, write_results

HALF_ULP = {"mode": "ULP", "ulp_info": {"ulp": 0.5}}
ONE = np.ones(1, "float32")


@pytest.fixture
def adder(create_single_op):
    return create_single_op("ADD", ["x f32 1", ("f32", [2.0**-24])], "y f32 1")


@pytest.fixture
def write_negative_test(write_test, create_single_op):
    def write(name, rule):
        main = create_single_op("REVERSE", ["x f32 1"], "y f32 1", axis=3)
        fields = {"expected_failure": True, "test_details": {"ERRORIF": rule}}
        return write_test(main, {"x": ONE}, name=name, **fields)

    return write


def test_half_ulp_allows_exactly_both_roundings_of_a_tie(write_test, adder):
    model = jaxref.load(write_test(adder, {"x": ONE}, HALF_ULP))
    actual = np.array([[1 - 2.0**-24], [1], [1 + 2.0**-23], [1 + 2.0**-22]], "float32")
    report = jaxref.check(model, None, actual)
    assert report.failing_samples == (0, 3)
    assert "TOSA ULP" in str(report)
    assert jaxref.check(model, None, actual, rtol=1e-3).passed


def test_table_of_a_stream_follows_the_specification(write_test, adder, monkeypatch):
    monkeypatch.setattr("jaxref.api.stream_check.get_block_length", lambda *_: 2)
    model = jaxref.load(write_test(adder, {"x": ONE}, HALF_ULP))
    actual = np.array([[1], [1], [1 + 2.0**-22]], "float32")
    report = jaxref.check(model, iter([ONE] * 3), iter([actual]), budget=0)
    table = report.to_table()
    assert (report.failing_samples, report.tensors["y"].rule) == ((2,), "TOSA ULP")
    assert table["verdict"].tolist() == ["pass", "pass", "fail"]
    assert table["mismatch_count"].tolist() == [0, 0, 1]
    assert (table["max_error"] * 2**24).tolist() == [1, 1, 3]
    assert table["error_to_bound_ratio"].tolist() == [1, 1, 3]


@pytest.mark.parametrize(
    ("errors", "data_set", "message"),
    [
        (np.resize([2, -2], 1000), 3, None),
        (np.resize([4, -4], 1000), 3, "mean squared error"),
        (np.full(1000, 2), 3, "biased"),
        (np.full(1000, 2), 2, None),
        (np.pad([8], (0, 999)), 2, None),
        (np.pad([10], (0, 999)), 2, "1 of 1,000"),
    ],
)
def test_dot_product_rule_limits_element_error_variance_and_bias(
    write_test, create_single_op, errors, data_set, message
):
    # Each sum is 1, so the unit of error is 2**-24. The limits are 8 units and a variance of 6.4.
    rule = {"mode": "DOT_PRODUCT", "dot_product_info": {"s": data_set, "ksb": 4}}
    main = create_single_op("REDUCE_SUM", ["x f32 4 1000"], "y f32 1 1000")
    model = jaxref.load(write_test(main, {"x": np.full((4, 1000), 0.25, "float32")}, rule))
    report = jaxref.check(model, None, np.float32([1 + errors * 2.0**-24]), budget=0)
    assert report.passed if message is None else message in str(report)


def test_an_unpredictable_test_has_no_verdict(write_test, create_single_op):
    main = create_single_op("ABS", ["x i32 1"], "y i32 1")
    x = np.array([-(2**31)], "int32")
    directory = write_test(main, {"x": x}, {"mode": "EXACT"})
    assert jaxref.check(jaxref.load(directory), None, x).verdict == "inconclusive"
    assert (
        write_results(directory / "desc.json", lambda file: jaxref.Model(file).run())[0]
        is Status.UNPREDICTABLE
    )


@pytest.mark.parametrize("rule", [{"mode": "ULP"}, {"mode": "FP_SPECIAL"}, {"mode": "ANY"}])
def test_a_rule_that_cannot_apply_is_rejected(write_test, adder, rule):
    with pytest.raises(jaxref.JaxrefError, match=rule["mode"]):
        jaxref.check(jaxref.load(write_test(adder, {"x": ONE}, rule)), None, ONE)


def test_a_negative_test_passes_only_by_the_rule_that_it_names(write_negative_test):
    matching, other, broken = (
        write_negative_test(name, rule) / "desc.json"
        for name, rule in zip("abc", ("AxisLargerRank", "WrongRank", None), strict=True)
    )
    broken.with_name("graph.json").write_text("{")
    for path, status in (
        (matching, Status.ILLEGAL),
        (other, Status.FAILED),
        (broken, Status.FAILED),
    ):
        assert write_results(path, lambda file: jaxref.Model(file).run())[0] is status
        assert (run_case(Case("", path)).status == "pass") == (status is Status.ILLEGAL)


def test_the_reference_model_is_a_target(peer, write_test, adder, write_negative_test):
    peer("tosa_tools")
    adder.op("CAST", ["y"], "z bf16 1")
    model = jaxref.load(write_test(adder, {"x": ONE}))
    assert jaxref.check(model, model.seeded_inputs(samples=3), target="tosa").passed
    assert (
        run_case(Case("", write_negative_test("a", "AxisLargerRank") / "desc.json"), "tosa").status
        == "pass"
    )


def test_the_reference_model_returns_intermediates(peer, corpus):
    peer("tosa_tools")
    model = jaxref.load(corpus / "mlperf-tiny" / "kws_int8.tosa")
    inputs = model.seeded_inputs()
    [expected] = peer("jaxref.targets.tosa").run(
        model.file, model.graph, [inputs], model.graph.computed
    )
    np.testing.assert_equal(model.run(inputs, intermediates=True), expected)


def test_a_suite_continues_after_failures_and_errors(
    write_test, adder, write_negative_test, tmp_path
):
    write_test(adder, {"x": ONE}, HALF_ULP, name="good <&>")
    write_test(adder, {"x": ONE}, {"mode": "EXACT"}, name="wrong")
    (write_test(adder, {"x": ONE}, name="broken") / "graph.json").unlink()
    write_negative_test("negative", "AxisLargerRank")
    write_negative_test("l_filtered", "WrongRank")
    junit = tmp_path / "junit.xml"
    command = [sys.executable, "-m", "jaxref", "suite", tmp_path, "--junit", junit]
    completed = subprocess.run([*command, "--filter", "^[^l]"], capture_output=True, text=True)
    assert completed.returncode == 1, completed.stderr
    assert "2 passed, 1 failed, 1 could not be run, of 4" in completed.stdout
    cases = ElementTree.parse(junit).iter("testcase")
    assert {case.get("name"): [item.tag for item in case] for case in cases} == {
        "broken": ["error"],
        "good <&>": [],
        "negative": [],
        "wrong": ["failure"],
    }


@pytest.mark.parametrize(("outputs", "passes"), [(("y", "other"), True), (("other", "y"), False)])
def test_each_part_of_an_fft_has_its_own_bound(write_test, block, outputs, passes):
    # At frequency 0 every cosine is 1 and every sine is 0, so only the real part may have an error.
    main = block()
    main.op("RFFT2D", [main.input("x f32 1 2 2")], *(f"{name} f32 1 2 2" for name in outputs))
    rule = {"mode": "DOT_PRODUCT", "dot_product_info": {"s": 0, "ksb": 4}}
    x = np.float32([[[1, 2], [3, 4]]])
    model = jaxref.load(write_test(main, {"x": x}, rule))
    spectrum = np.fft.rfft2(x)
    y = np.float32(spectrum.real if outputs[0] == "y" else spectrum.imag)
    assert jaxref.check(model, None, {"y": y}, outputs=["y"]).passed
    y[0, 0, 0] += 2.0**-20
    assert jaxref.check(model, None, {"y": y}, outputs=["y"], budget=0).passed == passes
