"""A separately installed package adds an operator and a variant."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref import extend

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "npu-plugin"
version = "1"
entry-points."jaxref.plugins".npu = "npu_plugin"
"""
PLUGIN = '''
import jax.numpy as jnp
from jaxref import extend

# The error rule is elementwise, but the operator mixes along the first axis.
@extend.operator(error=extend.make_correctly_rounded_rule())
def add_previous_row(x):
    return x + jnp.roll(x, 1, 0)

@extend.variant("relu")
def leaks_previous_row(call):
    """The row before is added to each row."""
    return add_previous_row(call())
'''
PROGRAM = """
import numpy as np, jaxref
from jaxref.api.process import use_compilation_cache

use_compilation_cache()
x = np.arange(2**23, dtype=np.float32).reshape(2**12, -1) % 4099
profile = jaxref.Profile({"relu": "leaks_previous_row"})
result = jaxref.trace(jaxref.ops.relu, x).with_profile(profile).run(x)["output"]
print([shift for shift in (1, 2) if (result == x + np.roll(x, shift, 0)).all()])
small = x[:8, :8]
report = jaxref.check(jaxref.trace(jaxref.ops.relu, small), small, small + np.roll(small, 1, 0))
print(report.faults[0].cause)
"""


@pytest.fixture
def install_plugin(tmp_path):
    """Install the package into a directory of its own, and return a function that runs Python."""
    project, site = tmp_path / "project", tmp_path / "site"
    (project / "npu_plugin").mkdir(parents=True)
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "npu_plugin" / "__init__.py").write_text(PLUGIN)
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run([*command, "--no-compile", "--target", site, project], check=True)
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": paths, "JAXREF_CACHE": str(tmp_path / "cache")}

    def run_python(*arguments):
        command = [sys.executable, "-B", *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return site / "npu_plugin" / "__init__.py", run_python


def test_an_entry_point_is_loaded_and_its_edits_reach_the_disk_cache(install_plugin, tmp_path):
    source, run_python = install_plugin
    assert run_python("-c", PROGRAM).stdout.split() == ["[1]", "leaks_previous_row"]
    assert any((tmp_path / "cache" / "traces").iterdir())
    source.write_text(PLUGIN.replace("roll(x, 1, 0)", "roll(x, 2, 0)"))
    assert run_python("-c", PROGRAM).stdout.split() == ["[2]", "None"]
    source.write_text(PLUGIN.replace("def add_previous_row", "def relu"))
    failed = run_python("-m", "jaxref", "info", jaxref.example("digits_f32.tosa"))
    assert failed.returncode == 2
    assert "'npu' of the package npu-plugin cannot be loaded" in " ".join(failed.stderr.split())
    assert "Traceback" not in failed.stderr


@pytest.mark.parametrize(
    ("register", "name"),
    [
        (extend.operator(), "relu"),
        (extend.operator(), "layer_norm"),
        (extend.composite, "conv"),
        (extend.variant("conv"), "kernel_flipped"),
    ],
)
def test_a_name_that_is_taken_is_an_error(register, name):
    def function(x):
        """Negate."""
        return -x

    function.__name__ = name
    with pytest.raises(jaxref.JaxrefError, match=f"already defines an? \\w+ named '{name}'"):
        register(function)
    assert jaxref.ops.relu(np.float32([2])) == 2


def test_the_defaults_give_no_wrong_result(isolated_registry):
    @extend.operator()
    def square_both(x, n):
        return x * x, n * n

    x, n = np.float32([[1e-20, 3]]), np.int32([2, 5])
    model = jaxref.trace(square_both, x, n)
    # NumPy keeps the subnormal square, which XLA would flush.
    np.testing.assert_array_equal(model.run([x, n])["output_0"], x * x)
    report = jaxref.check(model, [x, n], [x * x + 1, n * n])
    assert report.tensors["output_0"].verdict == "inconclusive"
    assert "square_both(x[:, :], n[:])" in str(report.explain("output_1", (1,)))
    with pytest.raises(jaxref.JaxrefError, match="no backward operator for x of square_both"):
        model.vjp()
    integers = jaxref.trace(square_both, n, n)
    assert jaxref.check(integers, [n, n], [n * n, n * n]).passed
    assert jaxref.check(integers, [n, n], [n * n, n * n + 1]).verdict == "fail"


def test_each_result_gets_its_own_bound(isolated_registry, rng):
    @extend.operator(category="movement")
    def split(rows):
        return rows[:, :8], rows[:, 8:]

    x = rng.random((32, 12), np.float32) + np.float32([10] * 8 + [0] * 4)
    model = jaxref.trace(lambda x: split(jaxref.ops.exp(x)), x)
    large, small = np.hsplit(np.exp(x), [8])
    assert jaxref.check(model, x, [large, small]).passed
    report = jaxref.check(model, x, [large, small * np.float32(1.001)], budget=0)
    assert [fault.tensor for fault in report.faults] == ["output_1"]
    assert "copied from rows[2, 9]" in str(report.explain("output_1", (2, 1)))


def test_an_elementwise_gradient_gets_no_bound_that_was_not_declared(isolated_registry):
    @extend.operator(category="elementwise", error=extend.make_library_rule(lambda x, y: 4 * y))
    def steep(x):
        return 1000 * jnp.tanh(x)

    with pytest.raises(jaxref.JaxrefError, match="no backward operator"):
        jaxref.trace(steep, np.zeros(3, np.float32)).vjp()


def test_a_mistaken_definition_is_named(isolated_registry):
    def uses_jax(call):
        """The tanh of the result."""
        return jnp.tanh(call())

    for decorator in (extend.variant, extend.operator):
        with pytest.raises(jaxref.JaxrefError, match="with parentheses"):
            decorator(uses_jax)
    with pytest.raises(jaxref.JaxrefError, match="no keyword 'eror'"):
        extend.operator(eror=None)
    extend.variant("relu")(uses_jax)
    x = np.float32([1, 2, 3])
    model = jaxref.trace(jaxref.ops.relu, x)
    assert jaxref.check(model, x, -x).verdict == "fail"
    with pytest.raises(jaxref.JaxrefError, match="variant uses_jax"):
        model.with_profile(jaxref.Profile({"relu": "uses_jax"})).run(x)
