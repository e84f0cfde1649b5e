import pytest

from jaxref import example
from jaxref.targets import onednn

MESSAGE = "did not finish in 1e-06 s, and was killed; JAXREF_TARGET_TIMEOUT sets the timeout"


@pytest.fixture
def model(target, peer, needs, tmp_path):
    if target == "onednn":
        needs(onednn.find_library(), "libdnnl")
        return example("onednn/attention.json")
    if target == "tosa":
        peer("tosa_tools")
        return example("digits_int8.tosa")
    onnx, _ = peer("onnx"), peer("onnxruntime")
    text = '<ir_version: 8, opset_import: ["" : 13]> g (float[4] x) => (float[4] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "neg.onnx")
    return tmp_path / "neg.onnx"


@pytest.mark.parametrize("target", ["onednn", "onnxruntime", "tosa"])
def test_a_target_that_times_out_exits_2(jaxref_command, monkeypatch, model, target):
    monkeypatch.setenv("JAXREF_TARGET_TIMEOUT", "1e-6")
    result = jaxref_command("check", model, "--target", target)
    assert result == (2, "", f"jaxref: the target {MESSAGE}\n")


@pytest.mark.parametrize("target", ["onednn"])
def test_a_suite_counts_a_crash_and_continues(jaxref_command, monkeypatch, model, target):
    monkeypatch.setenv("JAXREF_TARGET_TIMEOUT", "1e-6")
    status, out, _ = jaxref_command("suite", model, model, "--target", target, "-j", 1)
    assert (status, out.count(MESSAGE), "2 crashed the target, of 2" in out) == (2, 2, True)


@pytest.mark.parametrize("timeout", ["soon", "0", "-1", "nan", "inf", "1e9"])
def test_a_bad_timeout_is_one_error(jaxref_command, monkeypatch, timeout):
    monkeypatch.setenv("JAXREF_TARGET_TIMEOUT", timeout)
    status, out, errors = jaxref_command("suite", example("digits_int8.tosa"), "--target", "tosa")
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert f"JAXREF_TARGET_TIMEOUT is '{timeout}'; it must be a number of seconds" in errors
