"""Running the kernels of ``cases.py``, and checking their outputs live or from a recording."""

import jax
import numpy as np

import jaxref
from benchmarks.gpu.cases import compute_checksum, get_cases, to_torch


def select_platform(platform):
    jax.config.update("jax_platforms", platform)


def decide_outcome(case, inputs, outputs, hardware):
    """Return ``"pass"``, ``"named"`` for an expected rejection, or the unexpected outcome."""
    model = case.trace_model()
    allow = ["tf32"] * case.uses_tf32
    report = jaxref.check(model, inputs, outputs, allow=allow, budget=0)
    if "unpromoted" not in case.family or report.verdict != "fail":
        return report.verdict
    [fault] = jaxref.check(model, inputs, outputs).faults
    if fault.cause != "tensor_core":
        return "fail, with no cause"
    under_profile = jaxref.check(model, inputs, outputs, profile=hardware, budget=0)
    return "named" if under_profile.passed else "fail under the profile"


def run_and_check(names, hardware, device="cuda"):
    """Return, by case, the outcome on ``device``, and the arrays to record."""
    outcomes, arrays = {}, {}
    for name in names:
        case = get_cases()[name]
        inputs = case.generate_inputs()
        tensors = [to_torch(x, device) for x in inputs]
        try:
            outputs = case.run_kernel(tensors)
        except Exception as error:
            outcomes[name] = f"not run: {str(error).splitlines()[0]}"
            continue
        outcomes[name] = decide_outcome(case, tensors, outputs, hardware)
        arrays[f"{name}:checksum"] = np.uint32(compute_checksum(inputs))
        # float32 holds every output type exactly.
        arrays |= {f"{name}:{i}": x.detach().float().cpu().numpy() for i, x in enumerate(outputs)}
    return outcomes, arrays


def list_recorded_cases(recording):
    return [key.removesuffix(":checksum") for key in recording if key.endswith(":checksum")]


def load_recorded_case(name, recording):
    """Return the case, its inputs and its recorded outputs."""
    case = get_cases()[name]
    inputs = case.generate_inputs()
    if compute_checksum(inputs) != recording[f"{name}:checksum"]:
        raise ValueError(f"{name}: this NumPy generates other inputs than the recording's did")
    specs = enumerate(case.trace_model().outputs)
    return case, inputs, [recording[f"{name}:{i}"].astype(spec.dtype) for i, spec in specs]


def check_recording(names, hardware, recording):
    """Return the outcome of each recorded case."""
    return {name: decide_outcome(*load_recorded_case(name, recording), hardware) for name in names}
