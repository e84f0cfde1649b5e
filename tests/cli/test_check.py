import csv
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxref import example

MODEL, IMAGES, LOGITS = (
    example(f"digits_int8{end}") for end in (".tosa", ".input.npy", ".output.npy")
)


def test_the_demo_shows_a_pass_and_a_diagnosis(jaxref_command, tmp_path):
    status, out, _ = jaxref_command("demo", "--html", tmp_path / "demo.html")
    assert status == 0
    assert out.index("PASS") < out.index("FAIL") < out.index("pad_with_zero")
    assert "pad_with_zero" in (tmp_path / "demo.html").read_text()


def test_csv_has_a_row_for_each_sample_and_follows_the_overwrite_policy(run_line):
    np.save("y.npy", np.float32([[2, 1, 1, 7], [2, 1, 1, 9]]))
    line, path = (
        "check model.json --input x.npy --actual y.npy --budget 0 --csv t.csv",
        Path("t.csv"),
    )
    path.write_text("sample,tensor\n")
    assert (run_line(line)[0], path.read_text()) == (2, "sample,tensor\n")
    assert run_line(f"{line} --force")[0] == run_line(line)[0] == 1
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(x["sample"], x["tensor"], x["verdict"], x["max_error"]) for x in rows] == [
        ("0", "y", "pass", "0.0"),
        ("1", "y", "fail", "2.0"),
    ]
    assert run_line(f"{line} --output absent")[0] == 2
    assert not path.exists()


def test_one_flipped_bit_exits_1_and_names_its_sample(jaxref_command, tmp_path):
    logits = np.load(LOGITS)
    logits[41, 0, 7] ^= 1
    np.save(tmp_path / "y.npy", logits)
    reports = "--json", tmp_path / "r.json", "--junit", tmp_path / "r.xml"
    status, out, _ = jaxref_command(
        "check",
        MODEL,
        "--input",
        IMAGES,
        "--actual",
        tmp_path / "y.npy",
        "--budget",
        0,
        *reports,
    )
    assert status == 1
    assert "Failing samples (1 of 64): 41." in out
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["verdict"], report["faults"][0]["node"]) == ("fail", None)
    assert report["outputs"]["logits"]["worst"][0]["index"] == [0, 7]
    assert len(ElementTree.parse(tmp_path / "r.xml").findall(".//failure")) == 1


def test_what_run_writes_can_be_checked(jaxref_command, tmp_path):
    model = example("digits_f32.tosa")
    assert jaxref_command("run", model, "--samples", 3, "--all-tensors", "--out", tmp_path)[0] == 0
    status, out, _ = jaxref_command(
        "check", model, "--input", tmp_path / "inputs", "--actual", tmp_path
    )
    assert (status, out.splitlines()[0]) == (
        0,
        "PASS: digits_f32, 3 samples, 7 tensors, rule: derived bounds",
    )


def test_a_name_map_locates_the_fault(jaxref_command, tmp_path):
    tensors = np.load(example("digits_int8.faulty.npz"))
    np.savez(
        tmp_path / "dump.npz", t1=tensors["act1"], t2=tensors["act2"], logits=tensors["logits"]
    )
    (tmp_path / "names.json").write_text('{"t1": "act1", "t2": "act2"}', encoding="utf-8-sig")
    status, out, _ = jaxref_command(
        "check",
        MODEL,
        "--input",
        IMAGES,
        "--actual",
        tmp_path / "dump.npz",
        "--names",
        tmp_path / "names.json",
    )
    assert status == 1
    assert "originates at op conv2 (CONV2D)" in out


@pytest.mark.parametrize(
    ("model", "inputs", "actual", "message"),
    [
        ("cut.tosa", IMAGES, LOGITS, "cut.tosa: "),
        ("empty", IMAGES, LOGITS, "it is empty"),
        ("absent.tosa", IMAGES, LOGITS, "absent.tosa: No such file"),
        (MODEL, LOGITS, LOGITS, "input 'image': has shape [64, 1, 10]"),
        (MODEL, example("digits_f32.input.npy"), LOGITS, "has type float32"),
        (MODEL, None, LOGITS, "--actual needs --input"),
        (MODEL, IMAGES, "one.npy", "is one sample, but the batch has 64"),
        (MODEL, IMAGES, "pool=one.npy", "['logits'] are missing"),
        (MODEL, IMAGES, "logit=one.npy", "no tensor 'logit'"),
    ],
)
def test_bad_input_exits_2_with_one_message(
    jaxref_command, tmp_path, monkeypatch, model, inputs, actual, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.tosa").write_bytes(MODEL.read_bytes()[:5000])
    (tmp_path / "empty").touch()
    np.save("one.npy", np.load(LOGITS)[0])
    status, out, errors = jaxref_command(
        "check", model, *(["--input", inputs] if inputs else []), "--actual", actual
    )
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_a_crash_exits_2_and_not_1(jaxref_command, monkeypatch):
    monkeypatch.setattr("jaxref.api.batch_check.Checker", None)
    status, _, errors = jaxref_command("check", MODEL, "--input", IMAGES, "--actual", LOGITS)
    assert status == 2
    assert "internal error" in errors


@pytest.mark.parametrize(
    ("arguments", "excluded_module"),
    [(["--help"], "jax"), (["check", MODEL, "--input", IMAGES, "--actual", LOGITS], "matplotlib")],
)
def test_heavy_packages_are_imported_only_when_needed(arguments, excluded_module):
    command = [sys.executable, "-X", "importtime", "-m", "jaxref", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "jaxref.cli" in modules
    assert excluded_module not in modules
