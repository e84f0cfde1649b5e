"""Check flax blocks, plain JAX functions and a Pallas kernel against their traced references.

    python -m benchmarks.jax_coverage [flax] [functions] [pallas] [--dtype float32]

A block must pass on its own output, and fail on that of a faulty copy. It needs flax.
"""

import argparse
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import jaxref
from benchmarks.jax_functions import FUNCTIONS

DTYPES = ("float32", "bfloat16", "float16")
BACKWARD_BLOCKS = ("Dense", "Conv", "LayerNorm", "RMSNorm", "attention", "max_pool")


def list_flax_blocks(dtype):
    """Return by name the input's shape, a constructor, and the keywords that make it faulty."""
    from flax import linen as nn

    class Function(nn.Module):
        function: object
        options: dict

        def __call__(self, x):
            return self.function(x, **self.options)

    class Transformer(nn.Module):
        activation: object = nn.gelu

        @nn.compact
        def __call__(self, x):
            mask = nn.make_causal_mask(x[..., 0])
            attention = nn.MultiHeadDotProductAttention(2, dtype=dtype)
            x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
            hidden = self.activation(nn.Dense(32, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x)))
            return x + nn.Dense(16, dtype=dtype)(hidden)

    def attend_unscaled(query, key, value, **_options):
        return nn.dot_product_attention(query * query.shape[-1] ** 0.5, key, value)

    def make_pool(function):
        defaults = {"window_shape": (3, 3), "strides": (2, 2), "padding": "SAME"}
        return lambda **options: Function(function, defaults | options)

    def drop_last_term(a, b, *args, **kwargs):
        return jax.lax.dot_general(a.at[..., -1].set(0), b, *args, **kwargs)

    rows, image, typed = (2, 8, 16), (2, 8, 8, 8), partial(partial, dtype=dtype)
    return {
        "Dense": (rows, typed(nn.Dense, 24), {"dot_general": drop_last_term}),
        "Conv": (image, typed(nn.Conv, 8, (3, 3)), {"padding": "CIRCULAR"}),
        "depthwise Conv": (
            image,
            typed(nn.Conv, 8, (3, 3), 2, feature_group_count=8),
            {"padding": ((1, 0), (1, 0))},
        ),
        "ConvTranspose": (
            image,
            typed(nn.ConvTranspose, 8, (3, 3), (2, 2)),
            {"transpose_kernel": True},
        ),
        "LayerNorm": (rows, typed(nn.LayerNorm), {"epsilon": 0.05}),
        "RMSNorm": (rows, typed(nn.RMSNorm), {"epsilon": 0.05}),
        "GroupNorm": (image, typed(nn.GroupNorm, num_groups=2), {"num_groups": 4}),
        "InstanceNorm": (image, typed(nn.InstanceNorm), {"epsilon": 0.05}),
        "BatchNorm": (image, typed(nn.BatchNorm, True), {"epsilon": 0.05}),
        "attention": (
            rows,
            typed(nn.MultiHeadDotProductAttention, 2),
            {"attention_fn": attend_unscaled},
        ),
        "max_pool": (image, make_pool(nn.max_pool), {"padding": ((1, 0), (1, 0))}),
        "avg_pool": (image, make_pool(nn.avg_pool), {"count_include_pad": False}),
        "transformer": (rows, Transformer, {"activation": nn.silu}),
    }


def get_verdict(compute_report):
    """Return the verdict, or the error's first line."""
    try:
        return compute_report().verdict
    except jaxref.JaxrefError as error:
        return f"error: {str(error)[:200]}"


def check_flax_block(name, shape, create_block, fault, dtype, rng):
    """Yield a label, the expected verdict and the actual one for each check of one block."""

    def draw_like(x, scale=1.0):
        return jnp.asarray(scale * rng.standard_normal(x.shape), x.dtype)

    x, block = draw_like(jax.ShapeDtypeStruct(shape, dtype)), create_block()
    # Biases are initialized to 0 and scales to 1, which would hide faults.
    variables = jax.tree.map(
        lambda x: x + draw_like(x, 0.1), jax.jit(block.init)(jax.random.key(0), x)
    )
    reference = partial(block.apply, variables)
    faulty = jax.jit(partial(create_block(**fault).apply, variables))
    outputs = [("eager", "pass", reference(x)), ("jit", "pass", jax.jit(reference)(x))]
    for label, expected, actual in [
        *outputs,
        ("fault", "fail", faulty(x).astype(outputs[0][2].dtype)),
    ]:
        yield label, expected, get_verdict(partial(jaxref.check, reference, [x], actual, budget=0))
    if name not in BACKWARD_BLOCKS:
        return
    dy = draw_like(outputs[0][2])
    try:
        backward = jaxref.trace(reference, x).vjp()
    except jaxref.JaxrefError as error:
        yield "backward", "pass", f"error: {error}"
        return
    for label, expected, function in (
        ("backward", "pass", reference),
        ("backward fault", "fail", faulty),
    ):
        gradient = jax.jit(lambda x, dy, function=function: jax.vjp(function, x)[1](dy))(x, dy)
        yield (
            label,
            expected,
            get_verdict(partial(jaxref.check, backward, [x, dy], gradient, budget=0)),
        )


def check_flax(dtype, rng):
    for name, case in list_flax_blocks(dtype).items():
        for result in check_flax_block(name, *case, dtype, rng):
            yield name, *result


def check_functions(dtype, rng):
    inputs = [jnp.asarray(rng.standard_normal(shape), dtype) for shape in ((4, 6), (6, 6))]
    for name, function in FUNCTIONS.items():
        try:
            actual = jax.jit(function)(*inputs)
        except ValueError as error:
            # XLA's CPU backend rejects the float16 algorithm of jax.nn.dot_product_attention.
            print(f"{name}, {dtype}: skipped, since JAX cannot compile it: {error}")
            continue
        yield (
            name,
            "jit",
            "pass",
            get_verdict(partial(jaxref.check, function, inputs, actual, budget=0)),
        )


def attend(q, k, v):
    scores = jnp.einsum("qd,kd->qk", q, k, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    return (jax.nn.softmax(scores) @ v).astype(q.dtype)


def attend_in_blocks(q_ref, k_ref, v_ref, output_ref, *, rescales):
    """A Pallas kernel with an online softmax. The faulty one does not rescale its running sum."""
    q = q_ref[...].astype(jnp.float32) / q_ref.shape[-1] ** 0.5
    maximum, total, weighted = jnp.full((len(q), 1), -jnp.inf), 0.0, 0.0
    for start in range(0, k_ref.shape[0], 16):
        scores = q @ k_ref[start : start + 16].T
        new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
        weights, correction = jnp.exp(scores - new_maximum), jnp.exp(maximum - new_maximum)
        total = total * (correction if rescales else 1) + weights.sum(-1, keepdims=True)
        weighted, maximum = weighted * correction + weights @ v_ref[start : start + 16], new_maximum
    output_ref[...] = (weighted / total).astype(output_ref.dtype)


def check_pallas(dtype, rng):
    inputs = list(jnp.asarray(rng.standard_normal((3, 64, 32)), dtype))
    tile, whole = pl.BlockSpec((16, 32), lambda i: (i, 0)), pl.BlockSpec((64, 32), lambda _: (0, 0))
    for label, expected in ("kernel", "pass"), ("fault", "fail"):
        actual = pl.pallas_call(
            partial(attend_in_blocks, rescales=expected == "pass"),
            jax.ShapeDtypeStruct((64, 32), dtype),
            grid=(4,),
            in_specs=[tile, whole, whole],
            out_specs=tile,
            interpret=True,
        )(*inputs)
        verdict = get_verdict(partial(jaxref.check, attend, inputs, actual, budget=0))
        yield "attention", label, expected, verdict


SUITES = {"flax": check_flax, "functions": check_functions, "pallas": check_pallas}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    totals, matches = Counter(), Counter()
    for suite in options.suites or SUITES:
        for dtype in options.dtype or DTYPES:
            results = SUITES[suite](jnp.dtype(dtype), np.random.default_rng(options.seed))
            for name, label, expected, verdict in results:
                totals[suite, label, expected] += 1
                matches[suite, label, expected] += verdict == expected
                if verdict != expected:
                    print(f"{name}, {dtype}, {label}: {verdict}, expected {expected}", flush=True)
    for key, total in totals.items():
        print("{}, {}: {count} of {total} {}".format(*key, count=matches[key], total=total))


if __name__ == "__main__":
    main()
