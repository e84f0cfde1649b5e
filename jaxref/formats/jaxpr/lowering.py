"""Traversing a jaxpr, and attributing each node to the user's source line."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.jaxpr.operator_calls import OPERATOR_CALL
from jaxref.formats.jaxpr.table import RULES, Constants, Equation, convert
from jaxref.graph import Graph
from jaxref.graph.builder import GraphBuilder
from jaxref.graph.structure import create_unique_name
from jaxref.passes.rewriting import remove_unused_nodes
from jaxref.tensors import TensorSpec

for _topic in ("control", "elementwise", "indexing", "shapes", "sums"):
    import_module(f"jaxref.formats.jaxpr.{_topic}")

# These affect only placement, speed or type promotion.
_IGNORED_PARAMETERS = frozenset(
    "accuracy indices_are_sorted out_sharding sharding unique_indices unroll weak_type".split()
)
_JAX_DIRECTORY = str(Path(jax.__file__).parent) + "/"
_LIBRARY_DIRECTORIES = (_JAX_DIRECTORY, str(Path(ops.__file__).parents[1]) + "/")
_WRAPPER_FILES = ("/contextlib.py", "/functools.py")


class Lowering:
    """Builds one graph from a jaxpr, and collects everything that cannot be lowered."""

    def __init__(self) -> None:
        self.has_custom_derivative = False
        self._builder = GraphBuilder(validating=True)
        self._constants = Constants(self._builder)
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._names: dict[str, tuple[Any, str]] = {}
        self._kind_counts: Counter[str] = Counter()
        self._problems: list[str] = []
        self._location, self._kind, self._is_in_library = "", "", False

    def build_graph(
        self, jaxpr: ClosedJaxpr, specs: Sequence[TensorSpec], outputs: Sequence[str], name: str
    ) -> Graph:
        """Return the graph with the inputs ``specs``, whose results are named ``outputs``."""
        builder = self._builder
        inputs = list(map(builder.add_input, specs))
        with builder.source("arguments", "convert_element_type"):
            # Unless 64-bit types are enabled, JAX narrows the arguments.
            narrowed = [convert(x, y.dtype) for x, y in zip(inputs, jaxpr.in_avals, strict=True)]
            results = self._lower_jaxpr(jaxpr, narrowed)
        if self._problems:
            lines = "".join(f"\n  {problem}" for problem in dict.fromkeys(self._problems))
            raise UnsupportedError(f"{name}: cannot be traced:{lines}")
        for index, output in enumerate(outputs):
            with builder.source(output, "identity"):
                is_computed = self._names.pop(results[index].key, None) is not None
                result = results[index] if is_computed else ops.identity(results[index])
                results[index] = builder.name(result, output)
        used_names = {*outputs, *(spec.name for spec in specs)}
        for symbol, label in self._names.values():
            used_names.add(label := create_unique_name(label, used_names))
            builder.name(symbol, label)
        return remove_unused_nodes(builder.finish(results, name=name, format="jaxref"))

    def _lower_jaxpr(self, jaxpr: ClosedJaxpr | Jaxpr, operands: Sequence[Any]) -> list[Any]:
        """Return the symbols of the results. None stands for a value of an unsupported type."""
        constants = list(map(self._add_constant, getattr(jaxpr, "consts", ())))
        body: Jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
        values = dict(zip([*body.constvars, *body.invars], [*constants, *operands], strict=True))

        def read_value(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self._add_constant(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return values[atom]

        for equation in _list_live_equations(body):
            results = self._lower_equation(equation, list(map(read_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, body.outvars))

    def _add_constant(self, array: Any) -> Any:
        """Return one symbol for every use of a closed-over array, as tied weights need."""
        if isinstance(array, jax.core.Tracer):
            raise JaxrefError("the function closes over a tracer; pass it as an argument")
        if not _is_supported_type(array):
            self._problems.append(f"{self._location or 'a constant'}: the type {array.dtype}")
            return None
        if not np.ndim(array):
            return self._constants.add_array(array)
        if id(array) not in self._arrays:
            label = f"constant_{len(self._arrays) + 1}"
            self._arrays[id(array)] = (
                array,
                self._builder.add_constant(np.array(array), label=label),
            )
        return self._arrays[id(array)][1]

    def _lower_equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        kind = _get_kind(equation)
        types: list[Any] = [x.aval for x in equation.outvars]
        if equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # The derivative of jax.nn.relu differs from that of its body only at the kink.
            self.has_custom_derivative |= not (kind == "relu" and _is_library_call(equation))
        # A 16-bit logistic is lowered in steps, but JAX differentiates it as y * (1 - y).
        self.has_custom_derivative |= kind == "logistic" and types[0].dtype.itemsize < 4
        with self._open_source(equation, kind) as name:
            try:
                results = self._apply_rule(equation, operands, types)
            except JaxrefError as error:
                self._problems.append(f"{self._location}: {self._kind}: {error}")
                return list(map(self._add_placeholder, types))
        for index, x in enumerate(results):
            is_new = x is not None and all(x is not operand for operand in operands)
            if name and is_new and self._builder.depends_on_input(x):
                self._names.setdefault(x.key, (x, name + f"_{index}" * (len(results) > 1)))
        return results

    def _apply_rule(self, equation: JaxprEqn, operands: list[Any], types: list[Any]) -> list[Any]:
        primitive = equation.primitive.name
        if primitive not in RULES:
            raise UnsupportedError(f"the primitive {primitive} has no core operator")
        if unsupported := [x for x in types if not _is_supported_type(x)]:
            raise UnsupportedError(f"the type {unsupported[0].str_short()} is not supported")
        if any(x is None for x in operands):
            return list(map(self._add_placeholder, types))
        context = Equation(
            primitive, types[0].shape, types[0].dtype, self._constants, self._lower_jaxpr
        )
        parameters = {x: y for x, y in equation.params.items() if x not in _IGNORED_PARAMETERS}
        try:
            inspect.signature(RULES[primitive]).bind(context, *operands, **parameters)
        except TypeError as error:
            raise UnsupportedError(f"the rule of {primitive} {error}") from None
        results = jax.tree.leaves(RULES[primitive](context, *operands, **parameters))
        expected, actual = ([(x.shape, x.dtype) for x in each] for each in (types, results))
        if actual != expected:
            raise UnsupportedError(f"the core operators give {actual}, but JAX gives {expected}")
        return results

    def _add_placeholder(self, aval: Any) -> Any:
        """Stand in for a result that has no lowering, so that later problems are found too."""
        if not _is_supported_type(aval):
            return None
        self._kind_counts["#placeholder"] += 1
        name = f"#placeholder_{self._kind_counts['#placeholder']}"
        return self._builder.add_input(TensorSpec(name, aval.shape, aval.dtype))

    @contextmanager
    def _open_source(self, equation: JaxprEqn, kind: str) -> Iterator[str | None]:
        """Yield the name of a new source operator, or None inside a function of JAX's own.

        JAX caches the jaxpr of such a function, so its equations have the first caller's line.
        """
        if self._is_in_library:
            yield None
            return
        outer_location, outer_kind = self._location, self._kind
        self._location = _find_location(equation) or outer_location
        self._is_in_library, self._kind = _is_library_call(equation), kind
        self._kind_counts[kind] += 1
        name = f"{kind}_{self._kind_counts[kind]}"
        try:
            with self._builder.source(f"{name} at {self._location}".removesuffix(" at "), kind):
                yield name
        finally:
            self._location, self._kind, self._is_in_library = outer_location, outer_kind, False


def _list_live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations that the results depend on, which leaves out debug prints."""
    live_ids, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _is_supported_type(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype) or hasattr(value, "inner_aval"):
        return False
    return dtype.kind != "c" and dtype != jax.dtypes.float0


def _get_called_function(equation: JaxprEqn) -> Any:
    """Return the debug information of the function that a jit or a custom derivative calls."""
    is_call = equation.primitive.name.startswith(("jit", "custom_jvp", "custom_vjp"))
    return next(jaxprs_in_params(equation.params)).debug_info if is_call else None


def _is_library_call(equation: JaxprEqn) -> bool:
    function = _get_called_function(equation)
    return function is not None and (function.func_filename or "").startswith(_JAX_DIRECTORY)


def _get_kind(equation: JaxprEqn) -> str:
    if equation.primitive is OPERATOR_CALL:
        return str(equation.params["call"].function.__name__)
    if _is_library_call(equation):
        return str(_get_called_function(equation).func_name).strip("_<>")
    return equation.primitive.name


def _find_location(equation: JaxprEqn) -> str | None:
    """Return ``file:line`` of the innermost frame of the user's code, or else of flax."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    callers = [
        frame
        for frame in takewhile(lambda x: x.function_name != "trace_jax_function", frames)
        if not frame.file_name.startswith(_LIBRARY_DIRECTORIES)
        and not frame.file_name.endswith(_WRAPPER_FILES)
    ]
    frame = min(callers, key=lambda x: "/flax/" in x.file_name, default=None)
    return frame and f"{Path(frame.file_name).name}:{frame.line_num}"
