import itertools
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.runtime.batch import Batch
from jaxref.tensors import TensorSpec, bit_width, buffer_bytes, read_raw, write_raw
from jaxref.tensors.dtypes import ELEMENT_TYPES
from jaxref.tensors.lazy import split_into_boxes

X = TensorSpec("x", (1, 3, 4, 4), "f32", "NCHW")


def generate_random_bits(rng, shape, dtype):
    high = 2 if dtype == np.bool_ else 1 << min(bit_width(dtype), 8)
    return rng.integers(0, high, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


def generate_random_spec(rng, name, dtype):
    shape = tuple(rng.integers(1, 5, rng.integers(0, 6)))
    spec, order = TensorSpec(name, shape, dtype), rng.permutation(len(shape))
    if not shape:
        return spec
    if rng.random() < 0.3:
        strides, stride = [0] * len(shape), int(rng.integers(1, 3))
        for axis in order:
            strides[axis], stride = stride, int(stride * shape[axis] + rng.integers(3))
        return replace(spec, strides=tuple(strides))
    blocked = ["abcde"[axis] for axis in rng.choice(order, rng.integers(4))]
    outer = "".join(x.upper() if x in blocked else x for x in ("abcde"[axis] for axis in order))
    return replace(spec, tag=outer + "".join(f"{rng.integers(2, 5)}{x}" for x in blocked))


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_type_and_layout_round_trips(tmp_path, rng, dtype):
    for trial in range(40):
        path, samples = tmp_path / f"{trial}.bin", [None, 1, 3][trial % 3]
        types = [*rng.choice(list(ELEMENT_TYPES), rng.integers(3)), dtype]
        specs = [
            generate_random_spec(rng, f"t{index}", element_dtype)
            for index, element_dtype in enumerate(types)
        ]
        batch_shape, align = () if samples is None else (samples,), int(rng.choice([1, 1, 8]))
        values = {
            x.name: generate_random_bits(rng, (*batch_shape, *x.shape), x.dtype) for x in specs
        }
        write_raw(path, specs, values, samples, align=align)
        assert path.stat().st_size == (samples or 1) * sum(buffer_bytes(x, align) for x in specs)
        for name, actual in read_raw(path, specs, samples, align=align).items():
            expected = values[name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert np.asarray(actual).tobytes() == expected.tobytes(), specs
            part = tuple(slice(int(rng.integers(extent)), extent) for extent in expected.shape)
            assert np.asarray(actual[part]).tobytes() == expected[(*part, ...)].tobytes()


@pytest.mark.parametrize(
    ("spec", "data", "values"),
    [
        (TensorSpec("x", (3,), "int4"), "8f07", [-1, -8, 7]),
        (TensorSpec("x", (2,), "bf16"), "803f 20c0", [1, -2.5]),
        (TensorSpec("x", (2,), "e4m3"), "38fe", [1, -448]),
        (TensorSpec("x", (2,), "e5m2"), "3c7c", [1, np.inf]),
        (TensorSpec("x", (3,), "bool"), "0001ff", [False, True, True]),
        (TensorSpec("x", (2, 2), "u8", "NC", tag="CN"), "01020304", [[1, 3], [2, 4]]),
        (TensorSpec("x", (2, 2), "u8", tag="NC:CN"), "01020304", [[1, 3], [2, 4]]),
        (TensorSpec("x", (2, 2), "u8", strides=(3, 1)), "0102ff0304ff", [[1, 2], [3, 4]]),
        (TensorSpec("x", (2, 2), "u8", strides=(3, 1)), "0102ff0304", [[1, 2], [3, 4]]),
        (TensorSpec("x", (2, 2), "u8", strides=(0, 1)), "0102", [[1, 2], [1, 2]]),
        (
            TensorSpec("x", (1, 2, 3), "u8", "NXC", tag="nCw2c"),
            "01020405 03ff06ff",
            [[[1, 2, 3], [4, 5, 6]]],
        ),
        (TensorSpec("x", (0, 2), "f32"), "", []),
    ],
)
def test_known_bytes_decode_to_the_expected_values(tmp_path, spec, data, values):
    (tmp_path / "x").write_bytes(bytes.fromhex(data))
    assert np.asarray(read_raw(tmp_path / "x", spec)["x"]).tolist() == values


def test_a_packed_batch_stores_samples_consecutively(tmp_path):
    specs = [TensorSpec("a", (1,), "u8"), TensorSpec("b", (), "i16")]
    write_raw(tmp_path / "x", specs, {"a": np.uint8([[1], [2]]), "b": np.int16([3, -2])}, 2)
    assert (tmp_path / "x").read_bytes() == bytes.fromhex("01 0300 02 feff")


@pytest.mark.parametrize(
    ("size", "samples", "suggestion"),
    [
        (96, None, "takes 192. That is half the bytes: is it f16 or bf16"),
        (768, None, "four times the bytes: is it 4 samples (--samples 4)?"),
        (192, 4, "take 768. That is a quarter of the bytes: is it int8"),
        (192, 3, "is it one sample for the whole batch (--shared)?"),
        (1024, None, "is it padded to blocks, as in --layout aBcd16b?"),
        (0, None, "has 0 bytes, but 'x' (float32[1, 3, 4, 4]) takes 192"),
    ],
)
def test_a_size_mismatch_is_rejected_with_suggestions(tmp_path, size, samples, suggestion):
    (tmp_path / "x.bin").write_bytes(bytes(size))
    with pytest.raises(JaxrefError, match=re.escape(suggestion)) as caught:
        read_raw(tmp_path / "x.bin", X, samples)
    assert f"x.bin: has {size:,} bytes" in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tag": "NHWC", "layout": None}, "write NCHW:NHWC"),
        ({"tag": "OIHW"}, "has different axes"),
        ({"tag": "nChw"}, "a block for each capital"),
        ({"tag": "nchw8c"}, "a block for each capital"),
        ({"tag": "nChw0c"}, "is not a format tag"),
        ({"tag": "abc"}, "has 3 axes"),
        ({"tag": "blocked"}, "unknown size"),
        ({"strides": (1, 1)}, "for each axis"),
        ({"strides": (48, -16, 4, 1)}, "for each axis"),
        ({"strides": (48, 16, 4, 1), "tag": "NHWC"}, "both"),
        ({"shape": (1, 3, 4, 32), "dtype": "u8", "encoding": "nf4"}, "cannot decode the type nf4"),
    ],
)
def test_an_invalid_or_ambiguous_spec_is_rejected(tmp_path, changes, message):
    (tmp_path / "x").write_bytes(bytes(192))
    with pytest.raises(JaxrefError, match=message):
        read_raw(tmp_path / "x", replace(X, **changes))


def test_overlapping_strides_are_not_written(tmp_path):
    with pytest.raises(JaxrefError, match="overlap"):
        write_raw(tmp_path / "x", TensorSpec("x", (2, 2), "f64", strides=(1, 1)), {"x": np.eye(2)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("dtype", "tag"), [("int4", None), ("bf16", "nChw8c"), ("i8", "NHWC")])
def test_unpacking_rows_does_not_load_the_whole_batch(tmp_path, dtype, tag):
    spec, samples = TensorSpec("x", (1, 12, 32, 32), dtype, "NCHW", tag=tag), 4096
    with (tmp_path / "x").open("wb") as file:
        file.truncate(samples * buffer_bytes(spec))
    tracemalloc.start()
    batch = Batch().add_tensors([spec], read_raw(tmp_path / "x", spec, samples), "input")
    rows = batch.get_rows("x", 4000, 4008)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch.samples, rows.shape) == (samples, (8, *spec.shape))
    assert peak < samples * spec.size / 16


def test_boxes_cover_a_tensor_once_and_in_order():
    for shape, max_size in itertools.product(
        [(), (7,), (3, 5, 2), (2, 1, 9), (4, 0)], [1, 4, 11, 99]
    ):
        array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        parts = [array[box].ravel().tolist() for box in split_into_boxes(shape, max_size)]
        assert list(itertools.chain(*parts)) == list(range(array.size))
        assert all(len(part) <= max_size for part in parts)
