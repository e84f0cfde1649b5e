"""A check's result as a table with a row for each sample and tensor, and that table as CSV."""

import csv
import io
from collections.abc import Mapping

import numpy as np

from jaxref.errors import escape_unprintable
from jaxref.graph import Graph
from jaxref.tensors import TensorSpec, is_float
from jaxref.verify.results import Result, TensorResult
from jaxref.verify.statistics import get_inconclusive_reason


def build_table(graph: Graph, result: Result) -> dict[str, np.ndarray]:
    """Return the columns, ordered by sample and then by tensor in execution order."""
    tensors = list(result.tensors.values())
    statistics = np.stack([tensor.statistics for tensor in tensors], 1)
    for column, tensor in enumerate(tensors):
        for name in ("max_error", "max_ratio"):
            statistics[name][list(tensor.unpredictable_samples), column] = np.nan
    verdicts = [_list_verdicts(tensor, graph.tensors[tensor.name]) for tensor in tensors]
    return {
        "sample": np.repeat(np.arange(len(statistics)), len(tensors)),
        "tensor": np.tile(np.array(list(result.tensors), object), len(statistics)),
        "verdict": np.stack(verdicts, 1).ravel(),
        "mismatch_count": statistics["mismatches"].astype(np.int64).ravel(),
        "max_error": np.abs(statistics["max_error"]).ravel(),
        "error_to_bound_ratio": statistics["max_ratio"].flatten(),
    }


def format_csv(table: Mapping[str, np.ndarray]) -> str:
    """Return ``table`` as CSV with a header row."""
    names = {name: _escape_cell(name) for name in set(table["tensor"])}
    columns = {name: column.tolist() for name, column in table.items()}
    columns["tensor"] = [names[name] for name in columns["tensor"]]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue()


def _list_verdicts(tensor: TensorResult, spec: TensorSpec) -> np.ndarray:
    """Return each sample's verdict. None is a pass if the tensor's bounds are too wide."""
    verdicts = np.array(["pass"], object).repeat(len(tensor.statistics))
    verdicts[list(tensor.unpredictable_samples)] = "inconclusive"
    verdicts[list(tensor.failing_samples)] = "fail"
    passing = verdicts == "pass"
    if tensor.verdict == "inconclusive" and tensor.reason != "unpredictable":
        verdicts[passing] = "inconclusive"
    elif tensor.verdict == "fail" and passing.any():
        statistics = tensor.statistics[passing]
        if get_inconclusive_reason(statistics, spec.size, is_float(spec.dtype)):
            verdicts[passing] = "inconclusive"
    return verdicts


def _escape_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, even inside quotes."""
    text = escape_unprintable(text).replace("\n", "\\n")
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * (is_formula or text.startswith("'")) + text
