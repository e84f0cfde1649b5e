"""A seeded sample of the table of verdicts, and the corpus models."""

import numpy as np
import pytest

import jaxref
from benchmarks import peers


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize(("kind", "expected"), [("conforming", "pass"), ("faulty", "fail")])
def test_a_sample_of_the_table_of_verdicts(peer, kind, expected, part):
    peer("torch")
    from benchmarks import verdict_cases, verdicts

    cases = list(getattr(verdict_cases, f"generate_{kind}_cases")())
    cases = [case for case in cases if case.data == "normal" and "0000 terms" not in case.name]
    cases = [case for case in cases if kind == "conforming" or case.dtype == "f32"]
    selected = np.random.default_rng(part).choice(cases, 6, replace=False)
    for group, label, report, _ in verdicts.check_cases(selected):
        assert report.verdict == expected, f"{group}: {label}"


def test_litert_passes_on_a_float_model_and_a_small_error_does_not(corpus, peer):
    peer("ai_edge_litert")
    model, run = (
        jaxref.load(peers.get_corpus_path("resnet8_f32")),
        peers.create_litert_runner("resnet8_f32", "default"),
    )
    inputs = peers.generate_perturbed_inputs("resnet8_f32", 8)
    outputs = np.stack([run(x) for x in inputs])
    assert jaxref.check(model, inputs, outputs).passed
    outputs[5] *= 1.01
    assert jaxref.check(model, inputs, outputs, budget=0).failing_samples == (5,)


def test_two_faults_in_a_corpus_model_are_located_and_no_other_layer_is_reported(corpus):
    model, inputs = (
        jaxref.load(peers.get_corpus_path("kws_int8")),
        peers.generate_perturbed_inputs("kws_int8", 4),
    )
    rescale, conv = (
        [s.name for s in model.graph.sources if s.kind == kind][2]
        for kind in ("RESCALE", "DEPTHWISE_CONV2D")
    )
    device = model.with_profile(
        jaxref.Profile(nodes={rescale: "truncation", conv: "pad_with_zero"})
    )
    report = jaxref.check(model, inputs, device.run(inputs, intermediates=True))
    assert [(f.node.name, f.cause) for f in report.faults] == [
        (rescale, "truncation"),
        (conv, "pad_with_zero"),
    ]
    assert report.tensors["TosaOutput_0"].inherits


def test_litert_differs_on_resnet8_by_rescaling_in_float32(corpus, peer):
    peer("ai_edge_litert")
    model, inputs = (
        jaxref.load(peers.get_corpus_path("resnet8_int8")),
        peers.generate_perturbed_inputs("resnet8_int8", 64),
    )
    layers = {
        f"conv{index}": x
        for index, x in enumerate(peers.run_litert_layers("resnet8_int8", inputs)[:3])
    }
    names = {"conv0": "layer_85", "conv1": "layer_88", "conv2": "layer_90"}
    report = jaxref.check(model, inputs, layers, names=names, outputs=[])
    for fault in report.faults:
        assert (fault.node.kind, "float_rescale" in (fault.cause, *fault.alternatives)) == (
            "RESCALE",
            True,
        )
    assert len(report.faults) == 3
    xnnpack = jaxref.Profile(kinds={"RESCALE": "float_rescale"})
    assert jaxref.check(model, inputs, layers, names=names, outputs=[], profile=xnnpack).passed
