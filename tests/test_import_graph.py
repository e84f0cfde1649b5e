"""The import graph of the package, including imports in functions and under TYPE_CHECKING."""

from graphlib import CycleError, TopologicalSorter

import grimp


def find_import_cycle(package):
    """Return one cycle among the modules of ``package``, or None."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_the_modules_have_no_import_cycle():
    assert find_import_cycle("jaxref") is None


def test_a_cycle_of_deferred_imports_is_detected(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "a": "def load():\n    import cyclic.b",
        "b": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import cyclic.a",
    }
    (tmp_path / "cyclic").mkdir()
    for name, source in sources.items():
        (tmp_path / "cyclic" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_import_cycle("cyclic")) == {"cyclic.a", "cyclic.b"}
