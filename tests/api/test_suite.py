import signal

import pytest

from jaxref import JaxrefError
from jaxref.api.reporting.junit import Outcome
from jaxref.api.suites.runner import SuiteReport, run_suite
from jaxref.api.suites.workers import map_in_workers
from jaxref.formats import list_cases


def test_a_worker_crash_affects_only_its_current_item():
    # By default the first of these signals is ignored, and the second ends the process.
    items = [signal.SIGCHLD] * 3 + [signal.SIGTERM] + [signal.SIGCHLD] * 20
    results = dict(map_in_workers(signal.raise_signal, items, 2, lambda _item, code: code))
    assert results == {**dict.fromkeys(range(24)), 3: -signal.SIGTERM}


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ("pass skipped", 0),
        ("skipped", 3),
        ("pass inconclusive", 3),
        ("pass crash", 2),
        ("error fail", 1),
    ],
)
def test_the_most_severe_status_determines_the_exit_status(statuses, expected):
    report = SuiteReport(tuple(Outcome("", status) for status in statuses.split()), 0)
    assert (report.exit_status, report.passed) == (expected, expected == 0)


def test_an_empty_suite_raises(tmp_path):
    with pytest.raises(JaxrefError, match="contains no case"):
        run_suite(tmp_path)
    with pytest.raises(JaxrefError, match="No such file"):
        run_suite(tmp_path / "absent")


def test_cases_are_listed_by_the_format_of_each_file(tmp_path):
    contents = {
        "test/desc.json": '{"tosa_file": "graph.json"}',
        "test/graph.json": '{"regions": []}',
        "tosa.json": '{"regions": []}',
        "onednn.json": '{"graph": []}',
        "empty.onnx": "",
        "notes.txt": "",
        ".hidden.tosa": "",
    }
    (tmp_path / "test").mkdir()
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    options = {"dt": "f32,bf16"}
    cases = list_cases(tmp_path, options)
    # Only oneDNN expands a comma-separated list into several cases.
    assert [(case.path.name, case.options) for case in cases] == [
        ("empty.onnx", options),
        ("onednn.json", {"dt": "f32"}),
        ("onednn.json", {"dt": "bf16"}),
        ("desc.json", options),
        ("tosa.json", options),
    ]
