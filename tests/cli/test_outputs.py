"""No command destroys a file that jaxref did not write, or leaves a stale result."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxref
from jaxref.tensors import Descriptor

RUN = "run model.json --input x.npy"
CHECK = "check model.json --input x.npy --actual y.npy --budget 0"
FAILING_CHECK = "check model.json --input x.npy --actual y=x.npy --budget 0"
# Each command line, with one of the files that it writes.
WRITERS = [
    (f"{RUN} --out out", "y.npy"),
    (f"{RUN} --out out --all-tensors", "t.npy"),
    ("run model.json --out out", "inputs/x.npy"),
    (f"{RUN} --out out --raw", "tensors.json"),
    ("run model.json --out out --packed", "inputs/inputs.bin"),
    (f"{RUN} --out out --dpdk", "reference.bin"),
    ("vectors model.json --out out", "expected/y.npy"),
    ("info model.json --json out/file", "file"),
    (f"{CHECK} --json out/file", "file"),
    (f"{CHECK} --junit out/file", "file"),
    (f"{FAILING_CHECK} --actual t=y.npy --reproducer out", "x0.npy"),
    ("compare y.npy y.npy --json out/file", "file"),
]


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in read_tree(directory))


def create_file(name, text="the user's data"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize(("line", "name"), WRITERS)
def test_a_foreign_file_needs_force_and_an_earlier_result_does_not(run_line, line, name):
    path = create_file(f"out/{name}")
    before = read_tree()
    status, text = run_line(line)
    assert (status, text.count("\n"), str(path) in text, "--force" in text) == (2, 1, True, True)
    assert read_tree() == before
    assert run_line(f"{line} --force")[0] < 2
    assert path.read_bytes() != before[path]
    assert run_line(line)[0] < 2
    path.write_text("edited")
    assert (run_line(line)[0], path.read_text()) == (2, "edited")


@pytest.mark.parametrize(
    "line",
    [
        "demo --html file",
        "suite model.json --junit file",
        f"{CHECK} --html file",
        "check model.json --input x.npy --actual y=x.npy --save-profile file",
    ],
)
def test_a_foreign_file_is_rejected_before_any_work(run_line, line):
    path = create_file("file", '<?xml version="1.0" encoding="utf-8"?><testsuites></testsuites>')
    before = path.read_text()
    status, text = run_line(line)
    assert (status, text.startswith("jaxref: file would be overwritten")) == (2, True)
    assert path.read_text() == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("line", "name", "source"),
    [
        *((line, name, "model.json") for line, name in WRITERS if "model.json" in line),
        *((line, name, "x.npy") for line, name in WRITERS if "x.npy" in line),
        *((line, name, "y.npy") for line, name in WRITERS if "y.npy" in line),
        ("suite model.json --junit out/file", "file", "model.json"),
    ],
)
def test_force_never_overwrites_the_model_or_an_input(run_line, link, line, name, source):
    Path("out", name).parent.mkdir(parents=True)
    link(Path(source).absolute(), Path("out", name))
    before = read_tree()
    status, text = run_line(f"{line} --force")
    assert (status, "never overwritten" in text) == (2, True), text
    assert read_tree() == before


def test_an_earlier_result_that_is_now_an_input_is_protected(run_line):
    assert run_line(f"{RUN} --out out")[0] == 0
    assert run_line("run model.json --input x=out/y.npy --out out")[0] == 2


def test_the_files_of_a_tosa_test_are_protected(run_line):
    names = {"ifm_name": ["x"], "ifm_file": ["y.npy"], "ofm_name": ["y"], "ofm_file": ["r.npy"]}
    create_file("desc.json", json.dumps({"tosa_file": "model.json", **names}))
    for line in ("run . --out .", "info . --json model.json", "info . --json desc.json"):
        assert "never overwritten" in run_line(f"{line} --force")[1]


def test_an_edited_descriptor_is_kept_and_an_identical_one_is_accepted(run_line):
    assert run_line("info model.json --json spec.json")[0] == 0
    Path(".jaxref.json").unlink()
    assert run_line("info model.json --json spec.json")[0] == 0
    edited = Path("spec.json").read_text().replace("float32", "float16")
    Path("spec.json").write_text(edited)
    assert run_line("info model.json --json spec.json")[0] == 2
    assert Path("spec.json").read_text() == edited


@pytest.mark.parametrize("option", ["--junit out", "--junit ./link", "--reproducer ."])
def test_two_outputs_cannot_be_one_file(run_line, option):
    name = "reproduce.py" if "reproducer" in option else "out"
    Path("link").symlink_to(name)
    status, text = run_line(f"{CHECK} --json {name} {option}")
    assert (status, "the same file" in text, Path(name).exists()) == (2, True, False)


@pytest.mark.parametrize("name", [".", "x.npy/report", "loop", "n" * 300])
def test_an_unwritable_report_is_rejected_before_the_check(run_line, name):
    Path("loop").symlink_to("loop")
    status, text = run_line(f"{CHECK} --force --json {name}")
    assert (status, text.startswith("jaxref: cannot write to")) == (2, True), text


def test_results_are_written_through_symlinks_and_keep_their_mode(run_line):
    target = create_file("elsewhere/result", "")
    target.chmod(0o640)
    Path("out").mkdir()
    Path("out/y.npy").symlink_to("../elsewhere/result")
    Path("report").symlink_to("elsewhere/new/report.json")
    for _ in range(2):
        assert run_line(f"{RUN} --out out")[0] == run_line(f"{CHECK} --json report")[0] == 0
    assert Path("out/y.npy").is_symlink() and Path("report").is_symlink()
    assert (np.load(target).tolist(), stat.S_IMODE(target.stat().st_mode)) == ([2, 1, 1, 7], 0o640)
    assert json.loads(Path("elsewhere/new/report.json").read_text())["verdict"] == "pass"


def test_a_hard_linked_backup_keeps_its_content(run_line):
    assert run_line(f"{RUN} --out out")[0] == 0
    os.link("out/y.npy", "backup.npy")
    assert run_line("run model.json --out out")[0] == 0
    assert np.load("backup.npy").tolist() == [2, 1, 1, 7] != np.load("out/y.npy").tolist()


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        (f"{CHECK} --json fifo", "fifo", b'"verdict": "pass"'),
        ("info model.json --json fifo", "fifo", b'"nbytes": 16'),
        (f"{RUN} --raw --out .", "y.bin", np.float32([2, 1, 1, 7]).tobytes()),
    ],
)
def test_a_fifo_receives_the_content(run_line, line, name, expected):
    os.mkfifo(name)
    with os.fdopen(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run_line(line)[0] == 0
        assert expected in reader.read()
    assert Path(name).is_fifo()


def test_stdout_holds_only_the_report_and_is_appended_to(run_line):
    log = create_file("log", "first line\n")
    command = [sys.executable, "-m", "jaxref", "compare", "y.npy", "y.npy", "--json", "/dev/stdout"]
    with log.open("a") as stream:
        process = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, check=True)
    first_line, report = log.read_text().split("\n", 1)
    assert (first_line, json.loads(report)["verdict"]) == ("first line", "pass")
    assert process.stderr.startswith(b"PASS")


@pytest.mark.parametrize(
    ("line", "invalid_options"),
    [
        (f"{CHECK} --json report", "--actual absent.npy"),
        (f"{CHECK} --json=report", "--no-such-option"),
        (f"{CHECK} --junit report", "--budget -1"),
        (f"{CHECK} --html report", "--json x.npy"),
        (f"{CHECK} --json report", "--junit /dev/full"),
        ("compare y.npy y.npy --json report", "--ulp 1 --exact"),
    ],
)
def test_no_report_remains_after_exit_status_2(run_line, line, invalid_options):
    assert (run_line(line)[0], Path("report").exists()) == (0, True)
    assert (run_line(f"{line} {invalid_options}")[0], Path("report").exists()) == (2, False)


def test_a_failed_command_keeps_foreign_files_and_reports_that_it_reads(run_line):
    notes = create_file("notes.json", '{"verdict": "pass"}')
    assert run_line(f"{CHECK} --no-such-option --json {notes}")[0] == 2
    assert run_line(f"{CHECK} --json report")[0] == 0
    assert run_line("compare report y.npy --json ./report")[0] == 2
    assert notes.exists() and Path("report").exists()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("", "--input x.npy", ["y.npy"]),
        ("--raw", "--input x.npy", ["y.npy"]),
        ("--packed", "", ["inputs/x.npy", "y.npy"]),
        ("", "--input x.npy --raw", ["tensors.json", "y.bin"]),
        ("", "--input x.npy --dpdk", ["input.bin", "reference.bin"]),
        ("--all-tensors", "--force", ["inputs/x.npy", "y.npy"]),
        ("", "--input out/inputs --precise", ["inputs/x.npy", "y.npy"]),
        ("--raw", "--input out/inputs/x.bin", ["inputs/tensors.json", "inputs/x.bin", "y.npy"]),
    ],
)
def test_a_run_replaces_the_earlier_run_as_a_whole(run_line, first, second, expected):
    create_file("out/notes.txt")
    assert run_line(f"run model.json --out out {first}")[0] == 0
    assert run_line(f"run model.json --out out {second}")[0] == 0
    assert list_files("out") == sorted([".jaxref.json", "notes.txt", *expected])
    assert run_line(f"{RUN} --out out")[0] == 0
    assert list_files("out") == [".jaxref.json", "notes.txt", "y.npy"]


def test_foreign_inputs_beside_new_outputs_need_force(run_line):
    create_file("out/inputs/other.npy")
    shutil.copy("y.npy", "out/inputs/x.npy")
    status, text = run_line(f"{RUN} --out out")
    assert (status, "out/inputs/x.npy" in text, Path("out/y.npy").exists()) == (2, True, False)
    assert run_line(f"{RUN} --out out --force")[0] == 0
    assert list_files("out") == [".jaxref.json", "inputs/other.npy", "y.npy"]


def test_new_vectors_remove_the_outputs_computed_from_the_old_ones(run_line):
    assert run_line("vectors model.json --out out")[0] == 0
    assert run_line("run model.json --input out/inputs --out out")[0] == 0
    assert {"y.npy", "expected/y.npy"} <= {*list_files("out")}
    assert run_line("vectors model.json --seed 1 --out out")[0] == 0
    assert not Path("out/y.npy").exists()


def test_a_moved_directory_is_recognised_and_a_foreign_manifest_is_not_trusted(run_line):
    assert run_line("run model.json --out first")[0] == 0
    shutil.copytree("first", "out")
    manifest = json.loads(Path("out/.jaxref.json").read_text())
    assert run_line("run model.json --seed 1 --out out")[0] == 0
    [result] = manifest["results"]
    for change in ({"version": 2}, {"results": [result | {"../first/y.npy": result["y.npy"]}]}):
        create_file("out/.jaxref.json", json.dumps(manifest | change))
        assert run_line("run model.json --out out")[0] == 2
        assert run_line("run model.json --out out --force")[0] == 0
    assert Path("first/y.npy").exists()


def test_python_keeps_the_saved_inputs_that_it_runs_on(run_line):
    model = jaxref.load("model.json")
    model.run_to_folder("out", np.load("x.npy"), save_inputs=True)
    model.run_to_folder("out", np.load("out/inputs/x.npy"), precise=True)
    assert list_files("out") == [".jaxref.json", "inputs/x.npy", "y.npy"]


def test_python_writers_follow_the_same_policy(run_line):
    x = np.load("x.npy")
    model = jaxref.load("model.json")
    report = jaxref.check(model, x, {"t": x, "y": x}, budget=0)
    writers = {
        "y.npy": lambda **options: model.run_to_folder("out", x, **options),
        "actual.npy": lambda **options: report.save_reproducer("out", **options),
        "junit": lambda **options: report.save_junit("out/junit", **options),
        "profile": lambda **options: jaxref.Profile().save("out/profile", **options),
        "spec": lambda **options: Descriptor(model.inputs).write("out/spec", **options),
    }
    for name, write in writers.items():
        path = create_file(f"out/{name}", "foreign")
        with pytest.raises(jaxref.JaxrefError, match="force=True"):
            write()
        assert path.read_text() == "foreign"
        write(force=True)
        write()
        assert path.read_bytes() != b"foreign"


def test_rewriting_the_descriptors_of_a_run_keeps_its_tensors(run_line):
    assert run_line("run model.json --raw --samples 2 --out out")[0] == 0
    before = list_files("out")
    assert run_line("info model.json --json out/tensors.json")[0] == 0
    assert list_files("out") == before


def test_a_run_of_another_model_keeps_the_first_ones_outputs(run_line):
    assert run_line("run model.json --out out")[0] == 0
    assert run_line(f"run {jaxref.example('digits_int8.tosa')} --out out")[0] == 0
    assert list_files("out") == [".jaxref.json", "inputs/image.npy", "logits.npy", "y.npy"]
