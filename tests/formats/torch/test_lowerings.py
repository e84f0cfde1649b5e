"""Each lowering against PyTorch's eager result. One trace covers a group, since a trace is slow."""

import numpy as np
import pytest

import jaxref


def compute_elementwise(torch, x):
    functional, integers = torch.nn.functional, (x * 4).long()
    return {
        "alpha": torch.sub(x, x[0], alpha=3),
        "reflected": 2 / x + (1 - x) + 2**x,
        "truncation": integers,
        "saturation": ((x * 4).round() * 128).to(torch.float8_e4m3fn).double(),
        "floor_division": integers // 3,
        "true_division": (integers / 4).double(),
        "remainder": x % -0.75,
        "mixed_comparison": integers >= 0.5,
        "boolean_arithmetic": (x > 0) + (x < -1) * (x != 0),
        "clamp": x.clamp(max=0.5),
        "log10": x.abs().log10(),
        "selu": functional.selu(x),
        "celu": functional.celu(x, 0.5),
        "softplus": functional.softplus(x, 2, 1),
        "logsigmoid": functional.logsigmoid(x),
        "masked_fill": x.masked_fill(x > 0, -torch.inf),
        "variance": x.var((0, 2)),
        "argmax": x.max(1).indices,
        "sort": x.sort(2, descending=True).values,
        "norm": [x.norm(order, dim=-1) for order in (0, 1, 2, 3, -1, torch.inf)],
    }


def compute_indexing(torch, x):
    functional = torch.nn.functional
    rows, columns = torch.tensor([[1], [-2]]), torch.tensor([0, -1, 2])
    strided, masked, scattered = x.clone(), x.clone(), x.clone()
    strided[:, -1, ::2] *= 2
    masked[x[..., 0, 0] > 0] = 7
    scattered[:, rows, :, columns] = x[0, 0, :, 0]
    return {
        "adjacent": x[:, rows, columns],
        "separated": x[:, rows, :, columns],
        "strided": strided,
        "masked": masked,
        "scattered": scattered,
        "gather": x.gather(1, torch.ones(1, 3, 2, 2, dtype=torch.int64)),
        "index_add": x.index_add(1, torch.tensor([1, 1]), x[:, :2]),
        "unfold": x.unfold(2, 3, 2),
        "diagonal": x.diagonal(-1, 3, 1),
        "triu": x.triu(1),
        "roll": x.roll(2, -1),
        "chunk": x.chunk(2, -1)[1],
        "crop": functional.pad(x, (-1, 2, 1, -2), value=3),
        "reflect": functional.pad(x, (2, 1, 0, 3), "reflect"),
        "circular": functional.pad(x, (2, 1, 0, 3), "circular"),
    }


def compute_windows(torch, x):
    functional, weight = torch.nn.functional, x[:, :, :3, :2]
    resize = functional.interpolate
    return {
        "conv": functional.conv2d(x, weight[:, :2], x[0, 0, 0, :2], 2, (1, 0), groups=2),
        "transposed": functional.conv_transpose2d(x[:, :2], weight, None, 2, 1, 1, 2, (1, 2)),
        "max_pool": functional.max_pool2d(x, 2, 2, 1, 2, ceil_mode=True, return_indices=True),
        "avg_pool": functional.avg_pool2d(x[0], 3, 2, 1, ceil_mode=True),
        "divisor": functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        "adaptive_avg": functional.adaptive_avg_pool2d(x, (4, 3)),
        "adaptive_max": functional.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        "nearest": resize(x, scale_factor=1.7),
        "nearest_exact": resize(x, (4, 9), mode="nearest-exact"),
        "bilinear": resize(x, scale_factor=(0.6, 1.1), mode="bilinear"),
        "bicubic": resize(x, (4, 9), mode="bicubic", align_corners=True),
        "antialias": resize(x, (4, 3), mode="bicubic", antialias=True),
    }


def compute_layers(torch, x):
    functional, matrix, vector = torch.nn.functional, x[0, 0], x[0, 0, 0]
    attend, keys = functional.scaled_dot_product_attention, x[:, :2, 1:]
    indices, offsets = torch.tensor([1, 0, 5, 1, 2]), torch.tensor([0, 2, 2])
    return {
        "addmm": torch.addmm(vector, matrix.T, matrix, beta=2, alpha=3),
        "einsum": torch.einsum("bhqd,kd->bkq", x, matrix),
        "causal": attend(x, keys, keys, is_causal=True, enable_gqa=True),
        "masked": attend(x, matrix, matrix, matrix @ matrix.T > 0, scale=0.3),
        "layer_norm": functional.layer_norm(x, matrix.shape, matrix),
        "rms_norm": functional.rms_norm(x * 1e-8, vector.shape, vector),
        "group_norm": functional.group_norm(x, 2, vector[:4]),
        "instance_norm": functional.instance_norm(x),
        "renorm": functional.embedding(indices, matrix.clone(), max_norm=2.0),
        "mean_bag": functional.embedding_bag(indices, matrix, offsets, padding_idx=0),
        "max_bag": functional.embedding_bag(indices, matrix, offsets, mode="max"),
        "cross_entropy": functional.cross_entropy(matrix[:5], indices, ignore_index=0),
    }


@pytest.mark.parametrize(
    "compute", [compute_elementwise, compute_indexing, compute_windows, compute_layers]
)
def test_lowerings_give_the_values_of_eager_pytorch(peer, compute):
    torch = peer("torch")
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 4, 6, 7)))
    actual = jaxref.trace(lambda x: compute(torch, x), x).run([x])
    expected = torch.utils._pytree.tree_leaves(compute(torch, x))
    for (name, values), tensor in zip(actual.items(), expected, strict=True):
        np.testing.assert_allclose(values, tensor.numpy(), 1e-9, 1e-12, err_msg=name, strict=True)
