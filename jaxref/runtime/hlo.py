"""Reading the text of a program that XLA has compiled."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)(\w*)\[([\d,]*)\]")
_REFERENCE = re.compile(r"%([\w.-]+)")
_SCOPE = re.compile(r'op_name="[^"]*?\bnode(\d+)\b')


@dataclass(frozen=True)
class Instruction:
    """One line of a computation."""

    name: str
    opcode: str
    arrays: tuple[str, ...]
    """The type and shape of each array in its result, in XLA's notation."""
    nbytes: int
    references: tuple[str, ...]
    """The instructions that it reads, and then the computations that it calls."""
    node: int | None
    """The position in the graph of the node that it came from, if XLA has kept that."""


@dataclass(frozen=True)
class Module:
    """The computations of a program, each in execution order."""

    computations: dict[str, list[Instruction]]
    entry: list[Instruction]
    root: str

    def walk_instruction(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yield an instruction, and those of every computation that it calls, at any depth."""
        pending = [instruction]
        visited: set[str] = set()
        while pending:
            yield (current := pending.pop())
            called = {name for name in current.references if name in self.computations} - visited
            visited |= called
            pending += [callee for name in called for callee in self.computations[name]]


def parse_module(text: str) -> Module | None:
    """Read ``Compiled.as_text()``. Its format is not stable; an unknown one gives None."""
    computations: dict[str, list[Instruction]] = {}
    current = entry = root = None
    for line in text.splitlines():
        if header := _COMPUTATION.fullmatch(line):
            current = computations[header[2]] = []
            entry = current if header[1] else entry
        elif line == "}":
            current = None
        elif current is not None and line.lstrip().startswith(("%", "ROOT")):
            if not (match := _INSTRUCTION.fullmatch(line)):
                return None
            current.append(_parse_instruction(*match.groups()[1:]))
            root = match[2] if match[1] and current is entry else root
    return None if entry is None or root is None else Module(computations, entry, root)


def _parse_instruction(name: str, result: str, opcode: str, rest: str) -> Instruction:
    arrays = list(_ARRAY.finditer(result))
    # pred has no width in its name, and XLA gives it and the 4-bit types a byte each.
    sizes = (
        max(int(array[2] or 8) // 8, 1) * math.prod(int(x) for x in array[4].split(",") if x)
        for array in arrays
    )
    # A parameter's metadata has the user's name for it, which could resemble a scope.
    scope = None if opcode == "parameter" else _SCOPE.search(rest)
    references = _REFERENCE.findall(rest.partition("metadata={")[0])
    shapes = tuple(array[0] for array in arrays)
    return Instruction(name, opcode, shapes, sum(sizes), tuple(references), scope and int(scope[1]))
