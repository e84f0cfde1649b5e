"""Plots of tensors, errors, graphs and operators. Each returns its figure and accepts axes."""

from jaxref.viz.charts import (
    error_against_bound,
    error_by_channel,
    error_by_position,
    error_by_sample,
    error_growth,
    error_histogram,
)
from jaxref.viz.diagram import graph
from jaxref.viz.grids import deviation, tensor, tensors
from jaxref.viz.operator_plots import (
    curves,
    memory_order,
    receptive_field,
    sensitivity,
    sliding_window,
    staircase,
)
from jaxref.viz.plot_data import pair

__all__ = [
    "curves",
    "deviation",
    "error_against_bound",
    "error_by_channel",
    "error_by_position",
    "error_by_sample",
    "error_growth",
    "error_histogram",
    "graph",
    "memory_order",
    "pair",
    "receptive_field",
    "sensitivity",
    "sliding_window",
    "staircase",
    "tensor",
    "tensors",
]
