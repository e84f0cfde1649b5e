import json
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.tensors import Descriptor, Quantization, TensorSpec, dpdk
from jaxref.tensors.level_zero import from_level_zero, to_level_zero

IMAGE = TensorSpec("image", (1, 3, 8, 6), "f16", "NCHW", direction="input", aliases=("x", "x:0"))
RANK_8 = TensorSpec("deep", (2, 1, 3, 1, 2, 2, 1, 5), "int8", direction="output")
# The bits of each Level Zero precision, by its value.
BITS = [0, 32, 16, 16, 8, 32, 16, 8, 1, 16, 32, 4, 4, 0, 8, 64, 64, 64, 4, 8, 8, 8, 2, 2]
RANKS = {
    0: 3,
    1: 4,
    2: 4,
    3: 5,
    4: 5,
    0x40: 4,
    0x60: 1,
    0x80: 3,
    0xC0: 2,
    0xC1: 2,
    0xC2: 2,
    0xC8: 4,
}


def test_a_descriptor_file_round_trips_every_field(tmp_path):
    specs = (
        replace(IMAGE, tag="nChw8c", quantization=Quantization((0.5, 1.0, 2.0), 3, 1)),
        replace(RANK_8, strides=tuple(range(8))),
        TensorSpec("w", (5,), "u8", encoding="int2"),
    )
    Descriptor(specs, 4, 64).write(tmp_path / "x.json")
    assert Descriptor.read(tmp_path / "x.json") == Descriptor(specs, 4, 64)
    saved = json.loads((tmp_path / "x.json").read_text())["tensors"]
    assert [(x["size"], x["nbytes"]) for x in saved] == [(144, 288), (120, 120), (5, 2)]


@pytest.mark.parametrize(
    ("version", "overrides", "message"),
    [(2, {}, "version 2"), (1, {"stride": [1]}, "stride"), (1, {"dtype": "half"}, "'x'.*half")],
)
def test_an_invalid_descriptor_file_is_rejected(tmp_path, version, overrides, message):
    tensors = [{"name": "x", "dtype": "f32", "shape": [2], **overrides}]
    (tmp_path / "x.json").write_text(json.dumps({"version": version, "tensors": tensors}))
    with pytest.raises(JaxrefError, match=message):
        Descriptor.read(tmp_path / "x.json")


def test_level_zero_properties_match_the_driver_s_values():
    spec = replace(IMAGE, tag="NHWC")
    properties = {
        "stype": 0xD,
        "name": "image",
        "type": 0,
        "dims": [1, 3, 8, 6, 1],
        "networkPrecision": 2,
        "networkLayout": 1,
        "devicePrecision": 2,
        "deviceLayout": 2,
        "quantReverseScale": 1.0,
        "quantZeroPoint": 0,
        "dims_count": 4,
        "debug_friendly_name": "image",
        "associated_tensor_names": ["x", "x:0"],
        "associated_tensor_names_count": 2,
    }
    assert to_level_zero(spec) == properties
    assert to_level_zero(replace(IMAGE, strides=(999, 1, 18, 3))) == properties
    assert list(to_level_zero(spec, 1)) == list(properties)[:8]
    assert list(to_level_zero(spec, 2)) == list(properties)[:10]
    assert to_level_zero(replace(IMAGE, tag="nChw16c"))["deviceLayout"] == 0xC8
    assert from_level_zero(properties | {"dims": [1, 3, 8, 6, 0], "networkPrecision": 1}) == spec


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_every_level_zero_precision_and_layout_round_trips(version):
    for precision, bits in enumerate(BITS):
        for layout, rank in RANKS.items():
            dims = [2, 3, 4, 5, 6][:rank] + [1] * ((8 if version == 4 else 5) - rank)
            properties = {"precision": precision, "layout": layout}
            if version < 4:
                network = 0 if layout == 0xC8 else layout
                properties = {
                    "name": "y",
                    "devicePrecision": precision,
                    "networkLayout": network,
                    "deviceLayout": layout,
                }
            properties |= {"type": 1, "dims": dims}
            if not bits:
                with pytest.raises(JaxrefError, match=r"UNKNOWN|DYNAMIC"):
                    from_level_zero(properties)
                continue
            spec = from_level_zero(properties)
            assert (spec.rank, spec.nbytes) == (rank, math.ceil(math.prod(dims) * bits / 8))
            assert properties.items() <= to_level_zero(spec, version).items()


def test_a_spec_that_exceeds_level_zero_s_fields_is_rejected():
    assert from_level_zero(to_level_zero(RANK_8, 4), name="deep") == RANK_8
    for spec, version, message in [
        (RANK_8, 3, "has 8 axes, but version 3 supports 5"),
        (replace(RANK_8, shape=(1,) * 9), 4, "has 9 axes"),
        (replace(RANK_8, shape=(1 << 32,)), 4, "extents"),
        (replace(IMAGE, name="é" * 128), 1, "255 bytes"),
        (replace(IMAGE, strides=(192, 64, 8, 1)), 3, "no Level Zero layout"),
        (replace(IMAGE, tag="NHWC"), 4, "one layout"),
    ]:
        with pytest.raises(JaxrefError, match=message):
            to_level_zero(spec, version)
    for rank, message in [(6, "is truncated"), (3, "padding")]:
        with pytest.raises(JaxrefError, match=message):
            from_level_zero(to_level_zero(IMAGE), rank=rank)


def test_dpdk_io_info_depends_on_the_release():
    spec = replace(RANK_8, quantization=Quantization(0.5, -3))
    info = dpdk.to_io_info(spec)
    assert list(info.values()) == ["deep", 8, list(RANK_8.shape), 1, 120, 120, 0.5, -3]
    assert dpdk.from_io_info(info, "output") == spec
    old_info = dpdk.to_io_info(TensorSpec("y", (3,), "f32"), (23, 11))
    assert (old_info["type"], dpdk.to_io_info(TensorSpec("y", (3,), "f32"))["type"]) == (9, 11)
    with pytest.raises(JaxrefError, match="another release"):
        dpdk.from_io_info(old_info)
    sizes = [dpdk.from_io_info({"name": "", "shape": [], "type": x}).nbytes for x in range(1, 13)]
    assert sizes == [1, 1, 2, 2, 4, 4, 8, 8, 1, 2, 4, 2]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint64"])
def test_dpdk_quantization_matches_exact_rounding_of_the_float32_quotient(rng, dtype):
    real_values = np.float32(
        [*np.arange(-300, 300) * 0.15, *rng.normal(0, 1e4, 200), 0.3 * 0.49999997]
    )
    expected, info = [], np.iinfo(dtype)
    for quotient in map(Fraction, (real_values / np.float32(0.3)).tolist()):
        unclamped = math.floor(abs(quotient) + Fraction(1, 2)) * (1 if quotient > 0 else -1) + 10
        expected.append(min(max(unclamped, info.min), info.max))
    quantized = dpdk.from_float32(real_values, dtype, 0.3, 10)
    assert quantized.tolist() == expected
    assert dpdk.to_float32(quantized, 0.3, 10).tolist() == [
        np.float32(0.3) * (x - 10) for x in expected
    ]


def test_dpdk_neon_legacy_and_float_conversions():
    assert dpdk.from_float32([-0.5, -999], "int8", 1, 10).tolist() == [9, -128]
    assert dpdk.from_float32([-0.5, -999], "int8", 1, 10, neon=True).tolist() == [10, -127]
    assert dpdk.from_float32([1.25], "int8", 2, release=(23, 11)).tolist() == [3]
    assert dpdk.from_float32([1e30], "int64").tolist() == [2**63 - 1]
    assert dpdk.from_float32([2049, 1e9, 2**-24], "f16").tolist() == [2048, np.inf, 2**-24]
    for arguments in [([np.nan], "int8"), ([1], "int8", 0), ([1], "e4m3"), ([1], "f16", 2)]:
        with pytest.raises(JaxrefError):
            dpdk.from_float32(*arguments)
