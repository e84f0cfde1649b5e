"""Python source that defines a function in another process: an import, or a copy of its code."""

import ast
import inspect
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any


class SourceWriter:
    """Collects the statements that bind names to values, with everything that those refer to."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.undefined_names: list[str] = []
        """The names for whose values there is no source."""
        self._values: dict[str, Any] = {}

    def bind_name(self, name: str, value: Any) -> None:
        """Add the statements that give ``name`` the ``value``."""
        if name in self._values:
            self.undefined_names += [name] * (self._values[name] is not value)
            return
        self._values[name] = value
        if (statement := _format_import(name, value)) is not None:
            self.imports.append(statement)
        elif is_literal(value):
            self.definitions.append(f"{name} = {value!r}")
        elif not self._copy_function(name, value):
            self.undefined_names.append(name)

    def bind_unique_name(self, name: str, value: Any) -> str:
        """Bind ``name``, with a suffix if it has another value, and return the bound name."""
        while self._values.get(name, value) is not value:
            name += "_"
        self.bind_name(name, value)
        return name

    def _copy_function(self, name: str, value: Any) -> bool:
        function = inspect.unwrap(value) if callable(value) else None
        if not isinstance(function, FunctionType) or (node := _find_definition(function)) is None:
            return False
        is_wrapped_by_call = function is not value and not getattr(node, "decorator_list", None)
        children = list(ast.walk(node))
        if is_wrapped_by_call or any(isinstance(x, ast.Nonlocal) for x in children):
            return False
        scope = dict(function.__globals__)
        for variable, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):
                scope[variable] = cell.cell_contents
        local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for used in dict.fromkeys(x.id for x in children if isinstance(x, ast.Name)):
            if used in scope and used not in local_names:
                self.bind_name(used, scope[used])
        if isinstance(node, ast.FunctionDef):
            node.name = name
            self.definitions.append(ast.unparse(node))
        else:
            self.definitions.append(f"{name} = {ast.unparse(node)}")
        return True


def is_literal(value: Any) -> bool:
    """Tell whether ``repr(value)`` evaluates to ``value`` without any import."""
    if type(value) is dict:
        return all(map(is_literal, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    if type(value) is float:
        return value - value == 0
    return type(value) in (bool, int, str, range, type(None))


def _format_import(name: str, value: Any) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + f" as {name}" * (value.__name__ != name)
    module_name = getattr(value, "__module__", type(value).__module__)
    attribute = getattr(value, "__name__", "")
    # Importing a script would run it again.
    if module_name in (None, "__main__") or not attribute.isidentifier():
        return None
    if getattr(sys.modules.get(str(module_name)), attribute, None) is not value:
        return None
    return f"from {module_name} import {attribute}" + f" as {name}" * (attribute != name)


def _find_definition(function: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """Return the syntax tree of ``function``, or None if its source is unavailable."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return None
    # A line may have several lambdas, so compare the source spans of the instructions.
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column and line and end_line and column is not None
    ]
    candidates = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
        == code.co_firstlineno
        and (isinstance(node, ast.FunctionDef) or all(_contains_span(node, x) for x in spans))
    ]
    return candidates[-1] if candidates else None


def _contains_span(node: ast.Lambda, span: tuple[tuple[int, int], tuple[int, int]]) -> bool:
    end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= span[0] and span[1] <= end
