import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxref
from jaxref.api.suites.runner import run_case
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.base import Case
from jaxref.targets import TargetCrashError, onednn

from ..formats.onednn.dumps import (
    CATALOGUE,
    X,
    get_kind_name,
    load_dump,
    make_op,
    make_window_attributes,
    write_dump,
)


@pytest.fixture
def library(needs):
    needs(onednn.find_library(), "libdnnl")


def run_library(model, inputs, *output_names):
    return onednn.run(model.file, model.graph, [inputs], [*output_names, *model.graph.outputs])[0]


def has_unfused_kernel(operation):
    """Whether the library has a kernel for the operator, unfused, on every processor."""
    types = {tensor["dtype"] for tensor in (*operation["inputs"], *operation["outputs"])}
    grouped_gradient = (
        operation["kind"] == "ConvolutionBackwardData" and "groups" in operation["attrs"]
    )
    fused_only = operation["kind"] in ("Pow", "Reciprocal", "BiasAddBackward", "Dropout")
    return not (types & {"bf16", "f16"} or grouped_gradient or fused_only)


@pytest.mark.parametrize("operation", [*filter(has_unfused_kernel, CATALOGUE)], ids=get_kind_name)
def test_the_library_passes_and_a_perturbed_element_fails(tmp_path, library, operation):
    model = load_dump(tmp_path, operation)
    inputs = model.seeded_inputs()
    actual = run_library(model, inputs)
    jaxref.assert_conforms(model, inputs, actual)
    for name, values in actual.items():
        perturbed = values.copy()
        offset = 1e-3 * np.abs(values).max() if values.dtype == np.float32 else 2
        first = perturbed.flat[0].astype(float)
        perturbed.flat[0] = (
            not first if values.dtype == bool else first - np.copysign(offset, first)
        )
        assert jaxref.check(model, inputs, actual | {name: perturbed}, budget=0).verdict == "fail"


def test_a_batch_passes_with_padded_strides(tmp_path, library):
    model = load_dump(tmp_path, make_op("MatMul", ["5x8", "8x3"]), in_shapes="0:*12x1+1:*ba+2:*ba")
    inputs = model.seeded_inputs(samples=3)
    assert jaxref.check(model, inputs, target="onednn").passed


def test_fused_dropout_keeps_the_same_elements(tmp_path, library):
    model = load_dump(
        tmp_path,
        make_op("MatMul", ["16x8", "8x32"]),
        make_op("Dropout", ["2=f32", "3=s64 -", "4=s64 -", "5=f32 -"], ["6=f32"], id=1),
    )
    for offset in (0, 2**40 + 3):
        inputs = model.seeded_inputs() | {"4": np.array(offset)}
        assert 0.1 < np.mean(run_library(model, inputs)["6"] == 0) < 0.6
        jaxref.assert_conforms(model, inputs, target="onednn")


QUANTIZED = [
    make_op("Dequantize", ["0=u8 8x64"], ["1=f32"], scales=[0.1], zps=[128]),
    make_op("Dequantize", ["2=s8 64x16"], ["3=f32"], scales=[0.02], zps=[0], id=1),
    make_op("MatMul", ["1=f32", "3=f32"], ["4=f32"], id=2),
    make_op("Quantize", ["4=f32"], ["5=s8"], scales=[0.3], zps=[0], id=3),
]


def test_requested_intermediates_are_returned(tmp_path, library):
    model = load_dump(tmp_path, *QUANTIZED)
    inputs = model.seeded_inputs()
    assert set(run_library(model, inputs)) == {"5"}
    report = jaxref.assert_conforms(model, inputs, run_library(model, inputs, "1", "4"))
    assert list(report.tensors) == ["1", "4", "5"]


def test_a_pass_that_needed_a_second_run_reports_it(tmp_path, library):
    # The rounding error of the first product is as large as the difference.
    model = load_dump(
        tmp_path,
        make_op("MatMul", ["0=8x64", "1=64x8"], ["2=f32"]),
        make_op("Subtract", ["2=f32", "3=8x8"], ["4=f32"], id=1),
    )
    inputs = model.seeded_inputs()
    assert "second run" not in str(jaxref.assert_conforms(model, inputs, target="onednn"))
    inputs["3"] = inputs["0"] @ inputs["1"]
    assert "second run" in str(jaxref.assert_conforms(model, inputs, target="onednn"))


@pytest.mark.parametrize("source", ["u8", "s8"])
def test_seeded_quantized_values_do_not_saturate_a_processor_without_vnni(
    tmp_path, library, monkeypatch, source
):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    model = load_dump(
        tmp_path,
        make_op("Dequantize", [f"0={source} 2x7x6x32"], ["1=f32"], scales=[1], zps=[0]),
        make_op("Dequantize", ["2=s8 3x3x32x16"], ["3=f32"], scales=[1], zps=[0], id=1),
        make_op(
            "Convolution",
            ["1=f32", "3=f32"],
            ["4=f32"],
            **make_window_attributes(dilations=[1, 1]),
            id=2,
        ),
    )
    jaxref.assert_conforms(model, target="onednn")


def test_an_operator_without_a_kernel_is_unsupported(tmp_path, library):
    with pytest.raises(UnsupportedError, match=r"cannot run op 0 \(Pow\)"):
        jaxref.check(load_dump(tmp_path, make_op("Pow", [X], beta=2)), target="onednn")


def test_a_suite_generates_inputs_only_for_supported_graphs(tmp_path, library):
    unsupported = Case("", write_dump(tmp_path, make_op("Pow", [X], beta=2), name="pow.json"))
    supported = Case("", write_dump(tmp_path, make_op("ReLU", [X]), name="relu.json"))
    generate_inputs = jaxref.Model.seeded_inputs
    with mock.patch.object(
        jaxref.Model, "seeded_inputs", autospec=True, side_effect=generate_inputs
    ) as spy:
        outcome = run_case(unsupported, "onednn")
        assert (outcome.status, spy.call_count) == ("skipped", 0)
        assert outcome.message == "oneDNN cannot run op 0 (Pow) on this processor"
        assert (run_case(supported, "onednn").status, spy.call_count) == ("pass", 1)


def test_a_suite_s_model_of_another_format_is_an_error():
    outcome = run_case(Case("", jaxref.example("digits_int8.tosa")), "onednn")
    assert outcome.status == "error"
    assert outcome.message == "target onednn runs onednn models, not tosa ones"


@pytest.mark.skipif(sys.platform != "linux", reason="builds on Linux's loader")
def test_a_library_crash_is_reported(tmp_path, monkeypatch):
    # A library that is truncated after its headers crashes the dynamic loader.
    source_library = next(
        iter(sorted(Path(np.__file__).parent.glob("_core/_multiarray_umath*.so")))
    )
    (tmp_path / "libdnnl.so").write_bytes(source_library.read_bytes()[:8192])
    monkeypatch.setenv("JAXREF_DNNL", str(tmp_path))
    with pytest.raises(TargetCrashError, match="crashed"):
        jaxref.check(load_dump(tmp_path, make_op("ReLU", [X])), target="onednn")


@pytest.mark.parametrize(
    ("version", "message"),
    [("2, 6, 3", r"libdnnl 2\.6\.3 .* is too old"), ("3, 13, 0", "lacks the Graph API")],
)
def test_a_library_without_the_graph_api_is_described(
    tmp_path, monkeypatch, needs, version, message
):
    needs(shutil.which("cc"), "a C compiler")
    source = f"const int *dnnl_version(void) {{ static int v[] = {{{version}}}; return v; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libdnnl.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("JAXREF_DNNL", str(tmp_path))
    with pytest.raises(JaxrefError, match=message):
        jaxref.check(load_dump(tmp_path, make_op("ReLU", [X])), target="onednn")


def test_the_library_s_own_dumps_describe_what_it_computes(tmp_path, library, monkeypatch):
    """Each dump has a bare inf and a six-digit limit, and one names the partitions."""
    model = load_dump(tmp_path, make_op("Clamp", [X], min=-1 / 3, max=float("inf")))
    inputs = model.seeded_inputs()
    (tmp_path / "dumps").mkdir()
    monkeypatch.chdir(tmp_path / "dumps")
    monkeypatch.setenv("ONEDNN_GRAPH_DUMP", "graph,subgraph")
    actual = run_library(model, inputs)
    paths = list(Path().glob("graph-*.json"))
    assert any("partitioning" in path.name for path in paths)
    for path in paths:
        jaxref.assert_conforms(jaxref.load(path), inputs, actual)


def test_the_library_gets_no_allowance_for_six_digit_attributes(tmp_path, library):
    model = load_dump(tmp_path, make_op("Dequantize", ["u8 4"], scales=[0.1]))
    report = jaxref.assert_conforms(model, np.uint8([1, 3, 7, 255]), target="onednn")
    assert (report.detail().bound <= np.spacing(report.detail().actual)).all()


def test_the_library_scales_grouped_transposed_weights_by_output_channel(tmp_path, library):
    per_channel = {"qtype": "per_channel", "axis": 1, "scales": [1, 2, 3, 4, 5, 6], "zps": [0] * 6}
    settings = make_window_attributes(dilations=[1, 1], groups=2, weights_format="IOX")
    model = load_dump(
        tmp_path,
        make_op("Dequantize", [f"0=u8 {X}"], ["1=f32"], scales=[0.5], zps=[0]),
        make_op("Dequantize", ["2=s8 4x3x3x2"], ["3=f32"], **per_channel, id=1),
        make_op("ConvTranspose", ["1=f32", "3=f32"], ["4=f32"], **settings, id=2),
    )
    jaxref.assert_conforms(model, target="onednn")


def test_an_invalid_library_path_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXREF_DNNL", str(tmp_path / "absent"))
    with pytest.raises(JaxrefError, match="JAXREF_DNNL"):
        jaxref.check(load_dump(tmp_path, make_op("ReLU", [X])), target="onednn")
