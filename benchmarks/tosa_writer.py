"""Writing small TOSA graphs in the JSON form, for tests and benchmarks."""

import json

import numpy as np

from jaxref.formats.tosa.document import list_enum_names
from jaxref.formats.tosa.elements import DTYPES, SHORT_NAMES
from jaxref.formats.tosa.generated import tosa_generated as schema

LONG_NAMES = {short: name for name, short in SHORT_NAMES.items()}


class Block:
    """Writes a region in the JSON form. Tensors are declared as ``"name type 2 3"``."""

    def __init__(self, name="main"):
        self.name = name
        self.data = {"name": name, "operators": [], "tensors": [], "inputs": [], "outputs": []}

    def tensor(self, declaration, **extra_fields):
        name, element, *shape = declaration.split()
        fields = {"name": name, "type": LONG_NAMES[element], "shape": list(map(int, shape))}
        self.data["tensors"].append(fields | extra_fields)
        return name

    def input(self, declaration):
        self.data["inputs"].append(self.tensor(declaration))
        return self.data["inputs"][-1]

    def add_constant(self, element, values):
        values = np.asarray(values, DTYPES[element])
        declaration = f"c{len(self.data['tensors'])} {element} {' '.join(map(str, values.shape))}"
        return self.op("CONST", [], self.tensor(declaration, data=list(values.tobytes())))

    def op(self, kind, inputs, *outputs, **attribute):
        names = [self.tensor(output) if " " in output else output for output in outputs]
        table = list_enum_names(schema.Attribute)[getattr(schema.Op, kind)]
        operation = {"op": kind, "attribute_type": table, "attribute": attribute}
        self.data["operators"].append(operation | {"inputs": inputs, "outputs": names})
        return self.set_outputs(*names).data["outputs"][0]

    def set_outputs(self, *names):
        self.data["outputs"] = list(names)
        return self


def create_single_op_graph(kind, operands, output, **attribute):
    """Create a graph of one operator. An operand is a declaration, or a type and its values."""
    main = Block()
    names = [main.input(x) if isinstance(x, str) else main.add_constant(*x) for x in operands]
    main.op(kind, names, output, **attribute)
    return main


def write_graph(*blocks, path, version=(1, 0, 2)):
    regions = [{"name": block.name, "blocks": [block.data]} for block in blocks]
    numbers = dict(zip(("_major", "_minor", "_patch"), version, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": numbers, "regions": regions}))
    return path
