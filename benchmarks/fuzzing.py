"""Fuzz every reader: each must return or raise ``JaxrefError`` within the CPU timeout.

python -m benchmarks.fuzzing [INPUTS_PER_READER [SEED [READER ...]]]
"""

import json
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from benchmarks.fuzzing_seeds import READERS
from benchmarks.measuring import print_table
from jaxref.errors import JaxrefError

CPU_TIMEOUT_SECONDS, MAX_ADDED_BYTES = 5, 2 << 30
INTEGERS = [0, 1, 2, 3, -1, -2, 7, 255, 2**16, 2**24, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, 10**30]
EDGE_VALUES = [
    None,
    True,
    0.5,
    1e300,
    float("nan"),
    "",
    "\0",
    "\ud800",
    "x" * 300,
    "..",
    [],
    {},
    [1] * 70,
]


class CpuTimeout(BaseException):
    """Raised on timeout. As a ``BaseException``, it bypasses a reader's ``except Exception``."""


def generate_entries(tree):
    """Yield ``(container, key)`` for each value in parsed JSON, up to 40 items per list."""
    for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 40)):
        yield tree, key
        if isinstance(tree[key], dict | list) and key != "data":
            yield from generate_entries(tree[key])


def mutate_json(tree, rng):
    """Delete, duplicate or replace one value, usually with one of the same type."""
    entries = list(generate_entries(tree))
    container, key = rng.choice(entries)
    old, random_value = container[key], rng.random()
    same_type_values = [
        o[k] for o, k in entries if type(o[k]) is type(old) and (k == key or random_value < 0.5)
    ]
    if random_value < 0.12:
        del container[key]
    elif random_value < 0.2 and isinstance(container, list):
        container.insert(key, old)
    elif random_value < 0.35:
        container[key] = rng.choice(EDGE_VALUES + INTEGERS)
    else:
        container[key] = deepcopy(rng.choice(INTEGERS if type(old) is int else same_type_values))
    return json.dumps(tree).encode()


def mutate_protobuf(message, rng):
    """Clear or replace one field, at any depth of a protobuf message."""
    field = rng.choice([field for field, _ in message.ListFields()] or message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    is_repeated = hasattr(value, "extend")
    if rng.random() < 0.04 or (is_repeated and not value):
        return message.ClearField(field.name)
    index = rng.randrange(len(value)) if is_repeated else None
    old = value[index] if is_repeated else value
    if field.message_type:
        return mutate_protobuf(old, rng)
    choices = {
        int: [x for x in INTEGERS if abs(x) < 2 ** (63 if field.type == field.TYPE_INT64 else 31)],
        float: [0.0, -1.0, 1e30, float("nan"), float("inf")],
        str: ["", *"a b c x y w Add Conv Pad Range Tile Resize Gather Constant axis".split()],
    }
    new = mutate_bytes(old, rng) if isinstance(old, bytes) else rng.choice(choices[type(old)])
    if field.enum_type:
        new = rng.choice(field.enum_type.values).number
    return value.__setitem__(index, new) if is_repeated else setattr(message, field.name, new)


def mutate_bytes(data, rng):
    """Delete, repeat or overwrite bytes, a 32-bit word, or a decimal number in text."""
    offset, random_value = rng.randrange(len(data) + 1), rng.random()
    if random_value < 0.3 and (numbers := list(re.finditer(rb"\d+", data))):
        start, end = rng.choice(numbers).span()
        return data[:start] + str(rng.choice(INTEGERS)).encode() + data[end:]
    if random_value < 0.5:
        word = (rng.choice(INTEGERS) % 2**32).to_bytes(4, "little")
        return data[: offset & ~3] + word + data[(offset & ~3) + 4 :]
    if random_value < 0.85:
        return data[:offset] + bytes([rng.choice([0, rng.randrange(256)])]) + data[offset + 1 :]
    segment = data[offset : offset + rng.randint(1, 20)]
    return data[:offset] + rng.choice(
        [b"", data[offset + len(segment) :], segment * 3000 + data[offset:]]
    )


def mutate_file(name, data, rng):
    """Return ``data`` with one structural mutation, or up to three byte-level mutations."""
    if name.endswith(".json") and rng.random() < 0.8:
        return mutate_json(json.loads(data), rng)
    if name.endswith(".onnx") and rng.random() < 0.7:
        import onnx

        model = onnx.load_from_string(data)
        mutate_protobuf(model.graph if rng.random() < 0.9 else model, rng)
        return model.SerializeToString()
    if name.endswith(".safetensors") and rng.random() < 0.5:
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutate_json(json.loads(data[8:end]), rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    for _ in range(rng.choice([1, 1, 3])):
        data = mutate_bytes(data, rng)
    return data


def _raise_timeout(*_):
    raise CpuTimeout


@contextmanager
def limit_resources():
    """Limit the CPU time of a block, and the address space that it may add."""
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.getsignal(signal.SIGPROF)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    signal.signal(signal.SIGPROF, _raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_ADDED_BYTES, limits[1]))
    # The timer repeats, since an exception raised in a garbage collector's callback is ignored.
    signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS, 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def fuzz_reader(reader, input_count, seed, directory):
    """Return the counts of read, rejected and failed inputs, and a saved file for each failure."""
    seeds, read = READERS[reader](directory)
    outcomes, failures, contents = Counter(), {}, {path: path.read_bytes() for path in seeds}
    for path in seeds:
        read(path)
    for index in range(input_count):
        rng = random.Random(f"{reader} {seed} {index}")
        original = rng.choice(seeds)
        path = directory / f"{seed}-{index}-{original.name}"
        path.write_bytes(mutate_file(path.name, contents[original], rng))
        try:
            with limit_resources():
                read(path)
            outcomes["read"] += 1
        except JaxrefError:
            outcomes["rejected"] += 1
        except (Exception, CpuTimeout) as error:
            outcomes["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            last_frame = [f for f in frames if "/jaxref/" in f.filename or f is frames[0]][-1]
            location = f"{type(error).__name__} at {last_frame.filename}:{last_frame.lineno}"
            failures.setdefault(location, f"{path}: {str(error)[:120]!r}")
            continue
        path.unlink()
    return outcomes, failures


def main(input_count=1000, seed=0, *readers):
    rows = []
    for reader in readers or READERS:
        directory = Path(tempfile.mkdtemp(prefix=f"fuzz-{reader}-"))
        outcomes, failures = fuzz_reader(reader, int(input_count), seed, directory)
        for location, example in failures.items():
            print(f"{location}\n    {example}", flush=True)
        if not failures:
            shutil.rmtree(directory)
        rows.append([reader, *(f"{outcomes[key]:,}" for key in ("read", "rejected", "failed"))])
    print_table(["Reader", "Read", "Rejected", "Failed"], rows, add_mean=False)
    return any(row[-1] != "0" for row in rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
