"""Copying a graph with more tensors as outputs, so that an implementation returns them."""

import json
from collections.abc import Sequence
from pathlib import Path

import flatbuffers
import numpy as np

from jaxref.formats.tosa.document import is_flatbuffer, parse_json
from jaxref.formats.tosa.generated import tosa_generated as schema


def serialize_graph(graph: schema.TosaGraphT) -> bytes:
    """Return a graph's flatbuffer."""
    builder = flatbuffers.Builder()
    builder.Finish(graph.Pack(builder), file_identifier=b"TOSA")
    return bytes(builder.Output())


def write_with_outputs(path: Path, outputs: Sequence[str], directory: Path) -> Path:
    """Copy the graph into ``directory``, in the same form, with ``outputs``. Return the copy."""
    content = path.read_bytes()
    if not is_flatbuffer(content):
        parsed = parse_json(content)
        parsed["regions"][0]["blocks"][0]["outputs"] = list(outputs)
        (directory / "graph.json").write_text(json.dumps(parsed))
        return directory / "graph.json"
    graph = schema.TosaGraphT.InitFromPackedBuf(content)
    main = graph.regions[0].blocks[0]
    if main.outputs != [name.encode() for name in outputs]:
        main.outputs = list(outputs)
        blocks = (block for region in graph.regions for block in region.blocks)
        for tensor in (x for block in blocks for x in block.tensors if x.offset > 1):
            tensor.data = np.frombuffer(content, np.uint8, tensor.size, tensor.offset)
            tensor.offset = tensor.size = 0
        content = serialize_graph(graph)
    (directory / "graph.tosa").write_bytes(content)
    return directory / "graph.tosa"
