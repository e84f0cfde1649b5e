"""A valid call of each operator, and checks that it composes with JAX's transformations.

As a script, it checks the named operators on sharded operands. That needs a process of its own,
since the number of host devices is fixed when JAX starts.
"""

import inspect
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxref.ops.core.axis_mapping import CallSpec
from jaxref.ops.core.record import OPERATORS

from .operator_cases import CASES, F32, FLOATS, INT32
from .test_properties import (
    FULL_SEED,
    FUNCTIONS,
    assert_matches,
    bind_call,
    compute_expected,
    draw_call,
)

DEVICE_COUNT = 7


@dataclass
class Call:
    name: str
    dtype: np.dtype
    arguments: dict

    def __post_init__(self):
        self.function, self.arrays = bind_call(self.name, self.arguments)
        self.result = jax.eval_shape(self.function, *self.arrays)
        self.float_indices = [i for i, x in enumerate(self.arrays) if x.dtype in FLOATS]
        self.is_differentiable = bool(self.float_indices) and self.result.dtype in FLOATS

    def compute_gradient(self, *arrays):
        def compute_loss(*arrays):
            return self.function(*arrays).astype(F32).sum()

        return jax.grad(compute_loss, self.float_indices)(*arrays)

    def compute_tangent(self, *arrays):
        tangents = [
            jnp.ones_like(x) if x.dtype in FLOATS else np.zeros(x.shape, jax.dtypes.float0)
            for x in arrays
        ]
        return jax.jvp(self.function, arrays, tuple(tangents))[1]

    def find_batch_axes(self):
        """Return the batch axis of each array or None, and the result's axis if it is declared.

        Without an ``axis_mapping``, it is axis 0 wherever that matches the highest-rank array.
        """
        if record := OPERATORS.get(self.name):
            bound = record.bind((), self.arguments)
            splits = record.axis_mapping(CallSpec(bound, self.result.shape))
            for split in splits:
                if split.result_axis is not None and split.operand_axes:
                    axes = [
                        split.operand_axes.get(key)
                        for key in sorted(self.arguments)
                        for x in jax.tree.leaves(self.arguments[key])
                        if isinstance(x, np.ndarray)
                    ]
                    return axes, split.result_axis
        first = max(jax.tree.leaves([*self.arguments.values()]), key=np.ndim)
        is_batched = [x.size > 1 and len(x) == len(first) for x in self.arrays]
        return [0 if each else None for each in is_batched], None

    def assert_result(self, actual, label):
        expected = compute_expected(self.name, self.dtype, self.arguments)
        assert_matches(actual, expected, self.dtype, CASES[self.name].exact, label)


def list_dtypes(name):
    """Return float32 or else an integer type, and both for sums, whose code differs by type."""
    dtypes = CASES[name].dtypes
    preferred = [x for x in (F32, np.dtype("int8"), INT32) if x in dtypes][:2] or dtypes[:1]
    has_accumulator = "accumulator" in inspect.signature(FUNCTIONS[name]).parameters
    return preferred if FULL_SEED or has_accumulator else preferred[:1]


def make_call(name, dtype):
    """Draw a call without subnormals, which the caller's own jit flushes."""
    draws = (draw_call(name, dtype, index) for index in range(100))
    arguments = next(x for sampler, x in draws if not sampler.has_subnormals)
    if name == "positions":
        # A narrower type is rejected for a symbolic extent.
        arguments["dtype"] = INT32
    return Call(name, dtype, arguments)


def get_smallest_factor(extent):
    return next((n for n in range(2, DEVICE_COUNT + 1) if extent % n == 0), 1)


def make_partition_spec(axis):
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")


def get_batch_extent(call, axes):
    return next((x.shape[i] for x, i in zip(call.arrays, axes, strict=True) if i is not None), 1)


def check_sharded_values(call):
    """Compare results and gradients, sharded along the batch axis and along each last axis."""
    batch_axes = call.find_batch_axes()[0]
    largest = max(call.arrays, key=np.size)
    device_count = get_smallest_factor(largest.shape[-1])
    last_axes = [
        x.ndim - 1 if x.ndim and x.shape[-1] % device_count == 0 else None for x in call.arrays
    ]
    expected = jax.jit(call.compute_gradient)(*call.arrays) if call.is_differentiable else ()
    batch_factor = get_smallest_factor(get_batch_extent(call, batch_axes))
    for axes, size in ((batch_axes, batch_factor), (last_axes, device_count)):
        mesh = jax.make_mesh((size,), ("devices",), devices=jax.devices()[:size])
        arrays = [
            jax.device_put(x, NamedSharding(mesh, make_partition_spec(axis)))
            for x, axis in zip(call.arrays, axes, strict=True)
        ]
        label = f"{call.name} sharded along {axes}"
        # The eager call has no mesh in its context.
        call.assert_result(call.function(*arrays), label)
        if expected and axes is batch_axes:
            with jax.set_mesh(mesh):
                gradients = jax.jit(call.compute_gradient)(*arrays)
            for actual, reference in zip(gradients, expected, strict=True):
                np.testing.assert_allclose(actual, reference, 1e-4, 1e-4, err_msg=label)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    jax.config.update("jax_enable_x64", True)
    failures = []
    for name in sys.argv[1:]:
        for dtype in list_dtypes(name):
            try:
                check_sharded_values(make_call(name, dtype))
            except Exception as error:
                failures.append(f"{name}, {dtype}: {type(error).__name__}: {str(error)[:400]}")
    sys.exit("\n".join(failures) or None)
