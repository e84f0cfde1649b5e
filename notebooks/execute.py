"""Rerun notebooks in place, from clean kernels: ``python notebooks/execute.py [FILE]``."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parent
_LIVE_ONLY = "application/vnd.jupyter.widget-view+json"


def execute_notebook(path: Path) -> nbformat.NotebookNode:
    """Return a notebook with fresh outputs. A cell that raises, or hangs, raises here."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=300,
        kernel_name="python3",
        record_timing=False,
        store_widget_state=False,
        resources={"metadata": {"path": str(path.parent)}},
    ).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # A widget needs its kernel, so only its image is stored.
            output.get("data", {}).pop(_LIVE_ONLY, None)
    return notebook


if __name__ == "__main__":
    for path in (
        map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
    ):
        nbformat.write(execute_notebook(path), path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB")
