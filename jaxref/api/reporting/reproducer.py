"""Saving a faulty operator in isolation: its tensors, and a script that calls it."""

import inspect
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import UnsupportedError, add_error_context
from jaxref.graph import Graph, Node
from jaxref.ops.core.record import Operator
from jaxref.tensors.io.files import write_npy_files
from jaxref.tensors.io.outputs import OverwritePolicy, stage_result

_SCRIPT = '''"""One operator that fails on a device. Assign your kernel's result to `actual`."""

from pathlib import Path

import numpy as np

import jaxref
from jaxref import ops
from jaxref.tensors.files import from_storage
{imports}

def load(name, dtype):
    stored = np.load(Path(__file__).parent / f"{{name}}.npy")
    return from_storage(stored, jaxref.tensors.as_dtype(dtype))


def reference({parameters}):
{body}


inputs = [{inputs}]
expected = {expected}
actual = {actual}
print(jaxref.check(jaxref.trace(reference, *inputs), inputs, actual))
'''


def list_reproducer_paths(directory: Path) -> list[Path]:
    """Return the paths that a reproducer of any operator may overwrite in ``directory``."""
    numbered = [x for x in directory.glob("*.npy") if re.fullmatch(r"(x|expected)\d+", x.stem)]
    fixed_names = ("reproduce.py", "expected.npy", "actual.npy")
    return [*numbered, *(directory / name for name in fixed_names)]


def save_reproducer(
    directory: Path,
    graph: Graph,
    values: Mapping[str, np.ndarray],
    actual: np.ndarray | None,
    policy: OverwritePolicy,
) -> None:
    """Write ``graph`` as ``reproduce.py``, with its inputs and expected outputs from ``values``.

    ``actual`` is the device's value of the graph's only output, if the device provided it.
    """
    # The user's names appear only as quoted text; the script's identifiers are generated.
    variables = {name: f"x{index}" for index, name in enumerate((*graph.inputs, *graph.constants))}
    inputs = {variable: values[name] for name, variable in variables.items()}
    expected = {f"expected{index or ''}": values[name] for index, name in enumerate(graph.outputs)}
    results = {name: f"y{index}" for index, name in enumerate(graph.producers)}
    lines, imports = [], set()
    for node in graph.nodes:
        with add_error_context(node.source):
            function, import_line = _find_function(node.operator)
            arguments = _format_arguments(node, results | variables)
        imports.add(import_line)
        targets = ", ".join(results[name] for name in node.outputs)
        lines += [f"# {str(node.source)!a}", f"{targets} = {function}({arguments})"]
    lines.append(f"return {', '.join(results[name] for name in graph.outputs)}")
    actual_tensors = {} if actual is None else {"actual": actual}
    script = _SCRIPT.format(
        imports="".join(sorted(imports)),
        parameters=", ".join(inputs),
        body="\n".join(f"    {line}" for line in lines),
        inputs=_format_loads(inputs),
        expected=_format_loads(expected),
        actual=_format_loads(actual_tensors)
        or "expected  # The device did not provide this operator's own result.",
    )
    tensors = inputs | expected | actual_tensors
    file_names = ["reproduce.py", *(f"{name}.npy" for name in tensors)]
    with stage_result(directory, file_names, policy) as staging_directory:
        write_npy_files(staging_directory, tensors)
        (staging_directory / "reproduce.py").write_text(script, encoding="utf-8")


def _find_function(operator: Operator) -> tuple[str, str]:
    """Return the script's name for ``operator``, and the import line that it needs, if any."""
    name, module_name = operator.name, operator.function.__module__

    def is_exported_by(module: object) -> bool:
        return inspect.unwrap(getattr(module, name, repr)) is inspect.unwrap(operator.function)

    if is_exported_by(ops):
        return f"ops.{name}", ""
    if module_name != "__main__" and is_exported_by(sys.modules.get(module_name)):
        return f"custom_{name}", f"from {module_name} import {name} as custom_{name}\n"
    raise UnsupportedError(
        f"a reproducer cannot import the operator {name!r}; define it at the top level of an"
        " importable module"
    )


def _format_arguments(node: Node, variables: Mapping[str, str]) -> str:
    parameters = node.operator.signature.parameters
    arguments = {
        name: x if isinstance(x, str) else f"[{', '.join(x)}]"
        for name, x in node.operands(variables).items()
    } | {
        name: _format_literal(value)
        for name, value in node.attributes.items()
        if value != parameters[name].default
    }
    return ", ".join(f"{name}={text}" for name, text in arguments.items())


def _format_loads(tensors: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f'load("{name}", "{x.dtype.name}")' for name, x in tensors.items())


def _format_literal(value: Any) -> str:
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_literal, value))}]"
    if isinstance(value, int | float | str | np.generic | None):
        return ascii(value)
    raise UnsupportedError(f"a reproducer cannot write an attribute of type {type(value).__name__}")
