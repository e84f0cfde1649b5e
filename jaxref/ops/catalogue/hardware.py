"""Variants that are the arithmetic of real hardware. The built-in profiles apply them."""

import numpy as np

from jaxref.ops.arithmetic import add
from jaxref.ops.catalogue.entry import CONTRACTIONS, Call, variant
from jaxref.ops.catalogue.floats import TF32_ADVICE
from jaxref.ops.core.rounding import F32, F64, Tensor
from jaxref.ops.core.tensor_cores import PROMOTION_INTERVAL, TENSOR_CORES, find_tensor_cores
from jaxref.ops.movement import reshape, transpose
from jaxref.ops.quantization import cast
from jaxref.ops.reduction import reduce_sum

_ARTICLES = {"v100": "a", "a100": "an", "ada": "an", "h100": "an", "b200": "a"}
_PART_COUNTS = {f"split{count}": count for count in (2, 4, 8, 16)}
_FP8_ADVICE = (
    "The sums of fp8 products keep 13 fraction bits, and are promoted too rarely or never. A"
    f" conforming kernel adds them into a float32 accumulator at least every {PROMOTION_INTERVAL}"
    " terms: pass use_fast_accum=False to torch._scaled_mm, or"
    f" a max_num_imprecise_acc of at most {PROMOTION_INTERVAL} to Triton's tl.dot"
)


def list_schedules(hardware: str) -> list[str]:
    """Return the forms of ``tensor_core`` that sum in a non-default order on ``hardware``."""
    is_narrow = any(unit.needs_promotion for unit in TENSOR_CORES[hardware].values())
    return [f"{hardware}_{each}" for each in ("bias_first", *(_PART_COUNTS if is_narrow else ()))]


def _describe_match(form: str, dtypes: list[np.dtype], bit_exact: bool) -> str | None:
    (hardware, _, schedule), units = form.partition("_"), find_tensor_cores(*dtypes)
    # Units differ only in the last bits, so without a bit-exact match only fp8 is identifiable.
    if hardware not in units or not (bit_exact or units[hardware].needs_promotion):
        return None
    match = "bit-exact with" if bit_exact else "consistent with"
    order = "K summed in order" + ", starting from the bias" * bool(schedule)
    order = f"K split into {_PART_COUNTS[schedule]} parts" if schedule in _PART_COUNTS else order
    gpu = f"{_ARTICLES[hardware]} {hardware.capitalize()}"
    sentences = [f"The result is {match} {gpu} tensor core, {order}"]
    sentences += [
        f"{name.capitalize()} has the same arithmetic"
        for name, unit in units.items()
        if unit == units[hardware] and name != hardware
    ]
    if dtypes[0] == F32:
        sentences += ["The float32 factors are truncated to TF32", TF32_ADVICE]
    return ". ".join([*sentences, *[_FP8_ADVICE] * units[hardware].needs_promotion])


def _split_inner_axis(x: Tensor, axis: int, part_count: int, rank: int) -> Tensor:
    """Split ``axis``, -1 or -2, and put its parts on a new leading axis, before ``rank`` others."""
    shape, axis = [1] * (rank - x.ndim) + list(x.shape), rank + axis
    shape[axis : axis + 1] = part_count, shape[axis] // part_count
    order = [axis, *(each for each in range(rank + 1) if each != axis)]
    return transpose(reshape(x, shape=shape), order=order)


@variant(
    *CONTRACTIONS,
    forms=(*TENSOR_CORES, *(form for name in TENSOR_CORES for form in list_schedules(name))),
    describe=_describe_match,
    is_hardware=True,
)
def tensor_core(call: Call, form: str) -> Tensor | None:
    """The products are summed by an NVIDIA tensor core, float32 as TF32."""
    (hardware, _, schedule), (a, b) = form.partition("_"), list(call.tensors.values())[:2]
    unit = find_tensor_cores(a.dtype, b.dtype).get(hardware)
    is_wide = call["accumulator"] is not None and call["accumulator"] == F64
    if unit is None or is_wide or call["hardware"] is not None:
        return None
    changes = {"hardware": hardware, "accumulator": None}
    if call.operator != "matmul":
        return None if schedule else call(**changes)
    if schedule == "bias_first":
        return None if call["bias"] is None else call(**changes)
    if not schedule and call["bias"] is None:
        return call(**changes)
    if schedule:
        count, rank = _PART_COUNTS[schedule], max(a.ndim, b.ndim)
        a_axis, b_axis = -1 - call["transpose_a"], -2 + call["transpose_b"]
        if not unit.needs_promotion or min(a.ndim, b.ndim) < 2:
            return None
        if a.shape[a_axis] % count or a.shape[a_axis] // count <= PROMOTION_INTERVAL:
            return None
        a, b = _split_inner_axis(a, a_axis, count, rank), _split_inner_axis(b, b_axis, count, rank)
    sums = call(a=a, b=b, bias=None, dtype=F32, **changes)
    sums = reduce_sum(sums, axis=0) if schedule else sums
    # Most kernels add the bias in their epilogue.
    return cast(sums if call["bias"] is None else add(sums, call["bias"]), dtype=call.dtype)
