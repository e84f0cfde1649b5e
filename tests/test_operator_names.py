"""Only ``ops``, ``passes`` and ``formats`` may depend on which operator a node calls."""

import ast
from pathlib import Path

import jaxref
from jaxref.ops.core.record import OPERATORS

PACKAGE = Path(jaxref.__file__).parent


def list_operator_references(source):
    """Return the lines that test an operator's name, or look an operator up by name."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.Compare) and "operator.name" in ast.unparse(node))
        or (isinstance(node, ast.Name) and node.id == "OPERATORS")
        or (isinstance(node, ast.Constant) and node.value in DISTINCTIVE_NAMES)
    ]


# One-word names such as "add" and "pad" are also ordinary strings.
DISTINCTIVE_NAMES = {name for name in OPERATORS if "_" in name} | {"conv", "matmul", "quantize"}


def test_no_other_package_names_an_operator():
    assert list_operator_references('node.operator.name == "pad"\nkinds = ["max_pool"]') == [1, 2]
    found = {
        str(path.relative_to(PACKAGE)): lines
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("ops", "passes", "formats")
        and (lines := list_operator_references(path.read_text(encoding="utf-8")))
    }
    assert not found
