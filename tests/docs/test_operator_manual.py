import re
import runpy
from pathlib import Path

import pytest

from jaxref.ops.core.record import CATALOGUE

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "make_operators.py"))


def test_the_manual_is_current(generator):
    is_current = (DOCS / "operators.md").read_text(encoding="utf-8") == generator["manual"]()
    assert is_current, "docs/operators.md is stale: run python docs/make_operators.py"


def test_every_link_leads_to_a_section(generator):
    text = generator["manual"]()
    sections = {title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}
    assert set(re.findall(r"\]\(#(.*?)\)", text)) <= sections


def test_every_variant_is_listed(generator):
    text = generator["manual"]()
    assert [name for name in CATALOGUE if f"| `{name}` |" not in text] == []


def test_every_operator_has_a_worked_example(generator):
    functions = {name: f for each in generator["chapters"]().values() for name, f in each.items()}
    assert [name for name, f in functions.items() if ">>>" not in f.__doc__] == []
