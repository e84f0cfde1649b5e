"""Mutation testing of the error model's constants, by replacing code objects in this process."""

import ast
import contextlib
import functools
import gc
import importlib
import io
import sys
import types
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from benchmarks.error_model_measuring import RecordMismatchError

ROOT = Path(__file__).parent.parent
MODEL_PATTERNS = (
    "ops/error_bounds/*.py",
    "verify/statistics.py",
    "verify/attribute_errors.py",
)
ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def is_number(node):
    """Return whether ``node`` is a number or a power of numbers, such as ``2.0**-18``."""
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.USub) and is_number(node.operand)
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Pow) and is_number(node.left) and is_number(node.right)
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def evaluate_number(node):
    return eval(ast.unparse(node))


def find_numbers(node, parent=None):
    """Yield the coefficients and thresholds under ``node``.

    Zeros, exponents, subscripts, shifts and defaults are not among them. Nor are integers that are
    compared (counts and bit widths), listed (axes), or 1, -1 and 2 as arguments (axes and guards).
    """
    if is_number(node):
        value = evaluate_number(node)
        is_structural = isinstance(value, int) and (
            isinstance(parent, ast.Compare | ast.Tuple | ast.List)
            or (abs(value) <= 2 and not isinstance(parent, ast.BinOp | ast.Assign))
        )
        is_power = isinstance(parent, ast.BinOp) and not isinstance(parent.op, ARITHMETIC)
        if value and not is_structural and not is_power:
            yield node
    elif isinstance(node, ast.Subscript):
        yield from find_numbers(node.value, node)
    elif not isinstance(node, ast.arguments):
        for child in ast.iter_child_nodes(node):
            yield from find_numbers(child, node)


def list_rule_nodes(tree):
    """Return an operator file's error rules, and the functions and constants that only they use."""
    rules = [
        argument
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("make_library")
        for argument in node.args
    ]
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    rules += [x for x in functions if "ErrorContext" in ast.unparse(x.args)]
    count_names = lambda nodes: Counter(
        x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)
    )
    inside, everywhere = count_names(rules), count_names([tree])
    for node in tree.body:
        is_constant = isinstance(node, ast.Assign) and is_number(node.value)
        if is_constant and inside[node.targets[0].id]:
            rules.append(node)
        elif node in functions and node not in rules and not node.decorator_list:
            rules += [node] * (0 < inside[node.name] == everywhere[node.name])
    return rules


def list_constants(path_filter):
    """Yield the path and the syntax node of each constant."""
    package = ROOT / "jaxref"
    model_paths = [path for pattern in MODEL_PATTERNS for path in sorted(package.glob(pattern))]
    for path in (*model_paths, *sorted(package.glob("ops/*.py"))):
        if path_filter in str(path):
            tree = ast.parse(path.read_text())
            roots = [tree] if path in model_paths else list_rule_nodes(tree)
            yield from ((path, number) for root in roots for number in find_numbers(root))


def list_code_objects(code):
    children = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [code, *(x for child in children for x in list_code_objects(child))]


def get_code_key(code):
    return code.co_filename, code.co_qualname, tuple(code.co_positions())


def mutate_tree(path, number, value):
    class Replacer(ast.NodeTransformer):
        def visit(self, node):
            get_span = lambda x: (x.lineno, x.col_offset, x.end_col_offset)
            if is_number(node) and get_span(node) == get_span(number):
                return ast.copy_location(ast.Constant(value), node)
            return self.generic_visit(node)

    return Replacer().visit(ast.parse(path.read_text()))


def plan_mutation(path, number, value, functions):
    """Return the ``(object, attribute, value)`` to set, and the code or names that they affect."""
    tree = mutate_tree(path, number, value)
    old, new = (list_code_objects(compile(x, str(path), "exec")) for x in (path.read_text(), tree))
    changed = {get_code_key(a): b for a, b in zip(old[1:], new[1:], strict=True) if a != b}
    patches = [(f, "__code__", code) for key, code in changed.items() for f in functions[key]]
    affected = set(changed)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for node in tree.body:
        if not changed and isinstance(node, ast.Assign) and node.lineno == number.lineno:
            values = {}
            exec(ast.unparse(node), values)
            names = [x for x in values if x != "__builtins__" and values[x] != getattr(module, x)]
            patches += [
                (other, name, values[name])
                for name in names
                for key, other in sys.modules.items()
                if key.startswith("jaxref") and vars(other).get(name) is getattr(module, name)
            ]
            affected = set(names)
    return patches, affected


def collect_tests():
    """Return each test of the error model as a function without parameters."""

    class Collector:
        def pytest_collection_finish(self, session):
            self.items = session.items

    collector = Collector()
    with contextlib.redirect_stdout(io.StringIO()):
        pytest.main(["--collect-only", str(ROOT / "tests/ops/error_bounds")], [collector])
    get_parameters = lambda item: item.callspec.params if hasattr(item, "callspec") else {}
    tests = [functools.partial(item.obj, **get_parameters(item)) for item in collector.items]
    # The tests of single constants are the most likely to fail, and so run first.
    return sorted(tests, key=lambda test: "case" in test.keywords)


def profile_test(test):
    """Run a test, and return the keys of the jaxref code that it runs, and the names used there."""
    codes, package = set(), str(ROOT / "jaxref")

    def record_call(frame, _event, _argument):
        if frame.f_code.co_filename.startswith(package):
            codes.add(frame.f_code)

    sys.settrace(record_call)
    try:
        test()
    finally:
        sys.settrace(None)
    codes.add(test.func.__code__)
    return {*map(get_code_key, codes), *(name for code in codes for name in code.co_names)}


def run_mutant(patches, tests):
    """Return what detects a mutant: a derived limit, only a recorded ratio, or nothing."""
    outcome = "survived"
    with pytest.MonkeyPatch.context() as monkeypatch:
        for patch in patches:
            monkeypatch.setattr(*patch)
        for test in tests:
            try:
                test()
            except RecordMismatchError:
                outcome = "killed by a recorded ratio"
            except AssertionError:
                return "killed by a derived limit"
            except (TypeError, ValueError, IndexError):
                return "invalid"
    return outcome


def run_mutants(path_filter):
    """Halve and double each constant, and print those that no derived limit detects."""
    tests = collect_tests()
    coverage = {test: profile_test(test) for test in tests}
    functions = defaultdict(list)
    for x in gc.get_objects():
        if type(x) is types.FunctionType and x.__code__.co_filename.startswith(str(ROOT)):
            functions[get_code_key(x.__code__)].append(x)
    outcomes = Counter()
    for path, number in list_constants(path_filter):
        old = evaluate_number(number)
        for value in (old // 2 if isinstance(old, int) and old > 9 else old / 2, old * 2):
            patches, affected = plan_mutation(path, number, value, functions)
            outcome = run_mutant(patches, [x for x in tests if coverage[x] & affected])
            outcomes[outcome] += 1
            if outcome != "killed by a derived limit":
                line = path.read_text().splitlines()[number.lineno - 1].strip()
                location = f"{path.relative_to(ROOT)}:{number.lineno}:{number.col_offset}"
                print(f"{outcome}: {location}: {old:g} -> {value:g} in {line}", flush=True)
    valid_count = outcomes.total() - outcomes["invalid"]
    print(f"killed {valid_count - outcomes['survived']} of {valid_count}:", dict(outcomes))
    return 0
