"""``Workload``: a graph as XLA compiled it for one sample, read from the compiled programs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import jax

from jaxref.errors import JaxrefError
from jaxref.graph import Graph, SourceOperator
from jaxref.graph.interpreter import evaluate_node
from jaxref.ops.core.settings import isolate_settings
from jaxref.runtime import hlo
from jaxref.runtime.runner import Runner
from jaxref.tensors import TensorSpec

Role = Literal["input", "output", "constant", "prepared", "temporary"]

# These only alias existing memory.
_ALIASING_OPCODES = {"tuple", "get-tuple-element", "bitcast"}
_FREE_OPCODES = {"parameter", "constant", *_ALIASING_OPCODES}
# XLA shares equal constants and their broadcasts, which then have the name of any one user.
_SHARED_OPCODES = {"constant", "broadcast", "iota"}
_COMPILE_ERRORS = (JaxrefError, jax.errors.JaxRuntimeError, NotImplementedError)


@dataclass(frozen=True)
class Unit:
    """One instruction that computes: a fusion, a convolution, a loop, a copy."""

    name: str
    kind: str
    operators: tuple[SourceOperator, ...]
    """The source operators that have work in it. XLA's own copies have none."""
    results: tuple[str, ...]
    nbytes: int


@dataclass(frozen=True)
class Buffer:
    """A tensor that the compiled program holds."""

    name: str
    role: Role
    type: str
    nbytes: int


@dataclass(frozen=True)
class Stage:
    """One compiled program. A statistic is None where XLA does not report it."""

    name: Literal["prepare", "run"]
    units: tuple[Unit, ...]
    tensors: tuple[Buffer, ...]
    flops: int | None
    """XLA's estimate. It counts the body of a loop once."""
    temporary_bytes: int | None
    """The memory that XLA reserves for all temporaries, which reuse it."""
    peak_bytes: int | None
    """The arguments, the results and that memory together."""


@dataclass(frozen=True, repr=False)
class Workload:
    """A prepare stage, if there is work on constants to do once, and the run stage."""

    compiler: str
    stages: tuple[Stage, ...] = ()
    unsupported: tuple[str, ...] = ()
    absorbed: tuple[SourceOperator, ...] = ()
    """The operators that no unit names: folded, merged into another, free, or not needed."""

    @property
    def status(self) -> str:
        """``"ok"``, or ``"unsupported"`` if ``unsupported`` lists anything."""
        return "unsupported" if self.unsupported else "ok"

    @property
    def units(self) -> tuple[Unit, ...]:
        """The units of all stages, in execution order."""
        return tuple(unit for stage in self.stages for unit in stage.units)

    def to_json(self) -> dict[str, Any]:
        """Return the workload as JSON data."""
        return {"status": self.status, **asdict(self)}

    def __repr__(self) -> str:
        lines = [f"Workload for one sample, by {self.compiler}. Status: {self.status}"]
        lines += [f"  {reason}" for reason in self.unsupported]
        for stage in self.stages:
            lines += ["", *_format_stage(stage)]
        if self.absorbed:
            lines += ["", f"In no unit: {_format_operators(self.absorbed)}"]
        return "\n".join(lines)


def create_unsupported_workload(*reasons: str) -> Workload:
    """Return the workload of a graph that cannot be compiled."""
    return Workload(f"XLA of jax {jax.__version__} on {jax.default_backend()}", unsupported=reasons)


def analyze_workload(graph: Graph) -> Workload:
    """Compile one whole sample's run, and report the result. Failures are listed, not raised."""
    try:
        stages = tuple(_compile_stages(graph))
    except _COMPILE_ERRORS as error:
        return create_unsupported_workload(
            *(list(_list_compile_errors(graph)) or [str(error).partition("\n")[0]])
        )
    named = {source for stage in stages for unit in stage.units for source in unit.operators}
    return replace(
        create_unsupported_workload(),
        stages=stages,
        absorbed=tuple(x for x in graph.sources if x not in named),
    )


def _compile_stages(graph: Graph) -> Iterator[Stage]:
    runner = Runner(graph, graph.outputs, whole=True)
    graph, prepared_names = runner.executor.graph, runner.executor.prepared_names

    def create_buffers(names: Iterable[str], role: Role) -> list[Buffer]:
        return [_create_buffer(graph.tensors[name], role) for name in names]

    prepared = create_buffers(prepared_names, "prepared")
    if prepared:
        compiled = runner.compile(preparing=True)
        constants = create_buffers(_get_resident_arguments(compiled), "constant")
        yield _analyze_stage("prepare", graph, compiled, [*constants, *prepared])
    compiled = runner.compile()
    constants = create_buffers(
        (x for x in _get_resident_arguments(compiled) if x not in prepared_names), "constant"
    )
    inputs_and_outputs = [
        *create_buffers(graph.inputs, "input"),
        *create_buffers(graph.outputs, "output"),
    ]
    yield _analyze_stage("run", graph, compiled, [*inputs_and_outputs, *constants, *prepared])


def _get_resident_arguments(compiled: jax.stages.Compiled) -> Mapping[str, Any]:
    """Return the constants that a ``Program`` takes as its first argument."""
    return compiled.args_info[0][0]


def _create_buffer(spec: TensorSpec, role: Role) -> Buffer:
    return Buffer(spec.name, role, str(spec), spec.size * spec.dtype.itemsize)


def _analyze_stage(
    name: Literal["prepare", "run"],
    graph: Graph,
    compiled: jax.stages.Compiled,
    arguments: Sequence[Buffer],
) -> Stage:
    module = hlo.parse_module(compiled.as_text() or "")
    if module is None:
        raise JaxrefError("this XLA describes its programs in a form that jaxref cannot read")
    computing = [item for item in module.entry if item.opcode not in _FREE_OPCODES and item.nbytes]
    results = _find_result_instructions(module)
    inlined = [
        item
        for computation in module.computations.values()
        for item in computation
        if item.opcode == "constant" and item.nbytes and not item.arrays[0].endswith("[]")
    ]
    internal: dict[Role, list[hlo.Instruction]] = {
        "constant": inlined,
        "temporary": [item for item in computing if item.name not in results],
    }
    internal_buffers = [
        Buffer(x.name, role, ", ".join(x.arrays), x.nbytes)
        for role in internal
        for x in internal[role]
    ]
    flops, memory = (compiled.cost_analysis() or {}).get("flops"), compiled.memory_analysis()
    return Stage(
        name,
        tuple(_create_unit(graph, module, item) for item in computing),
        (*arguments, *internal_buffers),
        None if flops is None or flops < 0 else int(flops),
        memory and memory.temp_size_in_bytes,
        memory
        and memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes
        - memory.alias_size_in_bytes,
    )


def _find_result_instructions(module: hlo.Module) -> set[str]:
    """Return the instructions whose buffers the program returns."""
    names = {module.root}
    for item in reversed(module.entry):
        if item.name in names and item.opcode in _ALIASING_OPCODES:
            names.update(item.references)
    return names


def _create_unit(graph: Graph, module: hlo.Module, instruction: hlo.Instruction) -> Unit:
    nested = [
        item for item in module.walk_instruction(instruction) if item.opcode not in _SHARED_OPCODES
    ]
    positions = sorted({item.node for item in (instruction, *nested) if item.node is not None})
    operators = tuple(dict.fromkeys(graph.nodes[position].source for position in positions))
    return Unit(
        instruction.name, instruction.opcode, operators, instruction.arrays, instruction.nbytes
    )


def _list_compile_errors(graph: Graph) -> Iterator[str]:
    """Compile each node separately, and yield a message for each that fails."""
    for node in graph.nodes:
        specs = (graph.tensors[name] for name in node.reads)
        operands = {spec.name: jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs}
        try:
            with isolate_settings():
                jax.jit(partial(evaluate_node, graph, node)).lower(operands).compile()
        except _COMPILE_ERRORS as error:
            cause = str(error).partition("\n")[0].removeprefix(f"{node.source}: ")
            yield f"{node.source}: {cause}"


def _format_operators(sources: Sequence[SourceOperator]) -> str:
    return ", ".join(f"{source.name} ({source.kind})" for source in sources)


def _format_stage(stage: Stage) -> Iterator[str]:
    flops, peak, temporary = (
        "unknown" if value is None else f"{value:,}"
        for value in (stage.flops, stage.peak_bytes, stage.temporary_bytes)
    )
    yield (
        f"{stage.name.capitalize()} stage: {flops} FLOPs, peak memory {peak} bytes, of which"
        f" {temporary} for temporaries"
    )
    rows = [("unit", x.name, f"{x.kind:11}", _format_operators(x.operators)) for x in stage.units]
    rows += [(x.role, x.name, f"{x.nbytes:11,}", x.type) for x in stage.tensors]
    width = max((len(row[1]) for row in rows), default=0)
    for role, name, *rest in rows:
        yield f"  {role:9} {name:{width}}  {'  '.join(rest)}".rstrip()
