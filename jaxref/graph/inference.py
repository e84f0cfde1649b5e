"""Inferring results' shapes and types by abstract evaluation of the operator."""

import json

import jax
import numpy as np

from jaxref import cache
from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import translate_jax_errors
from jaxref.ops.core.record import Operator
from jaxref.ops.core.settings import isolate_settings

_RESULT_TYPES = cache.MemoryCache(4096)


def infer_result_types(
    operator: Operator, operands: Arguments, attributes: Arguments
) -> list[jax.ShapeDtypeStruct]:
    """Return the shape and type of each result. Operands need only ``shape`` and ``dtype``."""

    def trace_call() -> bytes:
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), dict(operands))
        with isolate_settings(), translate_jax_errors():
            results = jax.eval_shape(lambda x: operator.apply({**x, **attributes}), abstract)
        if not jax.tree.leaves(results):
            raise JaxrefError(f"{operator.name} returns no array")
        return json.dumps([(x.shape, x.dtype.name) for x in jax.tree.leaves(results)]).encode()

    def load_types() -> list[jax.ShapeDtypeStruct]:
        entry = cache.get_entry_path(key)
        stored = json.loads(
            trace_call() if entry is None else cache.read_or_compute(entry, trace_call)
        )
        return [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in stored]

    specs = jax.tree.map(lambda x: (x.shape, x.dtype), dict(operands))
    key = "shape", operator.name, specs, attributes
    return _RESULT_TYPES.get_or_compute(key, load_types)
