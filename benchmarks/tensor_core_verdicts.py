"""Count incorrect verdicts of jaxref and `torch.testing.assert_close` on simulated tensor cores.

Run `python -m benchmarks.tensor_core_verdicts`. The simulator and the cases were written from the
published arithmetic and the user manual, without jaxref's source, and share no code with it.
"""

import itertools
from collections import Counter, defaultdict, namedtuple

import ml_dtypes
import numpy as np
import torch

import jaxref
from jaxref import ops

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
E4M3, E5M2 = FP8 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
UNITS_16_BIT = {"a100": (8, 24), "ada": (8, 24), "h100": (16, 25), "b200": (16, 25)}
UNITS_8_BIT = {"ada": (16, 13), "h100": (32, 13), "b200": (32, 25)}
UNITS_TF32 = {gpu: (size // 2, bits) for gpu, (size, bits) in UNITS_16_BIT.items()}
# (block size, fraction bits) by operand type and GPU.
UNITS = {
    F16: {"v100": (4, 23), **UNITS_16_BIT},
    BF16: UNITS_16_BIT,
    F32: UNITS_TF32,
    E4M3: UNITS_8_BIT,
    E5M2: UNITS_8_BIT,
}
DISTRIBUTIONS = ["normal", "uniform", "post-ReLU", "outliers", "softmax", "sparse"]
SCHEDULES = ["in order", "reversed", "interleaved", "split 2", "split 7", "tiles of 64"]
M, N = 32, 24
rng = np.random.default_rng(4096)
# `fault_free` is the output without the fault, and None for a conforming kernel.
Case = namedtuple(
    "Case", "group name model inputs actual reference64 allow fault_free", defaults=[(), None]
)


def round_fraction(x, bits, rounding=np.trunc):
    mantissa, exponent = np.frexp(x.astype(F64))
    return np.ldexp(rounding(np.ldexp(mantissa, bits + 1)), exponent - bits - 1)


def get_exponents(x, dtype):
    exponents = np.maximum(np.frexp(x)[1] - 1, ml_dtypes.finfo(dtype).minexp)
    return np.where(x == 0, -400, exponents).astype(np.int32)


def simulate_unit(a, b, gpu, initial=0.0, accumulator=F32):
    """Compute `a @ b + initial` as a chain of the block sums of `gpu`, with K in order."""
    dtype = a.dtype.type
    size, bits = UNITS[dtype][gpu]
    adds_last = gpu == "b200" and dtype in FP8
    a, b = round_fraction(a.T, 10)[:, :, None], round_fraction(b, 10)[:, None, :]
    a_exponents, b_exponents = get_exponents(a, dtype), get_exponents(b, dtype)
    total = np.zeros((a.shape[1], b.shape[2])) + np.asarray(initial, F64)
    for start in range(0, len(a), size):
        block = slice(start, start + size)
        aligned = np.zeros_like(total) if adds_last else total
        largest = (a_exponents[block] + b_exponents[block]).max(0)
        scale = np.ldexp(1.0, bits - np.maximum(largest, get_exponents(aligned, accumulator)))
        exact = (np.trunc(a[block] * b[block] * scale).sum(0) + np.trunc(aligned * scale)) / scale
        result = exact.astype(F16) if accumulator is F16 else round_fraction(exact, min(bits, 23))
        total = ((total + result).astype(F32) if adds_last else result).astype(F64)
    return total.astype(F32)


def run_gemm(a, b, gpu, schedule="in order", initial=0.0, promotion=128):
    """Run a GEMM main loop. fp8 sums are added into float32 every `promotion` terms."""
    order = np.arange(len(b))
    tiles = np.split(order, order[32::32])
    if schedule == "reversed":
        parts = [np.concatenate(tiles[::-1])]
    elif schedule == "interleaved":
        parts = [np.concatenate(tiles[start::2]) for start in range(2)]
    elif schedule == "tiles of 64":
        parts = np.split(order, order[64::64])
    else:
        parts = np.array_split(order, int(schedule[6:]) if "split" in schedule else 1)
    if a.dtype.type in FP8:
        parts = [run for part in parts for run in np.split(part, order[promotion::promotion])]
    total = simulate_unit(a[:, parts[0]], b[parts[0]], gpu, initial)
    return sum((simulate_unit(a[:, part], b[part], gpu) for part in parts[1:] if part.size), total)


def compute_softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def make_operands(distribution, k, dtype, m=M):
    a, b = rng.standard_normal((m, k)), rng.standard_normal((k, N))
    if distribution == "uniform":
        a, b = rng.random((m, k)), rng.random((k, N))
    elif distribution == "post-ReLU":
        a, b = np.maximum(a, 0), 0.1 * b + 0.02
    elif distribution == "outliers":
        a[:, rng.choice(k, 1 + k // 200, replace=False)] *= 60
    elif distribution == "softmax":
        a, b = compute_softmax(3 * a) * (256 if dtype in FP8 else 1), b + rng.standard_normal(N)
    elif distribution == "sparse":
        a, b = a * (rng.random(a.shape) < 0.1), b * (rng.random(b.shape) < 0.5)
    return a.astype(dtype), b.astype(dtype)


def multiply_exactly(a, b):
    return a.astype(F64) @ b.astype(F64)


def apply_gelu(x):
    return torch.nn.functional.gelu(torch.from_numpy(x)).numpy()


def generate_kernels(dtype, k, repeats=1, m=M):
    """Yield a label, two operands, a GPU and a schedule, `repeats` times per distribution."""
    for distribution, gpu in zip(DISTRIBUTIONS * repeats, itertools.cycle(UNITS[dtype])):
        if repeats == 1 or len(UNITS[dtype]) != 5:  # Only 5 GPUs are coprime with 6 distributions.
            gpu = str(rng.choice(list(UNITS[dtype])))
        schedule = str(rng.choice(SCHEDULES, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1]))
        label = f"{gpu} {np.dtype(dtype)} K={k} {distribution}, {schedule}"
        yield label, *make_operands(distribution, k, dtype, m), gpu, schedule


MODELS = {}


def get_model(key, function, *inputs):
    key = (key, *((x.shape, x.dtype) for x in inputs))
    if key not in MODELS:
        MODELS[key] = jaxref.trace(function, *inputs)
    return MODELS[key]


def get_matmul_model(a, b, result=F32):
    return get_model(result, lambda a, b: ops.matmul(a, b, dtype=np.dtype(result).name), a, b)


def generate_gemm_cases():
    for group, dtype, result, lengths in [
        ("float16, float32 result", F16, F32, {72: 1, 1000: 2, 4096: 5, 16384: 1}),
        ("bfloat16, float32 result", BF16, F32, {264: 2, 4096: 3}),
        ("16-bit result", F16, F16, {4096: 3}),
        ("16-bit result", BF16, BF16, {4096: 2}),
        ("fp8, promoted", E4M3, F32, {128: 3, 4096: 3}),
        ("fp8, promoted", E5M2, F32, {4096: 2}),
        ("fp8, promoted", E4M3, BF16, {1024: 3}),
        ("TF32, allowed", F32, F32, {200: 2, 4096: 3}),
    ]:
        for k, repeats in lengths.items():
            for label, a, b, gpu, schedule in generate_kernels(dtype, k, repeats):
                factors, promotion = (a, b), int(rng.choice([32, 64, 128, 128]))
                if dtype is F32 and rng.random() < 0.5:
                    factors = [round_fraction(x, 10, np.rint).astype(F32) for x in factors]
                    label += ", rounded factors"
                actual = run_gemm(*factors, gpu, schedule, promotion=promotion).astype(result)
                label += f", {actual.dtype} result" + f", every {promotion}" * (dtype in FP8)
                model, allow = get_matmul_model(a, b, result), ["tf32"] * (dtype is F32)
                yield Case(group, label, model, [a, b], actual, multiply_exactly(a, b), allow)


def generate_epilogue_cases():
    multiply = lambda a, b, bias=None: ops.matmul(a, b, bias, dtype="float32")
    add_residual = lambda a, b, c: multiply(a, b) + c
    for name, function, shape in [("bias", multiply, N), ("residual", add_residual, (M, N))]:
        for magnitude in [1, 100]:
            for label, a, b, gpu, schedule in generate_kernels(F16, 2048, 2):
                c = (magnitude * rng.standard_normal(shape)).astype(F32)
                model, reference64 = (
                    get_model(name, function, a, b, c),
                    multiply_exactly(a, b) + c,
                )
                for stage, actual in [
                    ("as initial accumulator", run_gemm(a, b, gpu, schedule, c)),
                    ("in the epilogue", run_gemm(a, b, gpu, schedule) + c),
                ]:
                    case_name = f"{label}, {name} RMS {magnitude}"
                    yield Case(f"{name} {stage}", case_name, model, [a, b, c], actual, reference64)
    for name, dtype, result, reference, epilogue in [
        ("ReLU", F16, F32, lambda y, c: ops.relu(y + c), lambda y, c: np.maximum(y + c, 0)),
        ("GELU", BF16, BF16, lambda y, c: ops.gelu(y + c), lambda y, c: apply_gelu(y + c)),
        ("GELU", F16, F32, lambda y, c: ops.gelu(y * c), lambda y, c: apply_gelu(y * c)),
        ("column scales", E4M3, BF16, lambda y, c: y * c, lambda y, c: y * c),
    ]:

        def function(a, b, c, reference=reference, result=result):
            return ops.cast(reference(multiply(a, b), c), dtype=np.dtype(result).name)

        for label, a, b, gpu, schedule in generate_kernels(dtype, 2048, 2):
            c = rng.normal(0, 0.05, N).astype(F32)
            actual = epilogue(run_gemm(a, b, gpu, schedule), c).astype(result)
            model, reference64 = (
                get_model(name, function, a, b, c),
                epilogue(multiply_exactly(a, b), c),
            )
            yield Case(
                "scale, ReLU or GELU", f"{label}, {name}", model, [a, b, c], actual, reference64
            )


def generate_convolution_cases():
    for dtype, result, channels in [(F16, F32, 256), (BF16, BF16, 64), (F32, F32, 64)]:

        def convolve(x, w, result=result):
            return ops.conv(x, w, padding="SAME", dtype=np.dtype(result).name)

        for label, a, b, gpu, schedule in generate_kernels(dtype, 9 * channels, 2, 36):
            x, w = a[:, :channels].reshape(1, 6, 6, channels), b.reshape(3, 3, channels, N)
            padded = np.pad(x[0], [(1, 1), (1, 1), (0, 0)])
            a = np.stack([padded[i : i + 6, j : j + 6] for i in range(3) for j in range(3)], 2)
            if rng.random() < 0.5:
                a, b = a.swapaxes(2, 3), b.reshape(9, channels, N).swapaxes(0, 1)
                label += ", taps innermost"
            a, b = a.reshape(36, -1), b.reshape(-1, N)
            actual, reference64 = (
                run_gemm(a, b, gpu, schedule).astype(result),
                multiply_exactly(a, b),
            )
            outputs = actual.reshape(1, 6, 6, N), reference64.reshape(1, 6, 6, N)
            model, allow = get_model("conv", convolve, x, w), ["tf32"] * (dtype is F32)
            yield Case("convolution as implicit GEMM", label, model, [x, w], *outputs, allow)


def run_flash_attention(q, k, v, gpu, tile):
    maximum, denominator, output = np.full((len(q), 1), -np.inf, F32), F32(0), F32(0)
    for start in range(0, len(k), tile):
        scores = simulate_unit(q, k[start : start + tile].T, gpu) * F32(np.log2(np.e) / 8)
        previous, maximum = maximum, np.maximum(maximum, scores.max(1, keepdims=True))
        weights, rescale = np.exp2(scores - maximum), np.exp2(previous - maximum)
        denominator = denominator * rescale + weights.sum(1, keepdims=True)
        weights = weights.astype(q.dtype)
        output = simulate_unit(weights, v[start : start + tile], gpu, output * rescale)
    return (output * (1 / denominator)).astype(q.dtype)


def generate_attention_cases():
    for dtype, key_count in [(F16, 2048), (BF16, 512)]:
        for gpu, (gain, mean) in itertools.product(UNITS[dtype], [(1, 0), (4, 0), (0.3, 2)]):
            q, tile = rng.normal(0, gain, (16, 64)).astype(dtype), int(rng.choice([64, 128]))
            k, v = rng.normal(mean, 1, (2, key_count, 64)).astype(dtype)
            model = get_model("attention", lambda q, k, v: ops.attention(q, k, v), q, k, v)
            reference64 = multiply_exactly(compute_softmax(multiply_exactly(q, k.T) / 8), v)
            label = f"{gpu} {q.dtype} {key_count} keys, query RMS {gain}, mean {mean}, tile {tile}"
            actual = run_flash_attention(q, k, v, gpu, tile)
            yield Case("flash attention", label, model, [q, k, v], actual, reference64)


def generate_backward_cases():
    for dtype in [F16, BF16, F32]:
        model, allow = None, ["tf32"] * (dtype is F32)
        for label, a, dy, gpu, schedule in generate_kernels(dtype, 4096, 1, 16):
            x, w = a.T.copy(), rng.normal(0, 0.25, (16, N)).astype(dtype)
            model = model or jaxref.trace(lambda x, w: ops.matmul(x, w), x, w).vjp()
            actual = [run_gemm(dy, w.T, gpu), run_gemm(a, dy, gpu, schedule)]
            reference64 = [multiply_exactly(dy, w.T), multiply_exactly(a, dy)]
            actual = [gradient.astype(dtype) for gradient in actual]
            yield Case("backward products", label, model, [x, w, dy], actual, reference64, allow)


def run_faulty_kernels(a, b, gpu, fault_free):
    """Return the output of each faulty kernel that applies to these operands, by fault."""
    index = rng.integers(len(b))
    run_terms = lambda terms: run_gemm(a[:, terms], b[terms], gpu)
    outputs = {
        "dropped term": run_terms(np.r_[:index, index + 1 : len(b)]),
        "doubled term": run_terms(np.r_[: len(b), index]),
        "dropped block of 16": run_terms(np.r_[: len(b) - 16]),
        "+0.1% gain": fault_free * F32(1.001),
        "-0.1% gain": fault_free * F32(0.999),
        "result rounded to bfloat16": fault_free.astype(BF16).astype(F32),
    }
    if a.dtype == F16:
        halves = [simulate_unit(a[:, i::2], b[i::2], gpu).astype(F16) for i in range(2)]
        outputs["float16 accumulator"] = simulate_unit(a, b, gpu, accumulator=F16)
        outputs["float16 split-K workspace"] = np.add(*halves, dtype=F32)
        outputs["factors cast to bfloat16"] = run_gemm(a.astype(BF16), b.astype(BF16), "a100")
    if a.dtype.type in FP8 and gpu != "b200":
        outputs["never promoted"] = simulate_unit(a, b, gpu)
        outputs["promoted every 1,024 terms"] = run_gemm(a, b, gpu, promotion=1024)
    return outputs


def generate_faulty_cases():
    for dtype, family in [(F16, "16-bit"), (BF16, "16-bit"), (E4M3, "fp8"), (F32, "float32")]:
        gpus = ["ada", "h100", "h100", "ada", "b200"] if dtype in FP8 else UNITS[dtype]
        for distribution, gpu in zip(DISTRIBUTIONS + DISTRIBUTIONS[:2], itertools.cycle(gpus)):
            a, b = make_operands(distribution, 4096, dtype)
            label, reference64 = f"{gpu} {a.dtype} {distribution}", multiply_exactly(a, b)
            if dtype is F32:
                rounded = [round_fraction(x, 10, np.rint).astype(F32) for x in (a, b)]
                fault_free, outputs = reference64, {"TF32, truncated": run_gemm(a, b, gpu)}
                outputs["TF32, rounded"] = run_gemm(*rounded, gpu)
            else:
                fault_free = run_gemm(a, b, gpu)
                outputs = run_faulty_kernels(a, b, gpu, fault_free)
            for fault, actual in outputs.items():
                group, model = f"{family}: {fault}", get_matmul_model(a, b)
                yield Case(group, label, model, [a, b], actual, reference64, (), fault_free)


def passes_assert_close(actual, reference64):
    """Apply the default tolerances of `actual.dtype`, with the reference rounded to that type."""
    if isinstance(actual, list):
        return all(map(passes_assert_close, actual, reference64))
    dtype = getattr(torch, actual.dtype.name)
    tensors = [torch.tensor(x.astype(F64)).to(dtype) for x in (actual, reference64)]
    try:
        torch.testing.assert_close(*tensors)
    except AssertionError:
        return False
    return True


def print_table(cases, expected, error_name):
    counts, incorrect_verdicts, causes = defaultdict(Counter), [], []
    for case in cases:
        count = counts[case.group]
        # A search for the cause is slow, so it runs on only two cases in each of these groups.
        has_cause = any(word in case.group for word in ["TF32,", "never", "float16 accumulator"])
        timeout = 30 if expected == "fail" and has_cause and count["cases"] < 2 else 0
        report = jaxref.check(
            case.model, case.inputs, case.actual, allow=case.allow, budget=timeout
        )
        verdict = str(report.verdict)
        is_peer_incorrect = passes_assert_close(case.actual, case.reference64) != (
            expected == "pass"
        )
        count.update(["cases", verdict] + ["assert_close"] * is_peer_incorrect)
        description = f"- {case.group}; {case.name}"
        if timeout:
            causes.append(f"{description}: cause {[fault.cause for fault in report.faults]}")
        if verdict != expected:
            baseline = case.reference64 if case.fault_free is None else case.fault_free
            pair = case.actual, baseline
            x, y = (np.concatenate(list(tensor), axis=None).astype(F64) for tensor in pair)
            size = np.linalg.norm(x - y) / np.linalg.norm(y)
            incorrect_verdicts.append(f"{description}: {verdict}, relative RMS error {size:.1e}")
    counts["**total**"] = sum(counts.values(), Counter())
    columns = ["cases", "fail" if expected == "pass" else "pass", "inconclusive", "assert_close"]
    print(f"| Group | Cases | jaxref {error_name} | Inconclusive | assert_close {error_name} |")
    print("|---|---|---|---|---|")
    for group, count in counts.items():
        print(f"| {group} | {' | '.join(str(count[column]) for column in columns)} |")
    print("", *incorrect_verdicts, "", *causes, sep="\n", flush=True)


def generate_conforming_cases():
    yield from generate_gemm_cases()
    yield from generate_epilogue_cases()
    yield from generate_convolution_cases()
    yield from generate_attention_cases()
    yield from generate_backward_cases()


if __name__ == "__main__":
    print_table(generate_conforming_cases(), "pass", "false alarms")
    print_table(generate_faulty_cases(), "fail", "misses")
