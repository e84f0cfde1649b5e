import functools
import json

import numpy as np
import pytest

import jaxref
from benchmarks.tosa_writer import Block, create_single_op_graph, write_graph


@pytest.fixture
def block():
    return Block


@pytest.fixture
def save_graph(tmp_path):
    return functools.partial(write_graph, path=tmp_path / "graph.json")


@pytest.fixture
def load_graph(save_graph):
    return lambda *blocks, **options: jaxref.load(save_graph(*blocks), **options)


@pytest.fixture
def create_single_op():
    return create_single_op_graph


@pytest.fixture
def write_test(save_graph, tmp_path):
    """Write a test directory whose graph has the output ``y``."""

    def write(main, inputs, rule=None, name="test", **fields):
        directory = save_graph(main, path=tmp_path / name / "graph.json").parent
        for key, values in inputs.items():
            np.save(directory / f"{key}.npy", values)
        descriptor = {
            "tosa_file": "graph.json",
            "ifm_name": list(inputs),
            "ifm_file": [f"{key}.npy" for key in inputs],
            "ofm_name": ["y"],
            "ofm_file": ["result.npy"],
            "meta": {"compliance": {"tensors": {"y": rule}}} if rule else {},
        }
        (directory / "desc.json").write_text(json.dumps(descriptor | fields))
        return directory

    return write
