"""Results as JUnit XML, which CI systems display."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from jaxref.errors import escape_unprintable
from jaxref.tensors.io.outputs import OverwritePolicy, write_report

Status = Literal["pass", "fail", "crash", "error", "inconclusive", "skipped"]

# JUnit has no element for an inconclusive case. It must not count as a pass, so it is an error.
_TAG_BY_STATUS = {
    "fail": "failure",
    "crash": "failure",
    "error": "error",
    "inconclusive": "error",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Outcome:
    """The outcome of one case. A check's verdict is a valid ``status``."""

    name: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    group: str = ""
    """The JUnit class name of the case, such as its operator."""

    @property
    def is_conditional(self) -> bool:
        """Whether it passes only on a condition, such as an allowance, that ``message`` states."""
        return self.status == "pass" and bool(self.message)


def write_junit(
    path: Path, name: str, outcomes: Sequence[Outcome], policy: OverwritePolicy
) -> None:
    """Write one suite of test cases."""
    counts = Counter(_TAG_BY_STATUS.get(outcome.status) for outcome in outcomes)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=escape_unprintable(name),
        tests=str(len(outcomes)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        skipped=str(counts["skipped"]),
        time=f"{sum(outcome.seconds for outcome in outcomes):.3f}",
    )
    for outcome in outcomes:
        names = {
            "name": escape_unprintable(outcome.name),
            "classname": escape_unprintable(outcome.group or name),
        }
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds:.3f}")
        if outcome.status in _TAG_BY_STATUS:
            text = escape_unprintable(outcome.message)
            attributes = {"type": outcome.status, "message": text.partition("\n")[0]}
            ElementTree.SubElement(case, _TAG_BY_STATUS[outcome.status], attributes).text = text
        elif outcome.message:
            ElementTree.SubElement(case, "system-out").text = escape_unprintable(outcome.message)
    ElementTree.indent(root)
    document = '<?xml version="1.0"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
    write_report(path, document, policy)
