"""No form of a report claims more than was checked."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxref
from jaxref import ops, viz
from jaxref.api.suites.runner import SuiteReport, run_case
from jaxref.formats.base import Case

from ..formats.onednn.dumps import make_op, write_dump

X = np.int32([[1, -2, 3, -4], [5, -6, 7, -8]])


def compute_chain(x):
    return {"a": (a := ops.negate(x)), "b": ops.absolute(ops.add(a, 1))}


@pytest.fixture(scope="module")
def chain():
    return jaxref.trace(compute_chain, X[0])


@pytest.fixture(scope="module")
def propagated(chain):
    """``a`` fails in sample 1 only, and ``b`` is computed correctly from it."""
    a = -X + np.int32([[0], [100]])
    return jaxref.check(chain, X, {"a": a, "b": np.abs(a + 1)}, budget=0)


def get_first_lines(report, directory):
    """Return the first line of the text, the page, the notebook's view, the explorer and JUnit."""
    report.save_junit(directory / "junit.xml")
    pages = (report.to_html(), report._repr_html_())
    return [
        str(report).splitlines()[0],
        *(re.search(r'class="verdict[^>]*>([^<]*)', page)[1] for page in pages),
        report.explore().children[0].value,
        ElementTree.parse(directory / "junit.xml").findtext(".//system-out", ""),
    ]


def get_statuses(report):
    """Return the text beside each operator's box in the graph."""
    texts = [text.get_text() for text in viz.graph(report).axes[0].texts]
    return {texts[index].split()[0]: texts[index + 2] for index in range(0, len(texts), 3)}


def test_a_pass_under_a_profile_and_an_allowance_is_stated_in_every_form(rng, tmp_path):
    x = rng.standard_normal((4, 16), "float32") / 100
    model = jaxref.trace(lambda x: ops.layer_norm(x, epsilon=1e-3), x)
    without_epsilon = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    profile = jaxref.Profile(kinds={"normalize": "epsilon_lost"})
    report = jaxref.assert_conforms(model, x, without_epsilon, profile=profile, allow="tf32")
    for line in get_first_lines(report, tmp_path):
        assert "under a profile (epsilon_lost), allowing tf32" in line
    assert (report.to_json()["profile"], report.to_json()["allow"]) == (["epsilon_lost"], ["tf32"])
    assert "under a profile" in viz.graph(report).axes[0].get_title()


def test_a_default_pass_names_no_condition(chain, tmp_path):
    report = jaxref.assert_conforms(chain, X, {"a": -X, "b": np.abs(1 - X)})
    assert str(report).splitlines()[0] == "PASS: compute_chain, 2 samples, 2 tensors, rule: exact"
    assert (report.to_json()["profile"], report.to_json()["allow"]) == (None, [])
    report.save_junit(tmp_path / "junit.xml")
    assert "system-out" not in (tmp_path / "junit.xml").read_text()


def test_the_backward_model_of_a_profiled_model_names_the_profile(rng):
    x, dy = rng.standard_normal((2, 4, 16), "float32")
    model = jaxref.trace(lambda x: ops.layer_norm(x, epsilon=1e-3), x)
    backward = model.with_profile(jaxref.Profile(kinds={"normalize": "epsilon_lost"})).vjp()
    report = jaxref.check(backward, [x, dy], backward.run([x, dy]))
    assert "under a profile (epsilon_lost)" in str(report).splitlines()[0]


def test_a_suite_counts_the_passes_under_an_fpmath_mode(tmp_path):
    path = write_dump(tmp_path, make_op("MatMul", ["4x8", "8x4"]))
    strict, narrow = (run_case(Case("", path, {"attr_fpmath": x})) for x in ("strict", "bf16"))
    assert (strict.status, strict.message) == ("pass", "")
    assert narrow.message.splitlines()[0].endswith("allowing bf16-operands")
    assert str(SuiteReport((strict, narrow), 0)).startswith("2 passed (1 under an allowance), of 2")


def test_a_check_of_some_outputs_counts_the_others(chain):
    report = jaxref.assert_conforms(chain, X, {"a": -X}, outputs=["a"])
    assert str(report).splitlines()[0].endswith("1 of 2 outputs not checked")
    assert report.to_json()["unchecked_outputs"] == ["b"]
    assert get_statuses(report)["absolute_1"] == "not checked"


def test_the_graph_passes_only_operators_whose_results_were_checked(chain):
    statuses = get_statuses(jaxref.check(chain, X, {"b": np.abs(1 - X)}, outputs=["b"]))
    assert statuses["negate_1"] == statuses["add_1"] == "not checked directly"
    assert statuses["absolute_1"] == "\N{CHECK MARK} pass"


def test_the_graph_does_not_pass_an_operator_with_an_unchecked_result(tmp_path):
    norm = make_op("LayerNorm", ["4x16"], ["f32"] * 3, use_affine=0)
    model = jaxref.load(write_dump(tmp_path, norm))
    inputs = model.seeded_inputs()
    report = jaxref.assert_conforms(model, inputs, {"2": inputs["0"].mean(1)}, outputs=["2"])
    assert get_statuses(report)["0"] == "partly checked"


def test_a_collapsed_row_counts_its_operators_by_state():
    def negate_repeatedly(x):
        return {f"t{index}": (x := ops.negate(x)) for index in range(60)}

    actual = {f"t{index}": X[0] for index in range(1, 60, 2)}
    report = jaxref.check(jaxref.trace(negate_repeatedly, X[0]), X[0], actual, outputs=[*actual])
    texts = [text.get_text() for text in viz.graph(report).axes[0].texts]
    index = texts.index("… 34 more …")
    assert texts[index + 1 : index + 3] == ["not checked directly (17), ✓ pass (17)", ""]


def test_a_pass_downstream_of_a_fault_reports_its_failing_inputs(propagated, tmp_path):
    caveat = "its inputs already fail, from a"
    assert "already fail: b." in str(propagated)
    assert caveat in str(propagated.explain("b", sample=1))
    assert caveat in viz.deviation(propagated, "b", 1).get_suptitle()
    assert caveat in viz.error_histogram(propagated, "b", 1).axes[0].get_title()
    propagated.save_junit(tmp_path / "junit.xml")
    case = ElementTree.parse(tmp_path / "junit.xml").find(".//testcase[@name='b']")
    assert case.findtext("system-out") == "pass, on failing inputs"


def test_the_explorer_reports_failing_inputs_only_in_the_samples_that_have_them(propagated):
    explorer = propagated.explore()
    explorer.controls["tensor"].value = "b"
    assert explorer.controls["tensor"].label.endswith("b (on failing inputs)")
    assert "sample 1: 0 of 4 elements fail; its inputs already fail" in explorer.status.value
    explorer.controls["sample"].value = 0
    assert "sample 0: 0 of 4 elements fail. " in explorer.status.value


def test_the_cause_line_names_the_sample_that_it_describes():
    x = np.arange(3 * 64, dtype="int32").reshape(3, 64)
    model, actual = jaxref.trace(lambda x: ops.negate(x), x[0]), -x
    actual[0] += 3
    actual[2, 5] += 1000
    [fault] = jaxref.check(model, x, actual).to_json()["faults"]
    assert fault["summary"] == "in sample 2, the worst, a single element fails"
    assert jaxref.check(model, x[2], actual[2]).faults[0].summary == "a single element fails"


def test_a_failure_of_statistics_names_its_sample_and_shows_in_plots(rng):
    x = rng.uniform(1, 2, (2, 1024)).astype("float16")
    model, exact = jaxref.trace(lambda x: ops.exp(x) * x, x[0]), np.exp(x, dtype=float) * x
    actual = exact.astype("float16")
    actual[1] = np.where(actual[1] > exact[1], np.nextafter(actual[1], np.float16(0)), actual[1])
    bounds = jaxref.check(model, x, exact.astype("float16")).detail(sample=1).bound
    actual[1] = np.where(np.abs(actual[1] - exact[1]) <= bounds, actual[1], exact[1])
    report = jaxref.check(model, x, actual, budget=0)
    assert report.tensors["output"].reason.startswith("in sample 1, every element is inside")
    assert "fails on the statistics" in viz.deviation(report).get_suptitle()


def test_the_error_to_bound_percentage_is_rounded_up():
    x = np.float32([1])
    report = jaxref.check(jaxref.trace(lambda x: ops.relu(x), x), x, x + 2**-10, atol=1.0)
    assert "At most 1% of a bound" in str(report)
