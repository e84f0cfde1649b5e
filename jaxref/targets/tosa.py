"""Arm's TOSA reference model, run as the program that tosa-tools installs.

Its Python binding cannot exchange int4 or int48 tensors, and the program can.
"""

import json
import subprocess
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError
from jaxref.formats.base import Case, ModelFile
from jaxref.formats.tosa.file import TosaFile
from jaxref.formats.tosa.rewriting import write_with_outputs
from jaxref.formats.tosa.rules import IllegalGraphError
from jaxref.graph import Graph
from jaxref.targets import Target, TargetCrashError, create_timeout_error, get_timeout
from jaxref.tensors.files import from_storage


def find_tools_directory() -> Path:
    """Return the directory of tosa-tools' programs and schema."""
    package = find_spec("tosa_tools")
    for directory in (package and package.submodule_search_locations) or ():
        if (Path(directory) / "bin" / "tosa.fbs").is_file():
            return Path(directory) / "bin"
    raise UnsupportedError("the tosa target needs its package: pip install tosa-tools")


def run(
    file: ModelFile,
    graph: Graph,
    samples: Sequence[Mapping[str, np.ndarray]],
    output_names: Sequence[str],
) -> list[dict[str, np.ndarray]]:
    """Return the outputs and the tensors in ``output_names`` for each sample."""
    assert isinstance(file, TosaFile)
    if file.external_state:
        raise UnsupportedError("the tosa target does not expose variables; omit state=external")
    names = list(dict.fromkeys([*graph.outputs, *output_names]))
    with tempfile.TemporaryDirectory(prefix="jaxref-") as temporary_directory:
        directory, results = Path(temporary_directory), []
        inputs = {name: f"in{index}.npy" for index, name in enumerate(graph.inputs)}
        outputs = {name: f"out{index}.npy" for index, name in enumerate(names)}
        descriptor = {
            "tosa_file": write_with_outputs(file.graph_path, names, directory).name,
            "ifm_name": list(inputs),
            "ifm_file": list(inputs.values()),
            "ofm_name": list(outputs),
            "ofm_file": list(outputs.values()),
        }
        (directory / "desc.json").write_text(json.dumps(descriptor))
        for sample in samples:
            for name, file_name in inputs.items():
                file.write_tensor(directory / file_name, sample[name])
            if (
                error := _run_reference_model(directory / "desc.json", file.level.name, directory)
            ) is not None:
                raise error
            results.append(
                {
                    n: _read_output(file, n, directory / file_name)
                    for n, file_name in outputs.items()
                }
            )
    return results


def is_case_rejected(case: Case) -> bool:
    """Return whether the reference model reports a test's graph as illegal."""
    with tempfile.TemporaryDirectory(prefix="jaxref-") as temporary_directory:
        error = _run_reference_model(
            case.path, case.options.get("level", "8k"), Path(temporary_directory)
        )
    return isinstance(error, IllegalGraphError)


def _run_reference_model(
    descriptor: Path, level: str, output_directory: Path
) -> JaxrefError | None:
    """Run a test, and return an error if the model reports it illegal or unpredictable."""
    tools = find_tools_directory()
    flags = {
        "--operator_fbs": tools / "tosa.fbs",
        "--tosa_level": "NONE" if level.lower() == "none" else "EIGHTK",
        "--test_desc": descriptor.absolute(),
        "--output_dir": output_directory,
    }
    command: list[str | Path] = [
        tools / "tosa_reference_model",
        *(str(x) for flag in flags.items() for x in flag),
    ]
    seconds = get_timeout()
    try:
        completed = subprocess.run(
            command,
            cwd=output_directory,
            # When it aborts it starts gdb for a backtrace, if the PATH has one.
            env={"PATH": ""},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise create_timeout_error(seconds) from None
    stderr = textwrap.shorten(completed.stderr, 300)
    if completed.returncode == 1:
        return UnpredictableError(f"the reference model finds the result unpredictable: {stderr}")
    if completed.returncode == 2:
        return IllegalGraphError(f"the reference model rejects the graph: {stderr}")
    if completed.returncode:
        raise TargetCrashError(f"the target crashed (status {completed.returncode}): {stderr}")
    return None


def _read_output(file: TosaFile, name: str, path: Path) -> np.ndarray:
    spec = file.graph.tensors[name]
    return from_storage(file.decode_tensor(name, np.load(path)), spec.dtype).reshape(spec.shape)


TARGET = Target("tosa", format="tosa", run=run, rejects_case=is_case_rejected)
