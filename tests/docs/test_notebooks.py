import json
import runpy
from pathlib import Path

import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"
PATHS = sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
SLOW_PREFIXES = ("08", "10", "11", "14", "16", "17", "18")


def list_code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def list_verdicts(notebook):
    """Return the verdicts that a notebook prints, on which its prose depends."""
    outputs = [output for cell in list_code_cells(notebook) for output in cell["outputs"]]
    texts = ["".join(x.get("text") or x.get("data", {}).get("text/plain", "")) for x in outputs]
    words = (word.strip(":,").lower() for word in "\n".join(texts).split())
    return [word for word in words if word in ("pass", "fail", "inconclusive")]


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * x.name.startswith(SLOW_PREFIXES))
        for x in PATHS
    ],
)
def test_a_notebook_runs_from_a_clean_kernel_to_the_same_verdicts(path):
    executed = runpy.run_path(str(NOTEBOOK_DIRECTORY / "execute.py"))["execute_notebook"](path)
    assert list_verdicts(executed) == list_verdicts(json.loads(path.read_bytes()))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_small_and_with_its_outputs(path):
    cells = list_code_cells(json.loads(path.read_bytes()))
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [x for cell in cells for x in cell["outputs"] if x.get("name") == "stderr"]
    assert path.stat().st_size < 500_000
