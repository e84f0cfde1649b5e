"""Files as users save them are accepted, and an option with no effect is an error."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxref
from benchmarks.tosa_writer import create_single_op_graph, write_graph

X, T, Y = np.float32([[-2.5, -1, 0.25, 6.5], [-2, -1, 1, 7], [2, 1, 1, 7]])
CHECK = "check model.json --input x.npy --actual y.npy"


def save_tensors(kind, **tensors):
    """Save ``tensors`` in one archive or directory, and return its name."""
    if kind == "npz":
        np.savez("dump.npz", **tensors)
        return "dump.npz"
    Path("dump").mkdir(exist_ok=True)
    for name, values in tensors.items():
        np.save(f"dump/{name}.npy", values) if kind == "npy" else values.tofile(f"dump/{name}.bin")
    return "dump"


@pytest.mark.parametrize("kind", ["npz", "npy", "bin"])
@pytest.mark.parametrize("names", [("x", "t", "y"), ("in0", "mid", "out0")])
def test_one_source_may_hold_inputs_and_outputs(run_line, kind, names):
    Path("names.json").write_text('{"in0": "x", "mid": "t", "out0": "y"}')
    options = "--budget 0" + " --names names.json" * ("mid" in names)
    for error in (0, 1):
        source = save_tensors(kind, **dict(zip(names, (X, T, Y + error), strict=True)))
        status, text = run_line(f"check model.json --input {source} --actual {source} {options}")
        assert (status, "2 tensors" in text) == (error, True), text


def test_run_may_write_beside_its_inputs_repeatedly(run_line):
    save_tensors("npy", x=X)
    for _ in range(2):
        assert run_line("run model.json --input dump --out dump")[0] == 0
    assert np.load("dump/y.npy").tolist() == Y.tolist()


def test_python_takes_one_mapping_for_inputs_and_outputs(run_line):
    model, archive = jaxref.load("model.json"), np.load(save_tensors("npz", x=X, y=Y))
    assert jaxref.check(model, archive, archive).passed
    with pytest.raises(jaxref.JaxrefError, match="input 'x', but its values differ"):
        jaxref.check(model, X + 1, archive)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("--input dump.npz --actual y.npy", "no input 'typo'"),
        ("--input x.npy --actual dump.npz", "no tensor 'typo'"),
        ("--input x.npy --input y=y.npy --actual y.npy", "no input 'y'"),
    ],
)
def test_an_unknown_or_misplaced_tensor_is_still_an_error(run_line, sources, message):
    save_tensors("npz", x=X, y=Y, typo=T)
    status, text = run_line(f"check model.json {sources}")
    assert (status, message in text) == (2, True), text


@pytest.mark.parametrize("sample_count", [1, 5000])
def test_float64_and_int64_files_are_accepted_if_no_value_changes(run_line, sample_count):
    np.save("x.npy", np.tile(X, (sample_count, 1)).astype(np.float64))
    actual = np.tile(Y, (sample_count, 1)).astype(np.int64)
    np.save("y.npy", actual)
    assert run_line(CHECK)[0] == 0
    for value, expected in ((2**24, 1), (2**24 + 1, 2)):
        actual[-1, 2] = value
        np.save("y.npy", actual)
        status, text = run_line(f"{CHECK} --budget 0")
        assert status == expected
    assert f"16777217 at [{sample_count - 1}, 2]" in text
    assert "astype(np.float32)" in text


@pytest.mark.parametrize(
    ("dtype", "accepted", "rejected"),
    [
        ("int8", np.int64([-128, 127]), np.int64([0, 128])),
        ("uint64", np.int64([0, 2**63 - 1]), np.int64([0, -1])),
        ("int32", np.float64([-3, 2**31 - 1]), np.float64([0, np.nan])),
        ("bool", np.int64([0, 1]), np.int64([0, 2])),
        ("bfloat16", np.float64([np.inf, 1 + 2**-7]), np.float64([0, 1 + 2**-8])),
        ("float32", np.float64([-np.inf, 2.0**127]), np.float64([0, 2.0**128])),
    ],
)
def test_python_converts_only_exact_values(dtype, accepted, rejected):
    model = jaxref.trace(lambda x: jaxref.ops.identity(x), jaxref.TensorSpec("x", (2,), dtype))
    result = model.run(accepted)["output"]
    assert (result.dtype.name, result.tolist()) == (dtype, accepted.tolist())
    with pytest.raises(jaxref.JaxrefError, match=r"input 'x'.* at \[1\].*astype"):
        model.run(rejected)


@pytest.mark.parametrize(
    ("line", "has_hint"),
    [
        ("check model.json --input x.npy --actual y_big.bin --budget 0", True),
        ("check model.json --input x.npy --actual y_swapped.npy --budget 0", True),
        ("check model.json --input x_big.bin --actual y.npy --budget 0", True),
        ("check model.json --input x.npy --actual x.bin --budget 0", False),
        ("compare y_big.bin y.npy", True),
        ("compare y.npy y_big.bin", True),
        ("compare x.bin y.npy", False),
    ],
)
def test_reversed_bytes_get_a_hint(run_line, line, has_hint):
    X.tofile("x.bin")
    X.astype(">f4").tofile("x_big.bin")
    Y.astype(">f4").tofile("y_big.bin")
    np.save("y_swapped.npy", Y.byteswap())
    status, text = run_line(line)
    assert (status, text.count("byte order")) == (1, has_hint), text


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("run model.json --input x.npy --seed 0 --out out", "--seed"),
        ("run desc.json --seed 1 --out out", "--seed"),
        ("run model.json --neon --out out", "--neon"),
        ("run model.json --dpdk --dtype f16 --out out", "--dtype"),
        ("suite desc.json --seed 1", "seed"),
        (f"{CHECK} --seed 1", "--seed"),
        (f"{CHECK} --dpdk", "--dpdk"),
        (f"{CHECK} --force", "--force"),
        (f"{CHECK} --allow tf32 --rtol 0.1", "tf32"),
        (f"{CHECK} --budget 0 --save-profile out", "--save-profile"),
        (f"{CHECK} --names names.json", "name map"),
        ("check model.json --target tosa --names names.json", "name map"),
        ("info model.json --option level=none --option level=8k", "level=none"),
        ("info model.json --dt f32 --option dt=bf16", "--option dt"),
        ("--coordinator localhost:0 compare x.npy x.npy", "--coordinator"),
    ],
)
def test_an_option_with_no_effect_is_an_error(run_line, line, option):
    Path("names.json").write_text('{"out0": "y"}')
    test = {"tosa_file": "model.json", "ifm_name": ["x"], "ifm_file": ["x.npy"]}
    Path("desc.json").write_text(json.dumps(test))
    status, text = run_line(line)
    assert (status, text.count("\n"), option in text) == (2, 1, True), text
    assert not Path("out").exists()


@pytest.mark.parametrize(("last", "expected"), [(np.nan, 3), (np.inf, 0), (1, 0)])
def test_comparing_only_nans_gives_no_verdict(run_line, last, expected):
    np.save("x.npy", np.float32([np.nan, np.nan, last]))
    assert run_line("compare x.npy x.npy")[0] == expected


def test_dpdk_quantizers_differ_at_ties_and_at_the_lowest_value(run_line):
    write_graph(create_single_op_graph("IDENTITY", ["x i8 3"], "y i8 3"), path=Path("copy.json"))
    np.float32([-0.5, -200, 3]).tofile("input.bin")
    options = "copy.json --dpdk --scale 1 --zero-point 10 --input input.bin"
    # Scalar code: round(-0.5) + 10 = 9, and -128. NEON code: round(9.5) = 10, and -127.
    for flag, reals in (("", [-1, -138, 3]), ("--neon", [0, -137, 3])):
        assert run_line(f"run {options} {flag} --out out")[0] == 0
        assert np.fromfile("out/reference.bin", "f4").tolist() == reals
        np.float32(reals).tofile("output.bin")
        assert run_line(f"check {options} {flag} --actual output.bin")[0] == 0
    status, text = run_line(f"check {options} --actual output.bin --budget 0")
    assert (status, "add --neon" in text) == (1, True)


@pytest.mark.parametrize(
    ("element", "value", "flag", "expected"),
    [
        ("i8", 3e9, "", 3),
        ("i8", 3e9, "--neon", 0),
        ("i32", -4e4, "--neon", 2),
        ("i32", -4e4, "", 0),
    ],
)
def test_dpdk_conversions_that_are_undefined_or_defective_give_no_reference(
    run_line, element, value, flag, expected
):
    block = create_single_op_graph("IDENTITY", [f"x {element} 1"], f"y {element} 1")
    write_graph(block, path=Path("copy.json"))
    np.float32([value]).tofile("input.bin")
    status, _ = run_line(f"run copy.json --dpdk {flag} --scale 1 --input input.bin --out out")
    assert (status, Path("out").exists()) == (expected, expected == 0)


@pytest.mark.parametrize("option", ["--rtol 0.1", "--allow tf32"])
def test_an_option_for_floats_is_rejected_on_an_integer_model(run_line, option):
    stem = str(jaxref.example("digits_int8.tosa")).removesuffix(".tosa")
    line = f"check {stem}.tosa --input {stem}.input.npy --actual {stem}.output.npy {option}"
    status, text = run_line(line)
    assert status == 2
    assert f"{option.split()[0]} has no effect" in text
