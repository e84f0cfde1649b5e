import io
import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from jaxref.api.examples import example

FLOAT, INT8 = example("digits_f32.tosa"), example("digits_int8.tosa")
SHAPE_8D = (2, 1, 3, 2, 1, 2, 3, 2)


@pytest.fixture
def run(jaxref_command, tmp_path, monkeypatch):
    """Run a command line in an empty directory. Return its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FLOAT, "f32.tosa")
    shutil.copy(INT8, "int8.tosa")

    def run_line(line):
        status, *printed = jaxref_command(*line.split())
        return status or 0, "".join(printed)

    return run_line


def load_digits(kind, part):
    return np.load(example(f"digits_{kind}.{part}.npy"))


def write_graph(path, shape, strides=None):
    """Write a oneDNN graph of two outputs: tensor 2 = 0 + 1, and tensor 3 = 0 * 1."""
    dense = [stride // 4 for stride in np.empty(shape, "f4").strides]

    def describe_tensor(id):
        layout = {"shape": shape, "stride": strides if strides and id == 2 else dense}
        return {
            "id": id,
            "dtype": "f32",
            **layout,
            "layout_type": "strided",
            "property_type": "undef",
        }

    operators = [
        {
            "id": id,
            "name": kind,
            "kind": kind,
            "attrs": {},
            "inputs": [describe_tensor(0), describe_tensor(1)],
            "outputs": [describe_tensor(id)],
        }
        for id, kind in ((2, "Add"), (3, "Multiply"))
    ]
    ports = {"input_ports": [0, 1], "output_ports": [2, 3]}
    path.write_text(
        json.dumps({"version": "3.8.0", "engine_kind": "cpu", **ports, "graph": operators})
    )


def test_a_raw_batch_needs_its_sample_count(run):
    load_digits("int8", "input").tofile("in.bin")
    load_digits("int8", "output").tofile("out.dump")
    line = "check int8.tosa --input in.bin --actual out.dump"
    status, text = run(line)
    assert (status, "is it 64 samples (--samples 64)?" in text) == (2, True)
    assert run(f"{line} --samples 64")[0] == 0
    load_digits("int8", "output")[::-1].tofile("out.dump")
    assert run(f"{line} --samples 64")[0] == 1


def test_a_float_dump_of_quantized_values_needs_its_type_and_scale(run):
    load_digits("int8", "input")[0].tofile("in.bin")
    (np.float32(0.17) * (load_digits("int8", "output")[0] - np.float32(3))).tofile("out.bin")
    line = "check int8.tosa --input in.bin --actual out.bin"
    for options, expected_status, message in [
        ("", 2, "has 40 bytes, but 'logits' (int8[1, 10]) takes 10"),
        ("--dtype logits=f32", 2, "is a scale missing?"),
        ("--dtype logits=f32 --scale 0.17 --zero-point 3", 0, "PASS"),
        ("--dtype logits=f32 --scale 0.17 --zero-point 4", 1, "FAIL"),
        (
            "--dtype logits=f32 --scale 0.18 --zero-point 3",
            2,
            "not representable in int8 with scale",
        ),
        (
            "--dtype logits=f32 --scale 0.17 --layout logit=ab",
            2,
            "--layout logit=... applies to no",
        ),
        ("--dtype f32 --dtype i8", 2, "given twice"),
        ("--scale half", 2, "expected a number"),
    ]:
        status, text = run(f"{line} {options}")
        assert (status, message in text) == (expected_status, True), text


def test_an_8d_tensor_goes_through_descriptor_raw_file_and_check(run, tmp_path, rng):
    write_graph(tmp_path / "g.json", SHAPE_8D)
    a, b = rng.integers(-9, 9, (2, *SHAPE_8D)).astype("f4")
    assert (
        "float32[2, 1, 3, 2, 1, 2, 3, 2]  144 elements, 576 bytes"
        in run("info g.json --json spec.json")[1]
    )
    spec = json.loads((tmp_path / "spec.json").read_text())
    spec["tensors"][2] |= {"dtype": "bf16", "strides": None, "tag": "hgfedcba"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "in.bin").write_bytes(a.tobytes() + b.tobytes())
    total, line = (
        a + b,
        "check g.json --spec spec.json --input in.bin --actual out.bin --json r.json",
    )
    for error in (0, 1):
        total[1, 0, 2, 0, 0, 1, 2, 0] += error
        data = total.astype(ml_dtypes.bfloat16).tobytes("F") + (a * b).tobytes()
        (tmp_path / "out.bin").write_bytes(data)
        assert run(line)[0] == error
    [mismatch] = json.loads((tmp_path / "r.json").read_text())["outputs"]["2"]["worst"]
    assert mismatch["index"] == [1, 0, 2, 0, 0, 1, 2, 0]


def test_raw_files_have_the_graph_s_strides_and_may_be_shared_or_reordered(run, tmp_path, rng):
    write_graph(tmp_path / "g.json", (2, 3), strides=[1, 4])
    a, b = rng.random((5, 2, 3), "f4"), rng.random((2, 3), "f4")
    a.tofile("a.bin")
    b.tofile("b.bin")
    inputs = "g.json --input 0=a.bin --input b.bin --samples 5 --shared 1"
    assert run(f"run {inputs} --raw --out out")[0] == 0
    padded = np.zeros((5, 3, 4), "f4")
    padded[..., :2] = (a + b).transpose(0, 2, 1)
    assert (tmp_path / "out/2.bin").read_bytes() == padded.tobytes()
    assert run(f"check {inputs} --actual out")[0] == 0
    np.hstack([(a * b).reshape(5, -1), padded.reshape(5, -1)]).tofile("both.bin")
    assert run(f"check {inputs} --actual 3,2=both.bin")[0] == 0
    assert run(f"check {inputs} --actual both.bin")[0] == 1


@pytest.fixture
def sums(run, tmp_path, rng):
    """A graph, with a batch a of 5, one sample b, their sums, and 5 runs of b + b."""
    write_graph(tmp_path / "g.json", (2, 3))
    a, b = rng.random((5, 2, 3), "f4"), rng.random((2, 3), "f4")
    for name, values in {"a": a, "b": b, "sum": a + b, "runs": np.stack([b + b] * 5)}.items():
        np.save(f"{name}.npy", values)
        values.tofile(f"{name}.bin")
    np.savez("a.npz", a=a)
    assert run("info g.json --json spec.json")[0] == 0


RUN, CHECK = "run g.json --out out", "check g.json --output 2"
BATCH, SINGLE = "--input 0=a.npy --input 1=b.npy", "--input 0=b.npy --input 1=b.npy"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} {BATCH} --samples 3", "--samples 3: the tensors are a batch of 5"),
        (f"{RUN} {BATCH} --samples 3 --raw", "--samples 3: the tensors are a batch of 5"),
        (f"{RUN} {SINGLE} --samples 3", "--samples 3: the tensors are one sample"),
        (f"{CHECK} {BATCH} --actual sum.npy --samples 3", "are a batch of 5"),
        (f"{RUN} {BATCH} --shared 0", "--shared 0: that input is a batch of 5"),
        (f"{RUN} --samples 2 --shared 0", "--shared 0: that input is a batch of 2"),
        (f"{RUN} {BATCH} --shared 2", "--shared 2: the model's inputs are ['0', '1']"),
        (f"{RUN} {SINGLE} --shared 1", "--shared 1: there is no batch"),
        (f"{RUN} {BATCH} --align 8", "--align applies to no tensor"),
        (f"{RUN} {BATCH} --spec spec.json", "--spec applies to no tensor"),
        (f"{CHECK} {BATCH} --actual sum.npy --align 8", "--align applies to no tensor"),
        ("compare a.npy a.npy --samples 5", "--samples applies to no tensor"),
        ("compare a.npy a.npy --align 8", "--align applies to no tensor"),
        ("compare a.npy a.npy --tensor a", "--tensor a has no effect"),
        ("compare a.bin a.npy --tensor a", "--tensor a has no effect"),
        ("compare a.npy a.npy --tensor 0 --spec spec.json", "--spec applies to no tensor"),
    ],
)
def test_an_option_that_would_have_no_effect_is_rejected(run, sums, tmp_path, line, message):
    status, text = run(line)
    assert (status, text.count("\n"), message in text) == (2, 1, True), text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "line",
    [
        f"{RUN} {BATCH} --samples 5 --shared 1",
        f"{RUN} {SINGLE} --samples 1",
        f"{RUN} {BATCH} --raw --align 8 --spec spec.json",
        f"{CHECK} {BATCH} --actual sum.bin --samples 5 --align 8",
        f"{CHECK} {SINGLE} --actual runs.npy --samples 5 --shared 1",
        f"{CHECK} {SINGLE} --actual runs.bin --samples 5",
        "compare a.bin a.npy --samples 5 --align 8",
        "compare a.npy a.npz --tensor a",
    ],
)
def test_an_applicable_option_is_accepted_with_npy_files(run, sums, line):
    status, text = run(line)
    assert status == 0, text


def test_run_writes_a_directory_with_a_descriptor(run, tmp_path):
    options = "--raw --all-tensors --samples 3 --layout act2=nChw8c --align 32"
    assert run(f"run int8.tosa {options} --out raw")[0] == 0
    assert run("run int8.tosa --all-tensors --samples 3 --out npy")[0] == 0
    blocks = np.load("npy/act2.npy").reshape(3, 8, 8, 2, 8).transpose(0, 3, 1, 2, 4)
    assert (tmp_path / "raw/act2.bin").read_bytes() == blocks.tobytes()
    assert {file.suffix for file in (tmp_path / "raw").rglob("*.*")} == {".bin", ".json"}
    assert run("check int8.tosa --input raw/inputs --actual raw")[0] == 0
    assert run("compare raw/act2.bin npy/act2.npy --spec raw/tensors.json --tensor act2")[0] == 0
    assert run("run int8.tosa --raw --layout nothing=ab --out none")[0] == 2
    assert not (tmp_path / "none").exists()


def test_run_packs_and_rounds_its_outputs(run, tmp_path):
    write_graph(tmp_path / "g.json", (2, 3))
    assert run("run g.json --packed --dtype 3=f16 --out out")[0] == 0
    a, b = np.fromfile("out/inputs/inputs.bin", "f4").reshape(2, 6)
    assert (tmp_path / "out/outputs.bin").read_bytes() == (a + b).tobytes() + (a * b).astype(
        "f2"
    ).tobytes()


def test_dpdk_files_round_trip(run, tmp_path):
    quantized, logits = load_digits("int8", "input")[0], load_digits("int8", "output")[0]
    # Each value is 0.5 LSB below its quantized value, so only ties away from zero restore it.
    offsets = quantized + np.float32(128)
    (np.maximum(offsets - 0.5, 0) / 256).tofile("image.bin")
    options = "--dpdk --scale image=0.00390625 --zero-point image=-128 --input image.bin"
    status, text = run(f"run int8.tosa {options} --out test")
    assert (status, "--scale logits=S" in text, (tmp_path / "test").exists()) == (2, True, False)
    options += " --scale logits=0.17 --zero-point logits=3"
    assert (
        "MODEL,test/input.bin,test/output.bin,test/reference.bin"
        in run(f"run int8.tosa {options} --out test")[1]
    )
    reals = np.float32(0.17) * (logits - np.float32(3))
    assert (tmp_path / "test/input.bin").read_bytes() == (offsets / 256).tobytes()
    assert (tmp_path / "test/reference.bin").read_bytes() == reals.tobytes()
    reals.tofile("output.bin")
    (tmp_path / "output.bin.q").write_bytes(logits.tobytes().ljust(128, b"\xff"))
    (tmp_path / "output.bin.q.3").write_bytes(logits[:, ::-1].tobytes())
    for actual, status in [
        ("output.bin", 0),
        ("output.bin.q --align 128", 0),
        ("output.bin.q.3", 1),
    ]:
        assert run(f"check int8.tosa {options} --actual {actual}")[0] == status


def test_compare_reads_raw_files_as_specified(run, tmp_path):
    x = np.arange(24, dtype="f4").reshape(1, 2, 3, 4)
    np.savez("both.npz", x=x, y=x + 1)
    np.save("x.npy", x)
    np.save("bits.npy", x.astype(ml_dtypes.bfloat16))
    x.tofile("x.bin")
    x.transpose(0, 2, 3, 1).astype("f2").tofile("nhwc.bin")
    (2 * x + 5).astype("u1").tofile("uint8.bin")
    for arguments, status in [
        ("x.bin x.npy", 0),
        ("x.bin x.bin", 2),
        ("x.bin x.bin --dtype f32 --shape 1x2x3x4", 0),
        ("nhwc.bin x.npy", 2),
        ("nhwc.bin x.npy --dtype f16", 1),
        ("nhwc.bin x.npy --dtype f16 --layout NHWC", 2),
        ("nhwc.bin x.npy --dtype f16 --layout NCHW:NHWC", 0),
        ("nhwc.bin x.bin --shape [1,2,3,4] --dtype f32 --dtype actual=f16 --layout actual=acdb", 0),
        ("uint8.bin x.npy --dtype u8 --scale 0.5 --zero-point 5", 0),
        ("uint8.bin x.bin --shape 24 --dtype f32 --dtype actual=u8 --scale 0.5 --zero-point 5", 0),
        ("x.bin x.npy --scale 2", 2),
        ("x.npy x.npy --layout acdb", 2),
        ("bits.npy x.npy", 2),
        ("bits.npy x.npy --dtype bf16", 0),
        ("both.npz x.npy", 2),
        ("both.npz x.npy --tensor y --atol 1", 0),
        ("both.npz x.npy --tensor y --json r.json", 1),
    ]:
        actual_status, text = run(f"compare {arguments}")
        assert (actual_status, "internal error" in text) == (status, False), (arguments, text)
    assert json.loads((tmp_path / "r.json").read_text())["mismatches"] == 24


@pytest.mark.parametrize(("order", "dtype"), [("F", "<f4"), ("C", ">f4"), ("F", ">f4")])
def test_fortran_order_and_big_endian_change_nothing(run, order, dtype):
    faulty = load_digits("f32", "output").copy()
    faulty[5, 0, 7] += 1
    for name, values in {
        "in": load_digits("f32", "input"),
        "out": faulty,
        "correct": load_digits("f32", "output"),
    }.items():
        np.save(f"plain_{name}.npy", values)
        np.save(f"variant_{name}.npy", values.astype(dtype, order))
    for line in (
        "check f32.tosa --input {0}_in.npy --actual {0}_out.npy --budget 0",
        "compare {0}_out.npy {0}_correct.npy",
    ):
        status, text = run(line.format("variant"))
        assert (status, text) == run(line.format("plain"))
        assert status == 1


def create_npy_bytes(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue() + bytes(40)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (create_npy_bytes((1,), "|O"), "pickled"),
        (create_npy_bytes((1 << 20, 1 << 20)), "declares 4,398,046,511,104 bytes, but 40 follow"),
        (create_npy_bytes((-1,)), "float32[-1]"),
        (create_npy_bytes((2,), "<U5"), "it holds <U5"),
        (create_npy_bytes((10,))[:30], "not a whole .npy"),
    ],
)
def test_a_bad_npy_file_exits_2(run, tmp_path, content, cause):
    (tmp_path / "bad.npy").write_bytes(content)
    for line in ("compare bad.npy bad.npy", "run f32.tosa --input bad.npy --out out"):
        status, text = run(line)
        assert (status, text.count("\n"), "bad.npy" in text, cause in text) == (2, 1, True, True)


def test_info_lists_what_is_unsupported(run, tmp_path):
    write_graph(tmp_path / "g.json", (2, 3))
    status, text = run("info g.json --workload --json w.json")
    assert (status, "Status: ok" in text) == (0, True)
    assert json.loads((tmp_path / "w.json").read_text())["workload"]["stages"][0]["flops"] >= 12
    (tmp_path / "g.json").write_text(
        (tmp_path / "g.json").read_text().replace("Multiply", "Wildcard")
    )
    status, text = run("info g.json --workload")
    assert (status, "Status: unsupported" in text, "Wildcard" in text) == (2, True, True)
