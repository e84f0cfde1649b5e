import json
import math

import ml_dtypes
import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.tensors import (
    Descriptor,
    TensorSpec,
    dtypes,
    get_element_type,
    limits,
    read_raw,
    write_raw,
)
from jaxref.tensors.conversion import round_to_nearest
from jaxref.tensors.dtypes import ELEMENT_TYPES, get_overflow_threshold
from jaxref.tensors.files import from_storage
from jaxref.tensors.io.archives import read_safetensors
from jaxref.tensors.io.files import read_npy, write_npy_files

NARROW_TYPES = [dtype.name for dtype in ELEMENT_TYPES if dtype.itemsize <= 2 and dtype.kind != "b"]
# Types that are not in the table, with the other widths and combinations of special values.
ADDED_TYPES = ["uint2", "int2", "float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fnuz"]


@pytest.fixture
def add_type(monkeypatch):
    """Return a function that adds one entry to the table for the duration of the test."""
    monkeypatch.setattr(dtypes, "ELEMENT_TYPES", dict(dtypes.ELEMENT_TYPES))
    monkeypatch.setattr(dtypes, "_TYPES_BY_NAME", dict(dtypes._TYPES_BY_NAME))
    return lambda name, *aliases: dtypes._add_element_type(getattr(ml_dtypes, name), *aliases)


def decode_bit_patterns(dtype, bits):
    with np.errstate(invalid="ignore"):
        return np.arange(1 << bits).astype(f"u{dtype.itemsize}").view(dtype).astype("f8")


@pytest.mark.parametrize("name", NARROW_TYPES + ADDED_TYPES)
def test_record_matches_the_enumerated_bit_patterns(add_type, name):
    if name in ADDED_TYPES:
        add_type(name)
    record = get_element_type(name)
    values = decode_bit_patterns(record.dtype, record.bits)
    finite = np.unique(values[np.isfinite(values)])
    # Too few bits would omit values, and too many would repeat them.
    all_values = decode_bit_patterns(record.dtype, 8 * record.dtype.itemsize)
    assert set(finite) == set(all_values[np.isfinite(all_values)])
    assert np.isfinite(values).sum() == finite.size + record.has_negative_zero

    assert record.kind == ("integer" if (finite == np.rint(finite)).all() else "float")
    assert (record.min_value, record.max_value) == (finite[0], finite[-1])
    assert (record.has_infinity, record.has_nan) == (np.isinf(values).any(), np.isnan(values).any())
    assert record.has_negative_zero == np.signbit(values[values == 0]).any()
    assert (finite.astype(record.storage_dtype).astype("f8") == finite).all()
    assert not get_element_type(record.storage_dtype).is_packed
    assert (record.storage_dtype != record.dtype) == record.is_packed
    if record.kind == "integer":
        return
    positive = finite[finite > 0]
    assert record.epsilon == positive[positive > 1][0] - 1
    assert 2**record.fraction_bits == ((positive >= 1) & (positive < 2)).sum()
    # The smallest normal value has the exponent field 1 and the fraction field 0.
    assert record.smallest_normal == values[1 << record.fraction_bits]
    assert record.max_exponent == math.floor(math.log2(positive[-1]))
    assert get_overflow_threshold(name) == positive[-1] + (positive[-1] - positive[-2]) / 2


@pytest.mark.parametrize(("bits", "fraction_bits", "bias"), [(32, 23, 127), (64, 52, 1023)])
def test_wide_records_match_ieee_754_and_twos_complement(bits, fraction_bits, bias):
    record = get_element_type(f"f{bits}")
    assert (record.bits, record.fraction_bits) == (bits, fraction_bits)
    assert (record.min_exponent, record.max_exponent) == (1 - bias, bias)
    assert record.max_value == -record.min_value == (2 - 2.0**-fraction_bits) * 2.0**bias
    assert record.has_infinity and record.has_nan and record.has_negative_zero
    assert limits(f"i{bits}") == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert limits(f"u{bits}") == (0, 2**bits - 1)


@pytest.mark.parametrize(
    ("name", "values", "packed_hex", "expected_limits"),
    [
        ("uint2", [1, 2, 3, 0, 2], "39 02", (0, 3)),
        ("int2", [1, -2, -1, 0, -2], "39 02", (-2, 1)),
        ("float4_e2m1fn", [0.5, -6, 1.5], "f1 03", (-6, 6)),
        # The bit patterns are 001100, 111111, 000001, 101101 and 010000.
        ("float6_e3m2fn", [1, -28, 0.0625, -1.25, 2], "cc 1f b4 10", (-28, 28)),
    ],
)
def test_one_entry_adds_a_type_to_every_file_format(
    tmp_path, add_type, name, values, packed_hex, expected_limits
):
    with pytest.raises(JaxrefError, match="unknown element type"):
        limits(name)
    add_type(name, "new")
    assert limits("new") == expected_limits
    spec, packed = TensorSpec("x", (len(values),), "new"), bytes.fromhex(packed_hex)

    Descriptor((spec,)).write(tmp_path / "x.json")
    assert Descriptor.read(tmp_path / "x.json").tensors == (spec,)
    entry = json.loads((tmp_path / "x.json").read_text())["tensors"][0]
    assert (entry["dtype"], entry["nbytes"]) == (name, len(packed))

    write_raw(tmp_path / "x.bin", spec, {"x": np.float32([values, values])}, samples=2)
    assert (tmp_path / "x.bin").read_bytes() == packed * 2
    array = np.asarray(read_raw(tmp_path / "x.bin", spec, samples=2)["x"])
    assert array.astype("f8").tolist() == [values, values]

    write_npy_files(tmp_path, {"x": array[0]})
    assert from_storage(read_npy(tmp_path / "x.npy"), spec.dtype).astype("f8").tolist() == values

    entry = {"dtype": "NEW", "shape": spec.shape, "data_offsets": [0, len(packed)]}
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + packed)
    assert read_safetensors(tmp_path / "x.safetensors")["x"].astype("f8").tolist() == values


def test_an_added_float_type_rounds_ties_to_even_and_rejects_nan(tmp_path, add_type):
    add_type("float4_e2m1fn")
    spec = TensorSpec("x", (2,), "float4_e2m1fn")
    rounded = round_to_nearest(np.array([0.25, 0.75, 1.25, 2.5, 2.5 + 1e-12, 5, 99]), spec.dtype)
    assert rounded.astype("f8").tolist() == [0, 1, 1, 2, 3, 4, 6]
    with pytest.raises(JaxrefError, match=r"nan at \[1\]"):
        write_raw(tmp_path / "x.bin", spec, {"x": np.float32([1, np.nan])})
