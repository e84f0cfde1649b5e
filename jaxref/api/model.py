"""``Model``: a loaded or traced graph, and the programs compiled from it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from jaxref.api.derived_file import DerivedFile
from jaxref.api.files.run_directory import INPUT_DIRECTORY, get_file_names, stage_run
from jaxref.api.streams import is_stream, map_items, validate_item_length
from jaxref.api.tracing import TracedFile, trace_function
from jaxref.cache import make_key
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats import read_model
from jaxref.formats.base import ModelFile
from jaxref.graph import Graph
from jaxref.ops.core.plugins import load_plugins
from jaxref.ops.core.validation import is_traced
from jaxref.passes.differentiation import build_backward_graph
from jaxref.passes.parameters import hold_weights_as_float, lift_parameters, list_parameters
from jaxref.passes.profile import Profile
from jaxref.runtime.batch import Batch
from jaxref.runtime.devices import keep_on_device
from jaxref.runtime.function import as_function, name_arguments
from jaxref.runtime.rows import RowSplitter, limit_chunk_length
from jaxref.runtime.runner import Progress, Runner
from jaxref.runtime.workload import Workload, analyze_workload
from jaxref.tensors import TensorSpec
from jaxref.tensors.arrays import as_array
from jaxref.tensors.io.files import create_npy, write_npy_files

T = TypeVar("T")

# The chunks of a stream are fitted to its first batch, but a shorter one would save little.
_MIN_STREAM_CHUNK_LENGTH = 32

Tensors: TypeAlias = Any
"""Arrays by name, a sequence of them in the model's order, or one array if only one is expected."""


class Model:
    """A graph that can be run, differentiated and checked against."""

    def __init__(self, file: ModelFile, profile: Profile | None = None) -> None:
        load_plugins()
        self.file, self.profile = file, profile
        self.forward_profile: Profile | None = None
        """For a backward model, the profile that is already part of its graph."""
        self._programs: dict[Hashable, Any] = {}

    @property
    def graph(self) -> Graph:
        """The graph of core operators."""
        return self._apply_profile(self.file.graph)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs, in order."""
        return tuple(self.graph.tensors[name] for name in self.graph.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs, in order."""
        return tuple(self.graph.tensors[name] for name in self.graph.outputs)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """A pure function of one sample's inputs, for ``jax.jit``, ``jax.vmap`` and ``jax.grad``.

        It returns the output, or a tuple of several. Gradients pass straight through quantized
        paths. Called on arrays it validates them and keeps subnormals, as ``run`` does; under
        a transformation it does neither. Its arguments bind named dimensions.
        """

        def function(*inputs: Any, **named_inputs: Any) -> Any:
            return self.apply({}, *inputs, **named_inputs)

        return function

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The weights by name, as read-only float arrays.

        A quantized weight is its quantized values in float32, which ``apply`` rounds again.
        """
        names = list(filter(self.file.is_shape_independent, list_parameters(self.graph)))
        constants = hold_weights_as_float(self.graph, names).constants
        return {x: np.broadcast_to(constants[x], constants[x].shape) for x in names}

    def apply(
        self,
        parameters: Mapping[str, Any],
        /,
        *inputs: Any,
        intermediates: bool | Iterable[str] = False,
        **named_inputs: Any,
    ) -> Any:
        """Call ``function`` with other values for all or some ``parameters``.

        A key may also be a real-valued attribute, such as ``"layer_norm_1.epsilon"``. With all or
        the named ``intermediates``, it returns a dict of them and the outputs, as ``run`` does.
        """
        if not isinstance(parameters, Mapping):
            raise JaxrefError(f"parameters must be a dict by name, not {type(parameters).__name__}")
        graph, names = self._bind_arguments(inputs, named_inputs), tuple(parameters)
        output_names = _list_result_names(graph, intermediates)
        function = self.get_or_compute(
            (graph, "apply", names, output_names),
            lambda: as_function(replace(lift_parameters(graph, names), outputs=output_names)),
        )
        results = function(*inputs, **named_inputs, **parameters)
        if intermediates is False:
            return results
        return dict(zip(output_names, results if output_names[1:] else [results], strict=True))

    @cached_property
    def row_splitter(self) -> RowSplitter:
        """Finds the graph that runs each row of a symbolic batch axis as a sample."""
        return RowSplitter(self.specialize_graph, self.file.list_batch_inputs())

    @cached_property
    def workload(self) -> Workload:
        """The graph as XLA compiles it: its units, tensors, FLOPs and memory."""
        return analyze_workload(self.graph)

    def with_profile(self, profile: Profile | str | PathLike[str]) -> "Model":
        """Return this model under ``profile``: a ``Profile``, its path or a name such as "h100"."""
        if isinstance(profile, Profile):
            return Model(self.file, profile)
        loaded = Profile.load(profile)
        return self.get_or_compute(make_key(vars(loaded)), lambda: Model(self.file, loaded))

    def vjp(self, wrt: Sequence[str] | None = None) -> "Model":
        """Return the backward model, for checking backward kernels.

        It takes the inputs and then ``grad_NAME`` for each float output, and returns
        ``grad_NAME`` for each float input, or for the inputs, ``parameters`` and intermediates
        named in ``wrt``.
        """
        if self.profile is not None and self.profile.get_hardware() is not None:
            # The hardware computes the backward model too, so ``check`` needs the profile.
            return Model(self.file).vjp(wrt).with_profile(self.profile)
        wrt = [wrt] if isinstance(wrt, str) else wrt
        file = self.file
        if isinstance(file, TracedFile) and file.trace_backward is not None:
            if self.profile is not None:
                raise UnsupportedError("vjp cannot apply a profile to a custom derivative")
            return Model(ModelFile(file.trace_backward(wrt)))
        file = file.build_differentiable_file() if isinstance(file, TracedFile) else file
        differentiate = partial(build_backward_graph, wrt=wrt)
        model = Model(DerivedFile(file, lambda x: differentiate(self._apply_profile(x))))
        model.forward_profile = self.profile or self.forward_profile
        return model

    def seeded_inputs(self, seed: int = 0, samples: int | None = None) -> dict[str, np.ndarray]:
        """Return random valid inputs for the graph: one sample, or a batch of ``samples``."""
        return self.file.seeded_inputs(seed, samples)

    def run(
        self,
        inputs: Tensors = None,
        *,
        precise: bool = False,
        intermediates: bool | Iterable[str] = False,
        progress: Progress | None = None,
    ) -> Any:
        """Compute the outputs, and all or the named ``intermediates``, as a dict of arrays.

        An input with one extra leading axis is a batch, and the results then have that axis too.
        For an iterable of batches, such as a DataLoader, it lazily yields a dict for each.
        ``precise`` returns the float64 reference instead of rounding to the declared types.
        """
        if not is_stream(inputs):
            return self._run_batch(inputs, precise, intermediates, progress)
        names = intermediates if isinstance(intermediates, bool | str) else list(intermediates)
        stream_runners: dict[Graph, Runner] = {}

        def run_item(item: Tensors) -> dict[str, np.ndarray]:
            validate_item_length(item, self.file.input_names)
            return self._run_batch(item, precise, names, progress, stream_runners)

        return map_items(run_item, inputs, "inputs")

    def run_to_folder(
        self,
        folder: str | PathLike[str],
        inputs: Tensors = None,
        *,
        precise: bool = False,
        intermediates: bool | Iterable[str] = False,
        save_inputs: bool = False,
        progress: Progress | None = None,
        force: bool = False,
        protected: Iterable[Path] = (),
    ) -> list[TensorSpec]:
        """``run``, streaming each result to ``folder/NAME.npy``. Nothing is left if it fails.

        ``force`` overwrites files that jaxref did not write, except the model and ``protected``.
        """
        graph, batch = self.bind(inputs)
        runner = self._get_runner(graph, _list_result_names(graph, intermediates), precise)
        specs = runner.get_result_specs(batch)
        names = get_file_names(runner.output_names, ".npy")
        names += get_file_names(batch.arrays if save_inputs else (), ".npy", INPUT_DIRECTORY)
        protected = [*protected, *self.file.list_source_paths()]
        with stage_run(
            Path(folder), runner.graph, batch, names, force, protected
        ) as staging_directory:
            files = {
                spec.name: create_npy(staging_directory, self._get_storage_spec(spec))
                for spec in specs
            }
            runner.write_results(files, batch, progress, self.file.encode_tensor)
            if save_inputs:
                write_npy_files(staging_directory / INPUT_DIRECTORY, batch.arrays)
        return specs

    def bind(self, inputs: Tensors) -> tuple[Graph, Batch]:
        """Validate ``inputs``, and return the graph specialized for them and their batch."""
        graph, input_values = self.resolve_inputs(inputs)
        specs = (graph.tensors[name] for name in graph.inputs)
        return graph, Batch().add_tensors(specs, input_values, "input")

    def resolve_inputs(self, inputs: Tensors) -> tuple[Graph, dict[str, Any]]:
        """Return the graph specialized for ``inputs``, which may be tracers, and them by name."""
        if inputs is None:
            inputs = self.file.read_stored_inputs() or {}
        if is_stream(inputs):
            raise JaxrefError(
                f"expected arrays, got {type(inputs).__name__}; only `check`, `assert_conforms` and"
                " `Model.run` take an iterable of batches"
            )
        valid_names = (*self.file.input_names, *self.file.optional_input_names)
        input_values = self.map_tensors_to_names(
            inputs, self.file.input_names, valid_names, "input"
        )
        arrays: dict[str, Any] = {
            name: x if isinstance(x, Tracer) else as_array(x, name)
            for name, x in input_values.items()
        }
        return self.specialize_graph(arrays), input_values

    def specialize_graph(self, arrays: Mapping[str, Any]) -> Graph:
        """Return the graph whose named dimensions have the extents of the input ``arrays``."""
        return self._apply_profile(self.file.specialize_graph(arrays))

    def map_tensors_to_names(
        self, tensors: Tensors, order: Sequence[str], valid_names: Sequence[str], role: str
    ) -> dict[str, Any]:
        """Return ``tensors`` keyed by ``valid_names``. Unnamed tensors are named by ``order``."""
        if isinstance(self.file, TracedFile):
            tensors = self.file.flatten_tensors(tensors, role)
        if not isinstance(tensors, Mapping):
            is_array_sequence = isinstance(tensors, tuple | list) and all(
                hasattr(x, "dtype") for x in tensors
            )
            if len(order) == 1 and not (is_array_sequence and len(tensors) == 1):
                tensors = [tensors]
            if not isinstance(tensors, tuple | list) or len(tensors) != len(order):
                raise JaxrefError(f"expected an array for each {role} of {list(order)}")
            tensors = dict(zip(order, tensors, strict=True))
        canonical = {name: name for name in valid_names}
        aliases = {
            alias: name for alias, name in self.file.get_aliases().items() if name in canonical
        }
        aliases |= canonical
        named_tensors = {}
        for name, value in tensors.items():
            # One archive may hold both the inputs and the computed tensors.
            if role == "input" and str(name) not in aliases and self.file.is_computed(str(name)):
                continue
            canonical_name = _resolve_name(str(name), aliases, role)
            if canonical_name in named_tensors:
                raise JaxrefError(f"{role} {canonical_name!r} is given twice")
            named_tensors[canonical_name] = (
                self.file.decode_tensor(canonical_name, value)
                if isinstance(value, np.ndarray)
                else keep_on_device(value)
            )
        return named_tensors

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return what ``compute_value`` compiles from this model, once for each ``key``."""
        if key not in self._programs:
            self._programs[key] = compute_value()
        return self._programs[key]

    def _apply_profile(self, graph: Graph) -> Graph:
        profile = self.profile
        return (
            graph
            if profile is None
            else self.get_or_compute(graph, lambda: profile.apply_to(graph))
        )

    def _get_storage_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return ``spec`` with the format's storage dtype, for ``create_npy``."""
        storage_dtype = self.file.encode_tensor(np.empty(0, spec.dtype)).dtype
        return spec if storage_dtype.kind == "V" else replace(spec, dtype=storage_dtype)

    def _bind_arguments(self, inputs: Sequence[Any], named_inputs: Mapping[str, Any]) -> Graph:
        """Return the graph for the arguments of ``function``, which may be tracers."""
        path = self.file.path
        name = self.file.graph.name if path is None else path.stem
        values = name_arguments(name, self.file.input_names, inputs, named_inputs)
        return self.specialize_graph(
            {x: _convert_argument(value, x) for x, value in values.items()}
        )

    def _run_batch(
        self,
        inputs: Tensors,
        precise: bool,
        intermediates: bool | Iterable[str],
        progress: Progress | None,
        stream_runners: dict[Graph, Runner] | None = None,
    ) -> dict[str, np.ndarray]:
        """Run one batch. ``stream_runners`` has the runners of a stream's earlier batches."""
        graph, batch = self.bind(inputs)
        names, is_item = _list_result_names(graph, intermediates), stream_runners is not None
        # Rows need no new program for a new length, but a whole tensor runs faster.
        found = self.row_splitter.find_split(graph, batch, expects_more=True) if is_item else None
        split, row_count = found or (None, 0)
        # Each row would repeat a result that has no batch axis.
        if split is not None and not split.axes.keys() >= set(names):
            split = None
        if split is not None:
            graph, batch = split.graph, split.split_batch(batch, row_count)
        runner = None if stream_runners is None else stream_runners.get(graph)
        if runner is None:
            sized = self.row_splitter.limit_padding(graph, row_count, precise) if split else graph
            if is_item and (sized, names, precise) not in self._programs:
                length = max(len(batch), _MIN_STREAM_CHUNK_LENGTH)
                limited = limit_chunk_length(sized, length, precise)
                sized = self.get_or_compute(
                    (sized, "chunk", limited.max_chunk_length), lambda: limited
                )
            runner = self._get_runner(sized, names, precise)
            if stream_runners is not None:
                stream_runners[graph] = runner
        results = runner.compute_results(batch, progress)
        return (
            {name: split.merge_rows(name, x) for name, x in results.items()} if split else results
        )

    def _get_runner(self, graph: Graph, output_names: tuple[str, ...], precise: bool) -> Runner:
        key = graph, output_names, precise
        return self.get_or_compute(key, lambda: Runner(graph, output_names, precise))

    def _repr_html_(self) -> str:
        from jaxref.viz.page import render_graph_html

        return render_graph_html(self.graph)

    def __repr__(self) -> str:
        def format_specs(specs: Iterable[TensorSpec]) -> str:
            return ", ".join(f"{spec.name}: {spec}" for spec in specs)

        inputs, outputs = format_specs(self.inputs), format_specs(self.outputs)
        return f"<Model {self.graph.name}: ({inputs}) -> ({outputs})>"


def load(path: str | PathLike[str], /, **options: str) -> Model:
    """Read a model file. The format is detected from the content, and receives ``options``."""
    return Model(read_model(Path(path), options))


def trace(function: Callable[..., Any], *examples: Any) -> Model:
    """Record a function of JAX, ``jaxref.ops`` or PyTorch, for arguments like ``examples``.

    An example is an array, a ``TensorSpec``, or a tuple, list or dict of them. Any other value,
    such as a Python number, is fixed. Inputs are named after the parameters. The result is named
    ``output``; return a tuple for ``output_0``, ``output_1``, or a dict to choose names.

    >>> from jaxref import ops
    >>> trace(lambda x: ops.relu(x), np.zeros(3, "float32"))
    <Model <lambda>: (x: float32[3]) -> (output: float32[3])>
    """
    return Model(trace_function(function, examples))


def _convert_argument(value: Any, name: str) -> Any:
    """Return ``value`` as an array, without reading a JAX array or a tracer."""
    if isinstance(value, jax.Array):
        if any(map(jax.export.is_symbolic_dim, value.shape)):
            raise JaxrefError(
                f"input {name!r} has the symbolic shape {list(value.shape)}; a model"
                " needs constant extents"
            )
        return value
    return jax.numpy.asarray(value) if is_traced(value) else as_array(value, name)


def _list_result_names(graph: Graph, intermediates: bool | Iterable[str]) -> tuple[str, ...]:
    if isinstance(intermediates, bool):
        extra: Iterable[str] = graph.computed if intermediates else ()
    else:
        names = [intermediates] if isinstance(intermediates, str) else intermediates
        extra = [_resolve_name(name, {n: n for n in graph.computed}, "tensor") for name in names]
    return tuple(dict.fromkeys([*extra, *graph.outputs]))


def _resolve_name(name: str, names: Mapping[str, str], role: str) -> str:
    if name in names:
        return names[name]
    suggestions = list(names) if len(names) <= 6 else get_close_matches(name, list(names))
    hint = f"; it has {', '.join(map(repr, suggestions))}" if suggestions else ""
    raise JaxrefError(f"the model has no {role} {name!r}{hint}")
