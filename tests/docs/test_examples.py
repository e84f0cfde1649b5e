"""The Python examples of the README and the docs. Those of one page share a namespace."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_script(page):
    """Return a page's examples, each on the lines that it has in the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


@pytest.mark.parametrize("page", [*filter(extract_script, PAGES)], ids=lambda page: page.name)
def test_the_examples_run_on_the_example_data_alone(page, tmp_path, peer):
    if "import torch" in extract_script(page):
        peer("torch")
    (tmp_path / "data").symlink_to(ROOT / "data")
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(extract_script(page), encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
