import sys

import numpy as np
import pytest

from benchmarks.tosa_writer import create_single_op_graph, write_graph
from jaxref.cli import main


@pytest.fixture
def jaxref_command(monkeypatch, capsys):
    """Run the command line in this process; return its exit status, output and errors."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxref", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_line(jaxref_command, tmp_path, monkeypatch):
    """Run a command line beside ``model.json``, y = abs(ceil(x)), and conforming x.npy and y.npy.

    Return its exit status and all that it printed.
    """
    monkeypatch.chdir(tmp_path)
    block = create_single_op_graph("CEIL", ["x f32 4"], "t f32 4")
    block.op("ABS", ["t"], "y f32 4")
    write_graph(block, path=tmp_path / "model.json")
    np.save("x.npy", np.float32([-2.5, -1, 0.25, 6.5]))
    np.save("y.npy", np.float32([2, 1, 1, 7]))

    def run_command(line):
        status, *printed = jaxref_command(*line.split())
        assert "internal error" not in printed[1]
        return status or 0, "".join(printed)

    return run_command
