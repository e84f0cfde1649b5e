"""Checking iterables of batches block by block, into the report of their concatenation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jaxref.api.batch_check import EXPOSED_RUN_REASON, BatchCheck, list_actual_names
from jaxref.api.model import Tensors
from jaxref.api.reporting.report import Report
from jaxref.api.retention import SampleRetainer
from jaxref.api.snapshot import Snapshot
from jaxref.api.streams import SampleReader, get_block_length, map_items, validate_item_length
from jaxref.api.validation import reject_unused_names
from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.rows import RowSplit
from jaxref.tensors.arrays import as_array
from jaxref.verify.actual_tensors import add_actual_tensors, get_tensor_name
from jaxref.verify.results import VERDICT_PRIORITIES, Result


class StreamCheck:
    """One pass over the items of ``inputs`` and ``actual``.

    The first item determines the graph of a sample, and the tensors that are checked.
    """

    _graph: Graph
    _split: RowSplit | None

    def __init__(self, batch_check: BatchCheck) -> None:
        self._check, self._model = batch_check, batch_check.model
        self._is_bound = False
        self._names: list[str] = []
        self._warnings: list[str] = []

    def check_items(self, inputs: Tensors, actual: Tensors) -> Report:
        """Return the report, which holds statistics of all samples and the values of a few."""
        retainer, results = SampleRetainer(), list[Result]()
        priority = len(VERDICT_PRIORITIES)
        for block in self._read_blocks(inputs, actual):
            if not results and self._split is not None:
                graph = self._model.row_splitter.limit_padding(
                    self._graph, len(block), precise=True
                )
            elif not results:
                graph = self._graph
            report = self._check_block(graph, block)
            retainer.add_block(block, report.result, report.criteria)
            results.append(report.result)
            self._warnings += [x for x in report.result.warnings if x not in self._warnings]
            # Under a hardware profile, the blocks may match different summation orders.
            if VERDICT_PRIORITIES[report.verdict] < priority:
                model, checker, criteria = report.model, report.checker, report.criteria
                priority, decisive = VERDICT_PRIORITIES[report.verdict], report.result
            if self._check.progress is not None:
                sample_count = block.first_sample + len(block)
                self._check.progress(sample_count, sample_count)
            del block, report
        result = criteria.merge_results(results)
        result = replace(result, profile=decisive.profile, allowances=decisive.allowances)
        for warning in self._warnings:
            result = result.add_warning(warning)
        return Report(model, checker, retainer.create_batch(), result, criteria)

    def _check_block(self, graph: Graph, block: Batch) -> Report:
        # The block is a private copy already.
        snapshot = Snapshot(
            block.arrays, block.stacked, len(block), first_sample=block.first_sample
        )

        def recheck(other: BatchCheck) -> Report:
            sample = block.select_arrays(graph.inputs).get_sample(0)
            other_graph = other.model.specialize_graph(sample.arrays)
            return other.check_snapshot(other_graph, snapshot, self._split)

        report = replace(self._check, progress=None).check_snapshot(graph, snapshot, self._split)
        return self._check.try_other_orders(report, recheck)

    def _read_blocks(self, inputs: Tensors, actual: Tensors) -> Iterator[Batch]:
        """Yield blocks of inputs and actual tensors, whatever the boundaries of their items."""
        # One iterable is read once, since a second pass may be shuffled differently.
        is_paired = actual is None or actual is inputs
        convert_inputs = partial(self._convert_inputs, is_paired)
        input_reader = SampleReader(map_items(convert_inputs, inputs, "inputs"))
        actual_reader = SampleReader(map_items(self._convert_actual, actual, "actual"))
        stacked = input_reader.get_stacked_keys()
        if not is_paired:
            stacked |= actual_reader.get_stacked_keys()
        block_length = get_block_length(self._graph, map(get_tensor_name, stacked))
        while (block := input_reader.read_samples(block_length)) is not None:
            if not is_paired:
                values = actual_reader.read_samples(len(block))
                if values is None or len(values) < len(block):
                    raise _create_length_error("actual", "inputs", actual_reader.sample_count)
                arrays = {**block.arrays, **values.arrays}
                block = replace(block, arrays=arrays, stacked=block.stacked | values.stacked)
            yield block
        if not is_paired and actual_reader.peek_batch() is not None:
            raise _create_length_error("inputs", "actual", input_reader.sample_count)

    def _convert_inputs(self, is_paired: bool, item: Tensors) -> Batch:
        """Return the samples of an item, with its own actual tensors if ``is_paired``."""
        validate_item_length(item, self._model.file.input_names)
        graph, batch = self._model.bind(item)
        split, row_count = self._model.row_splitter.find_split(graph, batch, True) or (None, 0)
        sample_graph = graph if split is None else split.graph
        if not self._is_bound:
            self._graph, self._split, self._is_bound = sample_graph, split, True
        elif sample_graph is not self._graph:
            raise self._create_shape_error(graph)
        if is_paired:
            actual = item if self._check.target is None else self._run_target(item, graph, batch)
            reject_unused_names(self._check.names, None if actual is not item else item, graph)
            batch = self._check.add_actual(graph, batch, actual)
            self._validate_names(list_actual_names(batch))
        if split is None:
            return _stack_batch(batch)
        return split.split_batch(batch, row_count, get_tensor_name)

    def _convert_actual(self, item: Tensors) -> Batch:
        graph, split = self._graph, self._split
        reject_unused_names(self._check.names, item, graph)
        validate_item_length(item, self._check.list_required_names(graph))
        tensors = self._check.resolve_actual(graph, None, item)
        self._validate_names(list(tensors))
        if split is not None and (name := next((x for x in tensors if x in split.axes), None)):
            shape = as_array(tensors[name], name).shape
            if len(shape) == graph.tensors[name].rank:
                row_count = max(split.count_rows(name, shape), 1)
                specs = {x: split.get_whole_spec(x, row_count) for x in tensors}
                whole = add_actual_tensors(replace(graph, tensors=specs), Batch(), tensors)
                return split.split_batch(whole, row_count, get_tensor_name)
        return _stack_batch(add_actual_tensors(graph, Batch(), tensors))

    def _run_target(self, item: Tensors, graph: Graph, batch: Batch) -> dict[str, Any]:
        """Run the target on an item, with the intermediates that the first item's verdict needs."""
        if not self._names:
            report = replace(self._check, progress=None).check_tensors(item, None)
            required, split = self._check.list_required_names(graph), self._split
            self._names = [x for x in report.tensors if not split or x in (*required, *split.axes)]
            self._warnings += [x for x in report.result.warnings if x == EXPOSED_RUN_REASON]
        return self._check.run_target(graph, batch, self._names)

    def _validate_names(self, names: list[str]) -> None:
        self._names = self._names or names
        if set(names) != set(self._names):
            raise JaxrefError(f"has the tensors {names}, but batch 0 has {self._names}")
        if (split := self._split) is not None:
            for name in (x for x in names if x not in split.axes and x not in split.shared_names):
                raise JaxrefError(f"actual {name!r} depends on the length of its batch; omit it")

    def _create_shape_error(self, graph: Graph) -> JaxrefError:
        shapes, expected = (
            {name: list(x.tensors[name].shape) for name in x.inputs} for x in (graph, self._graph)
        )
        reason = ""
        if self._split is None and self._model.file.list_batch_inputs():
            reason = " Each batch is one sample, since its rows are not provably independent."
        return JaxrefError(
            f"needs another graph than batch 0: its inputs have the shapes {shapes}, and a sample"
            f" of batch 0 has {expected}.{reason} Check it in a separate call"
        )


def _stack_batch(batch: Batch) -> Batch:
    """Return ``batch``, as a batch of length 1 if it is a single sample."""
    if batch.samples is not None:
        return batch
    return Batch(
        {key: batch.get_rows(key, 0, 1) for key in batch.arrays}, frozenset(batch.arrays), 1
    )


def _create_length_error(shorter: str, longer: str, sample_count: int) -> JaxrefError:
    return JaxrefError(f"`{shorter}` ends after {sample_count:,} samples, but `{longer}` has more")
