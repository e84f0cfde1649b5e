"""Whether a function applies the same Python operators to symbols as it does to JAX arrays.

A symbol is not a ``jax.Array``, so ``isinstance``, ``hasattr`` or ``jnp.isscalar`` may select
another branch for it. The calls on symbols are therefore replayed in JAX, and the jaxprs compared.
"""

import hashlib
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxref.formats.jaxpr.operator_calls import intercept_operator_calls, set_interceptor
from jaxref.formats.jaxpr.tracing import list_abstract_values
from jaxref.ops.core.settings import use_default_tracing
from jaxref.tensors import TensorSpec, is_float

_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "matmul": operator.matmul,
    "negate": operator.neg,
}


class SymbolRecording:
    """The operator calls that ``function`` makes on symbols. It returns its results by name."""

    def __init__(self, function: Callable[..., Mapping[str, Any]]) -> None:
        self._function = function
        self._inputs: Sequence[Any] = ()
        self._calls: list[tuple[str, Sequence[Any], Any]] = []
        self._results: Mapping[str, Any] = {}

    def call_function(self, *symbols: Any) -> Mapping[str, Any]:
        """Call the function on ``symbols``, and record its outermost operator calls."""
        with set_interceptor(self._record_call):
            self._inputs, self._results = symbols, self._function(*symbols)
        return self._results

    def has_only_python_operators(self) -> bool:
        """Tell whether every recorded call could come from ``+ - * / @``."""
        return all(name in _PYTHON_OPERATORS for name, _, _ in self._calls)

    def has_rounded_scalar(self) -> bool:
        """Tell whether JAX would round a scalar operand to a float type below 32 bits."""
        with np.errstate(over="ignore"):
            return any(
                float(np.asarray(float(x)).astype(result.dtype)) != x
                for _, operands, result in self._calls
                if is_float(result.dtype) and result.dtype.itemsize < 4
                for x in operands
                if isinstance(x, int | float)
            )

    @use_default_tracing()
    def matches_jax(self, specs: Sequence[TensorSpec], weak_inputs: Collection[str]) -> bool:
        """Tell whether the recorded Python operators are what the function computes in JAX."""
        numbers: dict[Hashable, int] = {}

        def number_results(function: Callable[..., Any], weak_names: Collection[str]) -> Any:
            def call_function(*tracers: Any) -> Any:
                # As under symbols, an expression of constants is evaluated instead of traced.
                with jax.ensure_compile_time_eval():
                    return function(*tracers)

            arguments = list_abstract_values(specs, weak_names)
            try:
                with intercept_operator_calls():
                    jaxpr, results = jax.make_jaxpr(call_function, return_shape=True)(*arguments)
            except Exception as error:
                # Symbols take operands that JAX rejects, such as closed-over PyTorch tensors.
                return type(error)
            return list(results), _number_outputs(jaxpr, numbers)

        expected = number_results(self._function, weak_inputs)
        return bool(number_results(self._replay_calls, ()) == expected)

    def _record_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with set_interceptor(None):
            result = function(*args, **kwargs)
        self._calls.append((function.__name__, args, result))
        return result

    def _replay_calls(self, *tracers: Any) -> dict[str, Any]:
        values = dict(zip(map(id, self._inputs), tracers, strict=True))
        for name, operands, result in self._calls:
            values[id(result)] = _PYTHON_OPERATORS[name](*(values.get(id(x), x) for x in operands))
        return {name: values[id(x)] for name, x in self._results.items()}


def _number_outputs(jaxpr: ClosedJaxpr, numbers: dict[Hashable, int]) -> list[int]:
    """Return the value number of each output. Equal expressions share an entry of ``numbers``."""

    def number_key(*key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    def number_array(value: Any, atom: Any) -> int:
        if not isinstance(atom.aval.dtype, np.dtype) or isinstance(value, jax.core.Tracer):
            return number_key(object())
        array = np.asarray(value, atom.aval.dtype)
        return number_key(array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())

    def number_atom(atom: Any) -> int:
        return number_array(atom.val, atom) if isinstance(atom, Literal) else values[atom]

    body: Any = jaxpr.jaxpr
    values = {x: number_key("input", index) for index, x in enumerate(body.invars)}
    values |= {x: number_array(y, x) for x, y in zip(body.constvars, jaxpr.consts, strict=True)}
    for equation in body.eqns:
        name, operands = equation.primitive.name, list(map(number_atom, equation.invars))
        # A symbol records `2 * x` as `x * 2`.
        operands = sorted(operands) if name in ("add", "mul", "and", "or") else operands
        parameters = str({x: y for x, y in equation.params.items() if x != "weak_type"})
        for index, x in enumerate(equation.outvars):
            is_copy = (
                name == "convert_element_type" and x.aval.dtype == equation.invars[0].aval.dtype
            )
            values[x] = operands[0] if is_copy else number_key(name, parameters, index, *operands)
    return list(map(number_atom, body.outvars))
