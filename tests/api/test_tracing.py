"""Functions passed to ``check``: nested tensors, the choice of tracer, and the cache of models."""

import functools
import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops
from jaxref.api import function_models
from jaxref.api.function_models import bind_function

X = np.float32([1, -2, 3])
SCALE = 2.0


def compute_output(function, *inputs):
    model, tensors = bind_function(function, inputs)
    return model.run(tensors)["output"].tolist()


@pytest.fixture
def traced_functions(monkeypatch):
    functions, trace_function = [], function_models.trace_function

    def record_trace(function, examples):
        functions.append(function)
        return trace_function(function, examples)

    monkeypatch.setattr(function_models, "trace_function", record_trace)
    return functions


def test_nested_inputs_and_outputs():
    def apply_layer(parameters, x, factor):
        return {"y": [x * parameters["w"][0], None], "sum": (x + parameters["b"]).sum() * factor}

    inputs = [{"w": (X + 1,), "b": X * 2}, X, 3]
    actual = {"sum": np.float32(18), "y": [np.float32([2, 2, 12]), None]}
    model = jaxref.assert_conforms(apply_layer, inputs, actual).model
    assert model.graph.inputs == ("parameters_w_0", "parameters_b", "x")
    assert model.graph.outputs == ("y_0", "sum")
    report = jaxref.check(model, inputs, actual | {"y": [X, None]}, budget=0)
    assert [x.verdict for x in report.tensors.values()] == ["fail", "pass"]
    with pytest.raises(JaxrefError, match="factor is 4, but was 3"):
        model.run([*inputs[:2], 4])


def test_division_of_integers_truncates_only_beside_jaxref_ops():
    x = np.int32([7, -7])
    assert compute_output(lambda x: x / 2, x) == [3.5, -3.5]
    assert compute_output(lambda x: ops.negate(x / 2), x) == [-3, 3]


@pytest.mark.parametrize("inputs", [None, iter([X])])
def test_a_function_needs_its_arguments(inputs):
    with pytest.raises(JaxrefError, match="must list the function's arguments"):
        jaxref.check(jnp.sin, inputs, X)


def test_a_repeated_call_neither_traces_nor_compiles(traced_functions):
    def check_scaled(x):
        scale = jax.jit(lambda x: x[::-1] * SCALE)
        return jaxref.assert_conforms(lambda x: scale(x), [x], x[::-1] * 2)

    assert check_scaled(X).checker is check_scaled(X + 1).checker
    assert len(traced_functions) == 1
    assert check_scaled(X[:2]).model.inputs[0].shape == (2,)
    assert bind_function(traced_functions[0], X.astype("f2"))[0].inputs[0].dtype == np.float16


def test_a_function_that_counts_its_calls_is_cached_unless_it_reads_the_count():
    calls = []

    def count_calls(x):
        calls.append(1)
        return -x

    bind_function(count_calls, X)
    call_count = len(calls)
    bind_function(count_calls, X)
    assert len(calls) == call_count
    for _ in range(2):
        call_count = len(calls)
        output = compute_output(lambda x: count_calls(x) * len(calls), X)
        assert output in [(-X * (count + 1)).tolist() for count in range(call_count, len(calls))]


def test_no_change_of_state_gives_a_stale_model(monkeypatch):
    class Settings:
        offset = 0.0

    weights, options, bias = np.ones(3, "f4"), types.SimpleNamespace(shifts={"a": [0.0]}), 0.0
    get_table = functools.cache(lambda: np.zeros(3, "f4"))

    def compute_reference(x):
        return jnp.abs(x) * weights * SCALE + (options.shifts["a"][0] + Settings.offset + bias)

    def rebind_bias():
        nonlocal bias
        bias = 5.0

    changes = [
        lambda: None,
        lambda: weights.fill(3),
        lambda: options.shifts["a"].insert(0, 1.0),
        lambda: setattr(Settings, "offset", 2.0),
        rebind_bias,
        lambda: monkeypatch.setitem(globals(), "SCALE", 4.0),
        lambda: monkeypatch.setattr(jnp, "abs", jnp.negative),
    ]
    compiled = jax.jit(compute_reference)
    for apply_change in changes:
        apply_change()
        assert compute_output(compiled, X) == compute_reference(X).tolist()
    for value in 1, 2:
        monkeypatch.setenv("OFFSET", str(value))
        get_table().fill(value)
        for function in lambda x: x + float(os.environ["OFFSET"]), lambda x: x + get_table():
            assert compute_output(function, X) == (X + value).tolist()


def test_no_change_of_a_module_gives_a_stale_model(peer, traced_functions):
    torch = peer("torch")
    module, x = torch.nn.BatchNorm1d(1, momentum=0).eval(), torch.from_numpy(X[:, None])
    changes = [lambda: None, lambda: None, lambda: module.weight.data.fill_(3), module.train]
    trace_counts = []
    for apply_change in changes:
        apply_change()
        np.testing.assert_allclose(compute_output(module, x), module(x).tolist(), rtol=1e-5)
        trace_counts.append(len(traced_functions))
    assert trace_counts[0] == trace_counts[1]


def test_pytorch_examples_choose_the_tracer(peer):
    torch = peer("torch")
    x = torch.ones(2, 2)
    assert jaxref.trace(lambda x: ops.negate(x @ x), x).graph.computed == ("matmul_1", "output")

    def get_outputs():
        return [str(x) for x in bind_function(lambda x: {"y": x @ x}, x)[0].outputs]

    assert get_outputs() == ["float32[2, 2]"]
    with torch.autocast("cpu", torch.bfloat16):
        assert get_outputs() == ["bfloat16[2, 2]"]
    assert bind_function(lambda x: {"y": x @ x}, x)[0].graph.outputs == ("y",)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_global_hook_invalidates_the_cached_model(peer, kind):
    torch = peer("torch")
    layer, x = torch.nn.ReLU(), torch.from_numpy(X)

    def add_offset(module, inputs, output=None):
        if module is layer:
            return (inputs[0] if output is None else output) + 1
        return None

    assert compute_output(layer, x) == [1, 0, 3]
    with getattr(torch.nn.modules.module, f"register_module_{kind}")(add_offset):
        assert compute_output(layer, x) == layer(x).tolist() != [1, 0, 3]


@pytest.mark.parametrize(
    "function", [lambda x, scale: jnp.abs(x) * scale, lambda x, scale: x * scale]
)
def test_a_weakly_typed_input_takes_the_type_of_the_other_operand(function):
    x = jnp.asarray(X, "bfloat16")
    for scale in jnp.asarray(0.3), jnp.float32(0.3):
        assert compute_output(function, x, scale) == function(x, scale).tolist()


def test_pytorch_code_that_cannot_be_exported_is_not_traced_as_jax(peer):
    x = peer("torch").from_numpy(X)
    with pytest.raises(JaxrefError, match=r"torch\.export failed"):
        jaxref.trace(lambda x: x.astype("float32") / x.std(), x)
    for negate in jnp.negative, jax.lax.neg, jax.jit(lambda x: -x), ops.negate:
        assert compute_output(lambda x, negate=negate: negate(x.reshape(3)), x) == [-1, 2, -3]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, bias: x + bias if isinstance(bias, jax.Array) else x * 1.0,
        lambda x, bias: x + bias if jnp.isscalar(bias) else x - bias,
        lambda x, bias: x * (1 + hasattr(x, "astype")) + bias,
        lambda x, bias: x * 0.999 - x + bias,
    ],
)
def test_python_operators_have_their_meaning_on_jax_arrays(function):
    inputs = jnp.asarray(X, "bfloat16"), jnp.asarray(0.0625, "bfloat16")
    assert compute_output(function, *inputs) == function(*inputs).tolist()


@pytest.mark.parametrize(("dtype", "expected"), [("float64", "float64"), ("int8", "int32")])
def test_python_operators_keep_the_types_and_names_of_jaxref_ops(dtype, expected):
    weights = jnp.asarray(np.ones((3, 3), dtype))
    model = jaxref.trace(lambda x: 1 + x.dtype.itemsize * (weights.T @ -x), X.astype(dtype))
    assert model.graph.computed == ("negate_1", "matmul_1", "multiply_1", "output")
    assert model.outputs[0].dtype == expected
