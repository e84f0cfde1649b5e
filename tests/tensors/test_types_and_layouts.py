import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.tensors import Quantization, TensorSpec, as_dtype, bit_width, convert_layout, limits
from jaxref.tensors.arrays import as_array


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "low", "high"),
    [
        ("i8", np.int8, 8, -128, 127),
        ("U8", np.uint8, 8, 0, 255),
        ("s4", ml_dtypes.int4, 4, -8, 7),
        ("u64", np.uint64, 64, 0, 2**64 - 1),
        ("fp16", np.float16, 16, -65504, 65504),
        ("e5m2", ml_dtypes.float8_e5m2, 8, -57344, 57344),
        ("boolean", np.bool_, 8, False, True),
    ],
)
def test_short_type_names_count_bits(name, dtype, bits, low, high):
    assert (as_dtype(name), bit_width(name), limits(name)) == (dtype, bits, (low, high))


@pytest.mark.parametrize("dtype", ["float", "f8", np.complex64])
def test_an_ambiguous_or_unsupported_type_is_rejected(dtype):
    with pytest.raises(JaxrefError, match="unknown element type"):
        as_dtype(dtype)


@pytest.mark.parametrize(
    ("source", "target", "subscripts"),
    [
        ("NXC", "NCX", "nwc->ncw"),
        ("nchw", "NXC", "nchw->nhwc"),
        ("XIO", "OIDHW", "dhwio->oidhw"),
        ("NCX", "NXC", "nc->nc"),
    ],
)
def test_layouts_convert_as_einsum_does(rng, source, target, subscripts):
    x = rng.random((2, 3, 4, 5, 6)[: subscripts.index("-")])
    np.testing.assert_array_equal(convert_layout(x, source, target), np.einsum(subscripts, x))


@pytest.mark.parametrize(
    ("layout", "message"),
    [("NCW", "has 3 axes"), ("NNHW", "each used once"), ("NXHC", "mixes"), ("OIHW", "different")],
)
def test_an_invalid_layout_is_rejected(layout, message):
    with pytest.raises(JaxrefError, match=message):
        convert_layout(np.zeros((1, 2, 3, 4)), layout, "NCHW")


def test_a_spec_counts_elements_and_packed_bytes_at_any_rank():
    spec = TensorSpec("x", (3,) * 11, "uint4")
    assert (spec.rank, spec.size, spec.nbytes) == (11, 177147, 88574)
    assert TensorSpec("x", (), "f64").nbytes == 8
    with pytest.raises(JaxrefError, match=r"'x'.*negative"):
        TensorSpec("x", (2, -1), "f32")


@pytest.mark.parametrize(
    "quantization",
    [Quantization(0.0), Quantization(np.nan), Quantization((1, 2), 0, 1), Quantization(1, 0, 2)],
)
def test_invalid_quantization_parameters_are_rejected(quantization):
    with pytest.raises(JaxrefError):
        quantization.get_broadcast_parameters((2, 3))


def test_a_pytorch_tensor_keeps_its_narrow_type(peer):
    torch = peer("torch")
    array = as_array(torch.tensor([[1.5, -2], [3, 4]], dtype=torch.bfloat16).T, "x")
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [[1.5, 3], [-2, 4]])


def test_tensors_and_compare_import_no_jax():
    code = "import sys, jaxref.api.compare, jaxref.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
