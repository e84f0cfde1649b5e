"""``ops.rope`` against the formulation of the transformers library, written in PyTorch."""

import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops


def apply_rope(torch, x, offset):
    frequencies = 1.0 / 10000 ** (torch.arange(0, 24, 2).float() / 24)
    angles = ((torch.arange(x.shape[-2])[:, None] + offset) * frequencies).repeat(1, 1, 1, 2)
    rotated = torch.cat([-x[..., 12:], x[..., :12]], -1)
    return x * angles.cos().to(x.dtype) + rotated * angles.sin().to(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_passes_pytorch_and_fails_an_offset_that_is_off_by_one(peer, rng, dtype):
    torch = peer("torch")
    x = torch.tensor(rng.standard_normal((2, 3, 17, 24))).to(getattr(torch, dtype))
    offset = torch.tensor([0, 4000]).reshape(2, 1, 1, 1)
    model = jaxref.trace(lambda x, offset: ops.rope(x, offset), x, offset)
    assert jaxref.check(model, [x, offset], apply_rope(torch, x, offset)).passed
    shifted = apply_rope(torch, x, offset + 1)
    assert jaxref.check(model, [x, offset], shifted, budget=0).verdict == "fail"


def test_the_backward_model_of_rotate_pairs_passes_pytorch(peer, rng):
    torch = peer("torch")
    inputs = [rng.standard_normal(shape, np.float32) for shape in [(2, 5, 6), (5, 3), (5, 3)]]
    x, cos, sin = leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    dy = rng.standard_normal((2, 5, 6), np.float32)
    y = torch.view_as_real(torch.view_as_complex(x.reshape(2, 5, 3, 2)) * torch.complex(cos, sin))
    y.flatten(-2).backward(torch.from_numpy(dy))
    model = jaxref.trace(lambda *xs: ops.rotate_pairs(*xs, pairing="interleaved"), *inputs).vjp()
    assert jaxref.check(model, [*inputs, dy], [leaf.grad for leaf in leaves]).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_features": 3}, "cannot rotate 3 of 4"),
        ({"rotary_features": 6}, "cannot rotate 6 of 4"),
        ({"offset": 0.5}, "offset must be integers"),
        ({"offset": np.arange(2)}, r"broadcast to \[2, 1\]"),
        ({"base": 0}, "must be positive"),
        ({"pairing": "neox"}, "is not one of"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(JaxrefError, match=f"rope: .*{message}"):
        ops.rope(np.ones((2, 4), np.float32), **options)
