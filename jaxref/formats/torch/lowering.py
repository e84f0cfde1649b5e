"""Building the graph of a ``Program``, with the user's names for its operators and tensors."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import jax

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.torch.operators import TABLE
from jaxref.formats.torch.program import CallSite, Instruction, Program, Value
from jaxref.formats.torch.table import RANDOM_MESSAGE, Call, stop_gradient
from jaxref.graph.builder import GraphBuilder
from jaxref.graph.structure import Graph, create_unique_name
from jaxref.ops.core.rounding import Tensor


def lower_program(program: Program, input_names: Sequence[str], name: str) -> Graph:
    """Return the graph, or raise one error that lists every call that has no lowering."""
    output_count = len(program.outputs)
    output_names = ["output" + f"_{i}" * (output_count > 1) for i in range(output_count)]
    lowerer = _Lowerer(program, input_names, output_names)
    reads = {value for each in program.instructions for value in _list_reads(each)}
    reads.update(program.outputs)
    for instruction in program.instructions:
        lowerer.lower_instruction(instruction, reads)
    if lowerer.failures:
        raise UnsupportedError("cannot trace:" + "".join(f"\n  {x}" for x in lowerer.failures))
    builder, outputs = lowerer.builder, []
    for value, output_name in zip(program.outputs, output_names, strict=True):
        with builder.source(output_name, "identity"):
            tensor = lowerer.tensors[value]
            # An output must be computed by a node, even if it is a constant.
            if builder.get_constant_value(tensor) is not None:
                tensor = ops.identity(tensor)
            outputs.append(builder.name(tensor, output_name))
    lowerer.name_intermediates(outputs)
    return builder.finish(outputs, name=name, format="torch")


def _list_reads(instruction: Instruction) -> list[Value]:
    leaves = jax.tree.leaves((instruction.args, dict(instruction.kwargs)))
    return [leaf for leaf in leaves if isinstance(leaf, Value)]


def _name_sites(sites: Sequence[CallSite], used_names: set[str]) -> dict[CallSite, str]:
    """Name each call ``PATH.FUNCTION_N``, or ``PATH`` if it is the only one of its module."""
    module_counts = Counter(site.module_path for site in sites)
    counts: Counter[str] = Counter()
    names = {}
    for site in sites:
        name = site.module_path
        if not name or module_counts[name] > 1:
            stem = f"{name}.{site.function_name}".removeprefix(".")
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        names[site] = create_unique_name(name, used_names)
        used_names.add(names[site])
    return names


class _Lowerer:
    """The builder, and the tensor that stands for each value of the program."""

    def __init__(
        self, program: Program, input_names: Sequence[str], output_names: Sequence[str]
    ) -> None:
        self.program, self.builder = program, GraphBuilder(validating=True)
        self.tensors: dict[Value, Tensor] = {}
        self.failures: dict[str, None] = {}
        self.sites = {each.key: each.site for each in program.instructions}
        used_names = set(output_names)

        def reserve_name(name: str) -> str:
            used_names.add(name := create_unique_name(name, used_names))
            return name

        for (key, spec), name in zip(program.inputs.items(), input_names, strict=True):
            spec = replace(spec, name=reserve_name(name))
            self.tensors[Value(key)] = self.builder.add_input(spec)
        shared: dict[str | Value, Tensor] = {}
        for key, (label, values) in program.constants.items():
            # Tied weights have one name, and become one constant.
            if (identity := label or Value(key)) not in shared:
                shared[identity] = self.builder.add_constant(
                    values, label and reserve_name(label), "constant"
                )
            self.tensors[Value(key)] = shared[identity]
        self.site_names = _name_sites(list(dict.fromkeys(self.sites.values())), used_names)

    def lower_instruction(self, instruction: Instruction, reads: Set[Value]) -> None:
        """Add the nodes of ``instruction``, or else record a failure."""
        site = instruction.site
        name = self.site_names[site]
        if site.location and name != site.module_path:
            name += f" at {site.location}"
        try:
            with self.builder.source(name, site.function_name):
                self.tensors.update(self._list_results(instruction, reads))
        except JaxrefError as error:
            self.failures[str(error)] = None
            # Placeholders let the instructions that follow report their own failures.
            for index, spec in enumerate(instruction.results):
                if spec is not None:
                    spec = replace(spec, name=f"#{instruction.key}.{index}")
                    self.tensors[Value(instruction.key, index)] = self.builder.add_input(spec)

    def _list_results(
        self, instruction: Instruction, reads: Set[Value]
    ) -> Iterator[tuple[Value, Tensor]]:
        overload, first = instruction.overload, next(iter(instruction.results), None)
        if overload not in TABLE:
            if instruction.is_random:
                raise JaxrefError(RANDOM_MESSAGE)
            reason = "" if first else ", and its result is not a real tensor of a fixed shape"
            raise JaxrefError(f"{overload} is not supported{reason}")
        if not self.tensors.keys() >= set(_list_reads(instruction)):
            return  # The failure of an operand is already recorded.
        if first is None:
            raise JaxrefError(f"the result of {overload} is not a real tensor of a fixed shape")
        args, kwargs = jax.tree.map(
            lambda x: self._read_operand(x, instruction.site) if isinstance(x, Value) else x,
            (instruction.args, dict(instruction.kwargs)),
        )
        call = Call(self.builder, first.shape, first.dtype, instruction.has_cpu_scalar)
        results = TABLE[overload](call, *args, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        for index, spec in enumerate(instruction.results):
            if (value := Value(instruction.key, index)) not in reads:
                continue
            if spec is None or index >= len(results) or results[index] is None:
                raise JaxrefError(f"result {index} of {overload} is not supported")
            result = results[index]() if callable(results[index]) else results[index]
            if (result.shape, result.dtype) != (spec.shape, spec.dtype):
                raise JaxrefError(
                    f"{overload} gives {spec} in PyTorch, but its lowering gives"
                    f" {result.dtype}{list(result.shape)}"
                )
            yield value, result

    def _read_operand(self, value: Value, reader: CallSite) -> Tensor:
        producer = self.sites.get(value.key)
        if producer is not None and reader.records_gradient and not producer.records_gradient:
            return stop_gradient(self.builder, self.tensors[value])
        return self.tensors[value]

    def name_intermediates(self, outputs: Sequence[Tensor]) -> None:
        """Give the name of each call to its result, if later calls read exactly one."""
        results: dict[CallSite, set[Value]] = {site: set() for site in self.site_names}
        for instruction in self.program.instructions:
            for value in _list_reads(instruction):
                if self.sites.get(value.key, instruction.site) != instruction.site:
                    results[self.sites[value.key]].add(value)
        sources = (x for value, x in self.tensors.items() if value.key not in self.sites)
        named = {id(tensor) for tensor in (*outputs, *sources)}
        for site, values in results.items():
            if len(values) == 1 and id(tensor := self.tensors[values.pop()]) not in named:
                named.add(id(tensor))
                self.builder.name(tensor, self.site_names[site])
