"""Cache keys are exact, and disk entries are never stale and never required."""

import dataclasses
import functools
import hashlib
import importlib
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import jaxref
from jaxref import cache, ops
from jaxref.graph import inference
from jaxref.ops.core.record import Operator
from jaxref.runtime import compiling

X = np.float32([-2, 0.5, 3])


@pytest.fixture(autouse=True)
def directory(tmp_path):
    inference._RESULT_TYPES.clear()
    cache.set_directory(tmp_path / "traces")
    yield tmp_path / "traces"
    cache.set_directory(None)


def trace_and_run(function, **options):
    inference._RESULT_TYPES.clear()
    return jaxref.trace(function, X).run(X, **options)["output"]


def test_a_second_run_and_check_trace_nothing(monkeypatch):
    def run_and_check():
        model = jaxref.trace(lambda x: ops.relu(x) * 3.0, X)
        return jaxref.check(model, X, model.run(X)).detail("output")

    first = run_and_check()
    inference._RESULT_TYPES.clear()
    monkeypatch.setattr(Operator, "apply", None)
    monkeypatch.setattr(inference.jax, "eval_shape", None)
    second = run_and_check()
    np.testing.assert_array_equal(second.actual, [0, 1.5, 9])
    np.testing.assert_array_equal(second.bound, first.bound)


def test_graphs_that_differ_in_one_thing_share_no_program():
    cases = [
        (lambda x: x * 0.0, X * 0),
        (lambda x: x * -0.0, X * -0.0),
        (lambda x: x + 0.0, X),
        (lambda x: x * np.float32([1, 2, 3]), X * np.float32([1, 2, 3])),
        (lambda x: x * np.float32([1, 2, 4]), X * np.float32([1, 2, 4])),
        (lambda x: ops.round_whole(x, rounding="up"), np.ceil(X)),
        (lambda x: ops.round_whole(x, rounding="down"), np.floor(X)),
        (lambda x: ops.cast(x, dtype="int8"), np.int8([-2, 0, 3])),
        (lambda x: ops.cast(x, dtype="uint8"), np.uint8([0, 0, 3])),
    ]
    for function, expected in cases * 2:
        result = trace_and_run(function)
        assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())
    assert trace_and_run(cases[0][0], precise=True).dtype == np.float64


def test_an_allowance_is_not_reused_by_a_later_check(rng):
    a, b = rng.standard_normal((2, 16, 16), np.float32)
    coarse = a.astype(np.float16).astype(np.float32) @ b
    verdicts = [
        jaxref.check(jaxref.trace(lambda a, b: a @ b, a, b), [a, b], coarse, allow=x, budget=0)
        for x in (["tf32"], [])
    ]
    assert [report.verdict for report in verdicts] == ["pass", "fail"]


def test_other_code_finds_no_entry(monkeypatch):
    entry = cache.get_entry_path("key")
    monkeypatch.setattr(cache, "_digest_code", lambda: b"edited")
    assert cache.get_entry_path("key") != entry


def test_a_key_with_a_function_has_no_entry():
    assert cache.get_entry_path({"body": len}) is None


@pytest.mark.parametrize("corrupt", [lambda x: x[:-9], lambda x: x[:-1] + b"\xff", lambda _: b""])
def test_a_corrupt_entry_is_recomputed(directory, corrupt):
    trace_and_run(ops.relu)
    entries = {path: path.read_bytes() for path in directory.iterdir()}
    assert len(entries) == 2
    for path, content in entries.items():
        path.write_bytes(corrupt(content))
    np.testing.assert_array_equal(trace_and_run(ops.relu), [0, 0.5, 3])
    assert all(path.read_bytes() != corrupt(content) for path, content in entries.items())


def test_a_directory_that_cannot_be_written_is_harmless(directory):
    directory.write_text("a file, not a directory")
    np.testing.assert_array_equal(trace_and_run(ops.relu), [0, 0.5, 3])


@pytest.mark.parametrize(("limit", "value"), [("_MAX_ENTRIES", 3), ("_MAX_BYTES", 3 * 40)])
def test_eviction_deletes_the_oldest_entries_and_no_other_file(
    directory, monkeypatch, limit, value
):
    entries = [cache.get_entry_path(index) for index in range(6)]
    for entry in entries:
        cache.read_or_compute(entry, lambda: bytes(8))
    # A content-addressed store names its files as the cache does.
    foreign = [directory / "notes.txt", directory / hashlib.sha256(bytes(100)).hexdigest()]
    for path in foreign:
        path.write_bytes(bytes(100))
    for timestamp, path in enumerate(foreign + entries):
        os.utime(path, (timestamp, timestamp))
    monkeypatch.setattr(cache, limit, value)
    cache._evict_entries.cache_clear()
    cache.read_or_compute(cache.get_entry_path("new"), lambda: b"value")
    assert set(directory.iterdir()) == {*foreign, *entries[3:], cache.get_entry_path("new")}


@pytest.mark.parametrize("name", ["build-cache", f"jit_step-{64 * 'a'}-cache"])
def test_jax_never_evicts_from_a_directory_with_foreign_files(tmp_path, monkeypatch, name):
    settings = {}
    monkeypatch.setattr(compiling.jax.config, "update", settings.__setitem__)
    monkeypatch.setenv("JAXREF_CACHE", str(tmp_path))
    (tmp_path / name).write_text("foreign")
    for _ in range(2):
        compiling.enable_disk_cache()
        (tmp_path / "traces").mkdir(exist_ok=True)
        assert list(Path(settings["jax_compilation_cache_dir"]).iterdir()) == []


@dataclasses.dataclass(frozen=True)
class Options:
    alpha: object


def create_distinct_values():
    scalars = [1, 1.0, True, 0, 0.0, -0.0, False, None, "1", b"1", float("nan"), "float32", len]
    scalars += [np.float32(1), np.float64(1), np.int32(1), np.float32(-0.0), np.float32(0)]
    scalars += [np.float32("nan"), np.float32, np.dtype("float32"), np.dtype("int32"), X]
    wrappers = [lambda x: x, lambda x: (x,), lambda x: [x], lambda x: {"a": ((x,), 2)}, Options]
    return [wrap(x) for wrap in wrappers for x in scalars] + [{1: 0}, {True: 0}, (1, 0), (), {}]


def test_keys_are_equal_only_for_identical_values():
    first, second = ([*map(cache.make_key, create_distinct_values())] for _ in range(2))
    assert [first.index(key) for key in second] == list(range(len(first)))
    assert len({*first, *second}) == len(first)


def test_an_array_is_keyed_by_identity_and_outlives_its_key():
    array = X.copy()
    key, reference = cache.make_key(array), weakref.ref(array)
    del array
    assert key == cache.make_key(reference()) != cache.make_key(X)


def test_the_memory_cache_evicts_the_least_recently_used_value():
    values, computed = cache.MemoryCache(2), []
    for key in (1, 1.0, 1, True, 1, 1.0):
        values.get_or_compute(key, functools.partial(computed.append, repr(key)))
    assert computed == ["1", "1.0", "True", "1.0"]


@pytest.mark.parametrize(
    ("module", "edited"), [("plugin", "plugin.py"), ("plugins.operators", "plugins/helpers.py")]
)
def test_editing_a_plugin_changes_every_entry_path(tmp_path, monkeypatch, module, edited):
    (tmp_path / "plugins").mkdir()
    (tmp_path / f"{module.replace('.', '/')}.py").write_text("def double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    function, paths = importlib.import_module(module).double, []
    for addition in ("", "", "SCALE = 3\n"):
        with (tmp_path / edited).open("a") as file:
            file.write(addition)
        monkeypatch.setattr(cache, "_source_digests", set())
        cache._digest_package.cache_clear()
        cache.register_source(functools.partial(function))
        paths.append(cache.get_entry_path("key"))
    del sys.modules[module]
    assert None not in paths
    assert paths[0] == paths[1] != paths[2]


@pytest.mark.parametrize("function", [eval("lambda x: x"), len])
def test_a_plugin_with_no_source_file_disables_disk_entries(monkeypatch, function):
    monkeypatch.setattr(cache, "_source_digests", set())
    cache.register_source(function)
    assert cache.get_entry_path("key") is None


def test_a_profile_that_is_loaded_again_shares_its_compiled_model():
    model = jaxref.trace(ops.relu, X)
    assert model.with_profile("h100") is model.with_profile("h100")
    assert model.with_profile("h100") is not model.with_profile("a100")
