import json
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.tensors.arrays import as_array
from jaxref.tensors.dtypes import ELEMENT_TYPES
from jaxref.tensors.files import from_storage
from jaxref.tensors.io.archives import read_npz, read_safetensors
from jaxref.tensors.io.files import list_tensor_files, read_npy, stage_directory, write_npy_files


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_type_round_trips_through_a_npy_file(tmp_path, dtype):
    values = np.array([[0, 1, 7], [3, 2, 1]]).astype(dtype)
    write_npy_files(tmp_path, {"x": values})
    actual = from_storage(read_npy(tmp_path / "x.npy"), dtype)
    assert (actual.dtype, actual.tolist()) == (dtype, values.tolist())


def test_tensor_names_round_trip_and_stay_inside_the_directory(tmp_path):
    names = ["../up", "/root", "a/b:0", "..", ".hidden", "%2E", "a b", "é\n", "x.npy", "a\\b"]
    write_npy_files(tmp_path / "out", {name: np.array(index) for index, name in enumerate(names)})
    assert {file.parent for file in tmp_path.rglob("*.npy")} == {tmp_path / "out"}
    (tmp_path / "out" / "._x.npy").write_bytes(b"macOS resource fork")
    actual = {
        name: int(read_npy(file)) for name, file in list_tensor_files(tmp_path / "out", ".npy")
    }
    assert actual == {name: index for index, name in enumerate(names)}


def test_a_failed_write_creates_no_files(tmp_path):
    with pytest.raises(ZeroDivisionError), stage_directory(tmp_path / "out") as staging_directory:
        (staging_directory / "half").write_text("written")
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_memory_mapped(tmp_path, save):
    large, small = np.arange(1 << 21, dtype="i4"), np.asfortranarray(np.eye(2, 3, dtype=">f4"))
    save(tmp_path / "x.npz", **{"a/large": large, "small": small})
    tracemalloc.start()
    actual = read_npz(tmp_path / "x.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 8
    np.testing.assert_equal(actual, {"a/large": large, "small": small})


def test_a_corrupt_npz_is_rejected(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, x=np.zeros(100))
    content = path.read_bytes()
    for corrupted in (b"", content[:-30], content[:400] + b"\1" + content[401:]):
        path.write_bytes(corrupted)
        with pytest.raises(JaxrefError, match=r"x\.npz: not a whole \.npz"):
            read_npz(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "no tensor at all")
    with pytest.raises(JaxrefError, match=r"notes\.txt: not a whole \.npy"):
        read_npz(path)


def test_files_written_by_the_safetensors_library_are_read_correctly(tmp_path, peer):
    torch, library = peer("torch"), peer("safetensors.torch")
    names = ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    values = torch.tensor([[0, 1.5, 3], [4, 5, 96]])
    tensors = {name: values.to(getattr(torch, name)) for name in names}
    library.save_file(tensors, tmp_path / "x.safetensors", {"made": "here"})
    actual = read_safetensors(tmp_path / "x.safetensors")
    assert {name: (x.dtype.name, x.tolist()) for name, x in actual.items()} == {
        name: (name, x.tolist()) for name, x in tensors.items()
    }


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 1 << 42]},
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "C64", "shape": [2], "data_offsets": [0, 16]},
        {"dtype": "F32"},
    ],
)
def test_an_inconsistent_safetensors_header_is_rejected(tmp_path, entry):
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(JaxrefError, match=r"not a whole \.safetensors"):
        read_safetensors(tmp_path / "x.safetensors")


@pytest.mark.parametrize(("dtype", "size"), [("F8_E8M0", 4), ("F4", 2), ("C64", 32)])
def test_an_unsupported_safetensors_type_is_an_error_only_if_it_is_used(tmp_path, dtype, size):
    entries = {
        "y": {"dtype": "I8", "shape": [2], "data_offsets": [0, 2]},
        "scale": {"dtype": dtype, "shape": [4], "data_offsets": [2, 2 + size]},
    }
    header, path = json.dumps(entries).encode(), tmp_path / "x.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\x05\xff" + bytes(size))
    assert jaxref.compare(path, np.int8([5, -1]), tensor="y").passed
    with pytest.raises(UnsupportedError, match=f"x.safetensors: tensor 'scale' .* '{dtype}'"):
        jaxref.compare(path, np.int8([5, -1]), tensor="scale")


@pytest.mark.parametrize("other", ["text", {"a": 1}, np.datetime64(0, "s"), np.zeros(1, "f4,i4")])
def test_an_unsupported_npz_member_is_an_error_only_if_it_is_used(tmp_path, other):
    np.savez(path := tmp_path / "x.npz", y=np.int8([5, -1]), other=other)
    assert jaxref.compare(path, np.int8([5, -1]), tensor="y").passed
    with pytest.raises(UnsupportedError, match=r"x\.npz: other\.npy: it holds"):
        jaxref.compare(path, np.int8([5, -1]), tensor="other")


def test_float8_e5m2_is_read_as_numpy_saves_it(tmp_path):
    dtype = np.dtype(ml_dtypes.float8_e5m2)
    np.save(tmp_path / "x.npy", np.array([1.5, -96], dtype))
    assert from_storage(read_npy(tmp_path / "x.npy"), dtype).tolist() == [1.5, -96]


def test_a_strided_pytorch_tensor_of_one_element_is_converted(peer):
    column = peer("torch").arange(10.0).reshape(1, 10)[:, 3]
    assert as_array(column, "x").tolist() == [3]
