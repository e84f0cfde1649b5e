"""An ONNX file: its declared inputs, and one graph for each set of concrete input shapes."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.formats.base import ModelFile
from jaxref.formats.onnx import protos, schemas
from jaxref.formats.onnx.lowering import InputDependentShapeError, Lowering
from jaxref.formats.onnx.nodes import Inliner
from jaxref.graph import Graph
from jaxref.ops.core.validation import is_traced
from jaxref.tensors import TensorSpec, is_integer

# Default extents of unbound dimensions. An inner extent of 1 would give little test coverage.
_DEFAULT_LEADING_EXTENT, _DEFAULT_INNER_EXTENT = 1, 32
# An input up to this size may be static: the graph is specialized on its values.
_MAX_STATIC_INPUT_ELEMENTS = 16
_GRAPH_CACHE_SIZE = 16

# The name and shape of each input that is passed.
InputShapes = tuple[tuple[str, tuple[int, ...]], ...]
StaticInputs = tuple[tuple[str, bytes], ...]


class OnnxFile(ModelFile):
    """A model whose free dimensions are bound by its inputs, or by ``options``."""

    def __init__(self, path: Path, options: Mapping[str, str]) -> None:
        self.path: Path = path
        self.proto = protos.read_model_proto(path)
        """The user's model, for targets. jaxref writes no derived data back to it."""
        self._external_files = protos.list_external_files(self.proto, path)
        self.external_data = protos.load_external_data(self.proto, path)
        """The bytes of each initializer that ``proto`` stores in an external file."""
        graph, inliner = self.proto.graph, Inliner(self.proto)
        self._nodes, self.local_tensors = inliner.nodes, inliner.local_tensors
        schemas.reject_unsupported_operators([node.proto for node in self._nodes])
        if graph.sparse_initializer:
            raise UnsupportedError("sparse weights are not supported")
        for tensors in (graph.initializer, graph.input):
            for name, count in Counter(each.name for each in tensors).items():
                if count > 1:
                    raise JaxrefError(f"the tensor name {name!r} is used twice")
        self._inputs = {info.name: info for info in graph.input}
        self._weights = {
            each.name: protos.to_array(each, self.external_data.get(each.name))
            for each in graph.initializer
        }
        self._required_names = tuple(name for name in self._inputs if name not in self._weights)
        self._dtypes = {
            name: protos.get_declared_dtype(self._inputs[name]) for name in self._required_names
        }
        self._dtypes |= {name: self._weights[name].dtype for name in self.optional_input_names}
        self._declared_shapes = {
            name: protos.get_declared_shape(x) for name, x in self._inputs.items()
        }
        constant_nodes = (x.proto for x in self._nodes if x.proto.op_type == "Constant")
        self._stored_names = {*self._weights, *(x for node in constant_nodes for x in node.output)}
        self._option_extents = self._parse_extents(options)
        self._static_input_names: set[str] = set()
        self._get_cached_graph = functools.lru_cache(_GRAPH_CACHE_SIZE)(self._build_graph)
        if not self._get_free_extents():
            self._validate_fixed_graph()

    @functools.cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        """The graph for the default input shapes."""
        with add_error_context(self.path):
            shapes, free_extents = self._get_default_shapes(), self._get_free_extents()
            try:
                return self._get_cached_graph(shapes, ())
            except InputDependentShapeError as error:
                if not self._can_be_static(error.names, shapes):
                    raise
                raise JaxrefError(
                    f"shapes depend on the values of {sorted(error.names)}; pass the inputs"
                ) from None
            except JaxrefError as error:
                if free_extents and not isinstance(error, UnsupportedError):
                    error.args = (
                        f"{error} The free dimensions defaulted to {free_extents}; pass the inputs,"
                        " or their extents as options",
                    )
                raise

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._required_names

    @property
    def optional_input_names(self) -> tuple[str, ...]:
        return tuple(name for name in self._inputs if name in self._weights)

    def get_aliases(self) -> dict[str, str]:
        return {}

    def list_source_paths(self) -> list[Path]:
        return [self.path, *self._external_files]

    def is_computed(self, name: str) -> bool:
        return any(name in node.proto.output for node in self._nodes)

    def specialize_graph(self, inputs: Mapping[str, np.ndarray]) -> Graph:
        shapes = self._bind_shapes(inputs)
        with add_error_context(self.path):
            while True:
                static_inputs = tuple(
                    (name, self._serialize_static_input(name, inputs[name], shape))
                    for name, shape in shapes
                    if name in self._static_input_names
                )
                try:
                    return self._get_cached_graph(shapes, static_inputs)
                except InputDependentShapeError as error:
                    if not self._can_be_static(error.names, shapes):
                        raise
                    self._static_input_names |= error.names

    def list_batch_inputs(self) -> list[str]:
        leading = {name: (self._declared_shapes[name] or [0])[0] for name in self._required_names}
        return [
            x
            for x, dim in leading.items()
            if isinstance(dim, str) and dim not in self._option_extents
        ]

    def is_shape_independent(self, name: str) -> bool:
        return name in self._stored_names or not self._get_free_extents()

    def seeded_inputs(self, seed: int, samples: int | None) -> dict[str, np.ndarray]:
        """Fill an integer input with "mask" in its name like a padding mask: ones, then zeros."""
        inputs, generator = super().seeded_inputs(seed, samples), np.random.default_rng(seed)
        for name, values in inputs.items():
            if (
                "mask" in name.lower()
                and is_integer(values.dtype)
                and self.graph.tensors[name].rank
            ):
                *batch_shape, length = values.shape
                valid_lengths = generator.integers(
                    (length + 1) // 2, length, (*batch_shape, 1), endpoint=True
                )
                inputs[name] = (np.arange(length) < valid_lengths).astype(values.dtype)
        return inputs

    def read_tensors(self, path: Path, role: str) -> dict[str, np.ndarray] | None:
        if role != "input":
            prefix, tensor_names = "output", [info.name for info in self.proto.graph.output]
        elif path.is_dir() and len(list(path.glob("input_*.pb"))) == len(self._inputs):
            prefix, tensor_names = "input", list(self._inputs)
        else:
            prefix, tensor_names = "input", [*self._required_names, *self.optional_input_names]
        if path.is_dir():
            return protos.read_data_set(path, prefix, tensor_names) or None
        if path.suffix.lower() != ".pb":
            return None
        name, values = protos.read_pb(path)
        return {
            name
            if name in tensor_names or (role != "input" and self.is_computed(name))
            else "": values
        }

    def _validate_fixed_graph(self) -> None:
        """Build the graph of a fixed-shape model, so that errors are raised at load time."""
        shapes = self._get_default_shapes()
        try:
            self._get_cached_graph(shapes, ())
        except InputDependentShapeError as error:
            if not self._can_be_static(error.names, shapes):
                raise
            self._static_input_names |= error.names

    def _build_graph(self, shapes: InputShapes, static_inputs: StaticInputs) -> Graph:
        specs = {name: TensorSpec(name, shape, self._dtypes[name]) for name, shape in shapes}
        values = {
            name: np.frombuffer(data, specs[name].dtype).reshape(specs[name].shape)
            for name, data in static_inputs
        }
        weights = {name: x for name, x in self._weights.items() if name not in specs}
        lowering = Lowering(self.proto.graph, self._nodes, self.path)
        return lowering.build_graph(weights, list(specs.values()), values)

    def _parse_extents(self, options: Mapping[str, str]) -> dict[str, int]:
        names = {dim for shape in self._declared_shapes.values() for dim in shape or () if dim}
        dimension_names = sorted(dim for dim in names if isinstance(dim, str))
        for name, value in options.items():
            if name not in dimension_names:
                raise JaxrefError(
                    f"{name!r} is not one of the model's named dimensions, {dimension_names}"
                )
            if not str(value).strip().isdecimal():
                raise JaxrefError(
                    f"the dimension {name} must be a non-negative integer, got {value!r}"
                )
        return {name: int(value) for name, value in options.items()}

    def _get_free_extents(self) -> dict[str, int]:
        """Return the dimensions that neither the file nor an option fixes, with their defaults."""
        free_extents: dict[str, int] = {}
        for name in self._required_names:
            shape = self._declared_shapes[name]
            for axis, dim in enumerate([""] if shape is None else shape):
                if isinstance(dim, str) and dim not in self._option_extents:
                    free_extents.setdefault(
                        dim or f"{name}[{axis}]",
                        _DEFAULT_INNER_EXTENT if axis else _DEFAULT_LEADING_EXTENT,
                    )
        return free_extents

    def _get_default_shapes(self) -> InputShapes:
        extents, shapes = self._get_free_extents() | self._option_extents, []
        for name in self._required_names:
            if (declared := self._declared_shapes[name]) is None:
                raise JaxrefError(f"input {name!r} has no declared shape; pass the inputs")
            shape = tuple(
                dim if isinstance(dim, int) else extents[dim or f"{name}[{axis}]"]
                for axis, dim in enumerate(declared)
            )
            shapes.append((name, shape))
        return tuple(shapes)

    def _bind_shapes(self, inputs: Mapping[str, np.ndarray]) -> InputShapes:
        """Return each input's per-sample shape. The caller validates the fixed extents."""
        bound_extents = {
            name: (extent, "the options") for name, extent in self._option_extents.items()
        }
        shapes = []
        for name, declared in self._declared_shapes.items():
            if name not in inputs and name in self._weights:
                continue
            if name not in inputs:
                raise JaxrefError(
                    f"input {name!r} ({self._dtypes[name].name}{declared or ''}) is missing"
                )
            actual_shape = inputs[name].shape
            if declared is None:
                shapes.append((name, actual_shape))
                continue
            if len(actual_shape) - len(declared) not in (0, 1):
                raise JaxrefError(
                    f"input {name!r} has shape {list(actual_shape)}, but the model has {declared}"
                )
            pairs = list(
                zip(declared, actual_shape[len(actual_shape) - len(declared) :], strict=True)
            )
            for dim, extent in pairs:
                # Exporters write "?" for dimensions that are independent of one another.
                if isinstance(dim, str) and dim not in ("", "?"):
                    bound_extent, source = bound_extents.setdefault(
                        dim, (extent, f"input {name!r}")
                    )
                    if bound_extent != extent:
                        raise JaxrefError(
                            f"{dim} is {extent} in input {name!r}, but {bound_extent} in {source}"
                        )
            shape = tuple(dim if isinstance(dim, int) else extent for dim, extent in pairs)
            shapes.append((name, shape))
        return tuple(shapes)

    def _can_be_static(self, names: frozenset[str], shapes: InputShapes) -> bool:
        dimension_names = (shape for name, shape in shapes if name in names)
        return all(
            len(shape) <= 1 and sum(shape) <= _MAX_STATIC_INPUT_ELEMENTS
            for shape in dimension_names
        )

    def _serialize_static_input(
        self, name: str, values: np.ndarray, shape: tuple[int, ...]
    ) -> bytes:
        if is_traced(values):
            raise JaxrefError(f"input {name!r} determines a shape, so it cannot be traced")
        if values.shape != shape:
            raise JaxrefError(
                f"input {name!r} determines a shape, so all samples must share it: it has"
                f" shape {list(values.shape)}, but the model has {list(shape)}"
            )
        return values.astype(self._dtypes[name]).tobytes()
