"""Functions of jax.numpy, jax.nn and lax, each of one ``[4, 6]`` and one ``[6, 6]`` float array."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from jaxref import ops

INDICES = np.array([3, 0, -1, 9, 3])


def as_image(x):
    return x.reshape(2, 3, -1, 2)


def convolve(x, w, **options):
    kernel = w.reshape(-1)[:16].reshape(2, 2, -1, 2 * options.get("feature_group_count", 1))
    options = {"window_strides": (1, 1), "padding": "SAME"} | options
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(as_image(x), kernel, dimension_numbers=numbers, **options)


def run_recurrence(x, w, reverse=False):
    def run_step(state, row):
        return jnp.tanh(state @ w / 4 + row), state

    return lax.scan(run_step, x[0], x, reverse=reverse)


def attend(x, w, **options):
    q, k, v = x.reshape(1, 4, 2, 3), w[:4, :3].reshape(1, 4, 1, 3), w[:4, 3:].reshape(1, 4, 1, 3)
    return nn.dot_product_attention(q, k, v, **options)


FUNCTIONS = {
    "transpose and power": lambda x, w: (x.T**2).reshape(3, 8)[1:, ::2] - x[-1, 0] ** 3,
    "einsum": lambda x, w: jnp.einsum("abk,kbn->nab", x.reshape(4, 2, 3), w.reshape(3, 2, 6)),
    "einsum with two sums": lambda x, w: jnp.einsum(
        "abk,kbn->an", x.reshape(4, 2, 3), w.reshape(3, 2, 6)
    ),
    "vector products": lambda x, w: (w @ x[0], x[1] @ w, x[0] @ x[1], jnp.outer(x[0], x[:, 0])),
    "float32 product": lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.float32),
    "integer product": lambda x, w: (x > 0).astype("int8") * 100 @ (w > 0).astype("int8"),
    "indexing": lambda x, w: (x[INDICES], x[:, INDICES], x[INDICES, INDICES[::-1]], x[::-1, None]),
    "take with fill": lambda x, w: jnp.take(w, INDICES, axis=1),
    "take along axis": lambda x, w: jnp.take_along_axis(x, (w[:4, :3] > 0) * 5, axis=1),
    "windowed gather": lambda x, w: jax.vmap(lambda i: lax.dynamic_slice(w, (i, 1), (2, 3)))(
        INDICES
    ),
    "scatter": lambda x, w: (w.at[INDICES[:2]].set(x[:2]), w.at[1:3, 2:].set(x[:2, :4])),
    "scatter add": lambda x, w: (x.at[:, INDICES].add(w[:4, :5]), x.at[INDICES, 1].max(w[0, :5])),
    "segment sum": lambda x, w: jax.ops.segment_sum(x, jnp.array([1, 0, 1, 7]), 3),
    "dynamic slice": lambda x, w: lax.dynamic_slice(w, (jnp.argmax(x[0]), 1), (3, 2)),
    "dynamic update": lambda x, w: lax.dynamic_update_slice(w, x[:2, :3], (jnp.argmin(x[0]), 2)),
    "pad": lambda x, w: (lax.pad(x, w[0, 0], [(1, -1, 1), (-2, 2, 0)]), jnp.pad(x, 2, "reflect")),
    "split and stack": lambda x, w: (jnp.stack(jnp.split(x, 2, 1), 1), jnp.unstack(x)[2]),
    "tile and roll": lambda x, w: (jnp.tile(x, (2, 1)), jnp.roll(x, 2, 1), jnp.repeat(x, 2, 0)),
    "triangle": lambda x, w: (
        jnp.tril(w),
        jnp.diagonal(w),
        jnp.trace(w),
        jnp.eye(6, dtype=w.dtype) * w,
    ),
    "convolution": lambda x, w: convolve(x, w[:3].T, feature_group_count=2),
    "dilated convolution": lambda x, w: lax.conv_general_dilated(
        x.reshape(1, 2, 12), w.reshape(6, 2, 3), (2,), [(-1, 3)], (2,), (2,)
    ),
    "max pool": lambda x, w: lax.reduce_window(
        as_image(w), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 1, 1), "SAME"
    ),
    "window sum and minimum": lambda x, w: (
        lax.reduce_window(w, 0.0, lax.add, (3, 2), (2, 1), [(1, 1), (0, 2)], (1, 2), (1, 2)),
        lax.reduce_window(w, jnp.inf, lax.min, (2, 2), (1, 2), "SAME"),
    ),
    "cumulative": lambda x, w: (
        x.cumsum(1),
        lax.cumsum(x, 0, True),
        lax.cummax(x, 1),
        x.cumprod(0),
    ),
    "sort": lambda x, w: (jnp.sort(x), jnp.argsort(x, 0), jnp.argsort(x, descending=True)),
    "top k": lambda x, w: (lax.top_k(x, 2), x.argmax(0)),
    "reductions": lambda x, w: (x.sum(), x.mean(0), x.std(1), x.prod(0), x.min(1), (x > 1).any(0)),
    "scan": run_recurrence,
    "reverse scan": lambda x, w: run_recurrence(x, w, reverse=True),
    "fori loop": lambda x, w: lax.fori_loop(0, 3, lambda i, y: y + w[i], x),
    "cond": lambda x, w: lax.cond(x[0, 0] > 9, lambda y: jnp.sqrt(y), jnp.cos, x),
    "switch": lambda x, w: lax.switch(jnp.argmax(x[0, :3]), [jnp.sin, jnp.exp, jnp.abs], w),
    "jit and remat": lambda x, w: jax.checkpoint(jax.jit(lambda y: jnp.sin(y) @ w))(x),
    "gradient": lambda x, w: jax.grad(lambda w: jnp.tanh(x @ w).sum())(w),
    "activations": lambda x, w: [
        function(x) for function in (nn.relu, nn.silu, nn.gelu, nn.elu, nn.leaky_relu, nn.softplus)
    ],
    "more activations": lambda x, w: [
        *(function(x) for function in (nn.mish, nn.hard_swish, nn.log_sigmoid, nn.glu, nn.selu)),
        nn.gelu(x, approximate=False),
    ],
    "rounding": lambda x, w: (jnp.round(x), x // 0.75, x % 0.75, x.astype("int32"), x.clip(-1, 1)),
    "powers": lambda x, w: (abs(x) ** 0.3, x**-2, x**5, 2.0**x, jnp.exp2(x), jnp.log2(abs(x))),
    "softmax": lambda x, w: (nn.softmax(x @ w), nn.log_softmax(x, 0)),
    "masked softmax": lambda x, w: nn.softmax(w, where=np.tri(6, dtype=bool)),
    "logsumexp": lambda x, w: nn.logsumexp(x, 1),
    "standardize": lambda x, w: nn.standardize(x),
    "one hot": lambda x, w: nn.one_hot(INDICES, 6, dtype=w.dtype) @ w,
    "attention": lambda x, w: attend(x, w, is_causal=True),
    "resize": lambda x, w: jax.image.resize(x, (6, 9), "linear"),
    "with jaxref.ops": lambda x, w: ops.layer_norm(ops.matmul(x, w.T)[:, 1:], w[0, 1:]) ** 2,
    "vmap of jaxref.ops": lambda x, w: jax.vmap(lambda row: ops.softmax(row, axis=0), 1)(x),
}
