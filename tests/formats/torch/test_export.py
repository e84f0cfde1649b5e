import functools
import inspect

import numpy as np
import pytest

import jaxref
from jaxref.errors import JaxrefError


@pytest.fixture
def torch(peer):
    module = peer("torch")
    module.manual_seed(0)
    return module


def list_operator_names(model):
    return [node.operator.name for node in model.graph.nodes]


def test_library_calls_stay_single_operators(torch):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Softmax(-1))
    model = jaxref.trace(module.bfloat16(), torch.zeros(2, 4).bfloat16())
    assert list_operator_names(model) == ["matmul", "normalize", "gelu", "softmax"]
    assert list(model.parameters) == list(module.state_dict())


def test_a_fault_is_located_at_its_module_path(torch):
    module = torch.nn.Sequential()
    module.add_module("mlp", torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
    x = torch.randn(4, 8)
    hidden = module.mlp[0](x.half().float())
    report = jaxref.check(module, [x], {"mlp.0": hidden, "output": hidden.tanh()}, budget=0)
    assert [str(fault.node) for fault in report.faults] == ["op mlp.0 (linear)"]


def test_autocast_is_honoured_around_and_inside_the_function(torch):
    layer, x = torch.nn.Linear(16, 16), torch.randn(8, 16)

    def reference(x):
        with torch.autocast("cpu", enabled=False):
            precise = layer(x)
        return precise, layer(x)

    with torch.autocast("cpu"):
        model, (precise, rounded) = jaxref.trace(reference, x), reference(x)
    assert rounded.dtype == torch.bfloat16
    assert jaxref.check(model, [x], [precise, rounded]).passed
    assert jaxref.check(model, [x], [rounded.float(), rounded], budget=0).verdict == "fail"
    assert model.graph.sources[0].name.startswith("layer.linear_1 at test_export.py:")


def test_in_place_operators_change_no_tensor_of_the_caller(torch):
    norm, x, scale = torch.nn.BatchNorm1d(4), torch.randn(8, 4), torch.randn(4)
    original = x.clone()

    def reference(x, y):
        x[:, :2].mul_(scale[:2])
        return norm(x).relu_() + y

    model = jaxref.trace(reference, x, x)
    assert torch.equal(x, original)
    assert not norm.running_mean.any() and not norm.num_batches_tracked
    assert set(model.parameters) == {"norm.weight", "norm.bias", "scale"}
    assert jaxref.check(model, [x, -x], reference(x.clone(), -x)).passed


def test_gradients_agree_with_autograd(torch):
    embedding = torch.nn.Embedding(5, 4, padding_idx=1, scale_grad_by_freq=True)
    head = torch.nn.Linear(4, 5, bias=False)
    head.weight = embedding.weight
    tokens, x, dy = (
        torch.tensor([1, 3, 3]),
        torch.randn(3, 4, requires_grad=True),
        torch.randn(3, 5),
    )

    def reference(x, tokens):
        h = embedding(tokens) + x
        with torch.no_grad():
            h.clamp_(min=0)
            scale = h.abs().amax()
        return head(h * h.detach() / scale).softmax(-1)

    expected = torch.autograd.grad(reference(x, tokens), [x, embedding.weight], dy)
    backward = jaxref.trace(reference, x, tokens).vjp(["x", "embedding.weight"])
    assert jaxref.check(backward, [x, tokens, dy], list(expected)).passed
    faulty = [expected[0] * 2, expected[1]]
    assert jaxref.check(backward, [x, tokens, dy], faulty, budget=0).verdict == "fail"


def test_every_untraceable_call_is_listed_with_its_line(torch):
    def reference(x):
        x = torch.nn.functional.dropout(x, 0.5)
        x = x.lgamma()
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        return x[x > 0].sum()

    with pytest.raises(JaxrefError) as error:
        jaxref.trace(reference, torch.ones(3, 4))
    first_line = inspect.getsourcelines(reference)[1]
    causes = ["module.eval()", "aten.lgamma", "dropout_p=0.1", "fixed shape"]
    for offset, (line, cause) in enumerate(
        zip(str(error.value).splitlines()[1:], causes, strict=True), 1
    ):
        assert f"test_export.py:{first_line + offset}" in line and cause in line


def test_a_branch_on_values_is_an_error(torch):
    with pytest.raises(JaxrefError, match=r"test_export.py:\d+: control flow or a shape depends"):
        jaxref.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(3))


def test_mutating_a_detached_alias_is_an_error(torch):
    with pytest.raises(JaxrefError, match=r"mul_ at test_export.py:\d+ mutates the result of"):
        jaxref.trace(lambda x: x.detach()[1:].mul_(2) + x[1:], torch.ones(3))


def test_examples_need_no_values_and_no_cpu(torch):
    model = jaxref.trace(lambda x: x.softmax(-1), torch.empty(2, device="meta"))
    np.testing.assert_allclose(model.run([np.zeros(2, "float32")])["output"], [0.5, 0.5])


def test_a_module_from_inference_mode_is_traced(torch):
    with torch.inference_mode():
        module = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.ReLU(inplace=True))
        x = torch.randn(1, 2, 3)
        actual = module(x)
    assert jaxref.check(module, [x], actual).passed


def test_an_index_out_of_range_has_no_reference(torch):
    model = jaxref.trace(torch.nn.Embedding(3, 2), torch.tensor([0]))
    with pytest.raises(JaxrefError, match="index"):
        model.run([torch.tensor([-1])])


def test_different_weights_with_one_name_stay_separate(torch):
    class Layer(torch.nn.Linear):
        def forward(self, x, *, bias):
            return super().forward(x) + bias

    reference, x = functools.partial(Layer(4, 4), bias=torch.randn(4)), torch.randn(2, 4)
    actual = jaxref.trace(reference, x).run([x])["output"]
    np.testing.assert_allclose(actual, reference(x).detach(), atol=1e-6)


def test_a_scalar_tensor_scales_in_the_working_type(torch):
    def reference(x, scale):
        return x / scale, x * scale, scale * x, x / 65536.0, x.div(scale, rounding_mode="floor")

    inputs = [torch.tensor([-96.0, 2**-10]).half(), torch.tensor(65536.0)]
    actual = jaxref.trace(reference, *inputs).run(inputs)
    np.testing.assert_array_equal(list(actual.values()), torch.stack(reference(*inputs)))


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_a_trace_has_the_gradient_mode_and_requires_grad(torch, mode):
    def reference(x, y):
        flags = torch.is_grad_enabled(), x.requires_grad, (x + 1).requires_grad, y.requires_grad
        return x * sum(flag << index for index, flag in enumerate(flags))

    inputs = [torch.ones(2, requires_grad=True), torch.ones(2)]
    with getattr(torch, mode)():
        model, expected = jaxref.trace(reference, *inputs), reference(*inputs)
    np.testing.assert_array_equal(model.run(inputs)["output"], expected.detach())
    if mode != "enable_grad":
        with pytest.raises(JaxrefError, match="gradients disabled"):
            model.vjp()


def test_a_trace_has_the_strides_of_its_examples(torch):
    def reference(x):
        return x.contiguous().add_(1) + x.mul_(2)

    x = (torch.ones(2, 4, requires_grad=True) * 3)[:, :2]
    actual = jaxref.trace(reference, x).run([x])["output"]
    np.testing.assert_array_equal(actual, reference(x).detach())


@pytest.mark.parametrize("compute", [lambda x: x.round(), lambda x: x])
def test_vjp_rejects_a_custom_backward(torch, compute):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: compute(x))
        backward = staticmethod(lambda _context, dy: -dy)

    model = jaxref.trace(lambda x: Reverse.apply(x) * 2, torch.ones(2))
    with pytest.raises(JaxrefError, match=r"test_export.py:\d+ has a custom backward"):
        model.vjp()


def test_no_fake_tensor_stays_in_a_cache(torch):
    get_table, tables = functools.cache(lambda count: torch.arange(count)), {}

    def reference(x):
        return x.float() * get_table(len(x)) + tables.setdefault(len(x), torch.ones(len(x)))

    jaxref.trace(reference, torch.ones(3))
    assert reference(torch.ones(3)).tolist() == [1, 2, 3]


def test_the_norm_of_a_zero_row_has_the_gradient_of_autograd(torch):
    def reference(x):
        return torch.nn.functional.normalize(x, eps=0.5) + x.norm(dim=-1, keepdim=True)

    x, dy = torch.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True), torch.randn(2, 2)
    actual = jaxref.trace(reference, x).vjp().run([x, dy])["grad_x"]
    np.testing.assert_allclose(actual, torch.autograd.grad(reference(x), x, dy)[0], atol=1e-6)
