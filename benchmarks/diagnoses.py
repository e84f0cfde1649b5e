"""The top-1 accuracy of diagnosis: ``python -m benchmarks.diagnoses``.

Every faulty device of fault_cases.py runs at three sizes. Each conforming result is also corrupted
by faults that are not in the catalogue, for which no cause must be reported.
"""

import numpy as np

import jaxref
from benchmarks.fault_cases import CASES


def generate_uncatalogued_faults(expected, rng):
    """Yield ``expected`` corrupted by each of several faults that are not in the catalogue."""
    bits = expected.copy().view(f"u{expected.itemsize}").reshape(-1)
    bits[rng.integers(bits.size)] ^= 1 << (
        0 if expected.dtype.kind in "iu" else 8 * expected.itemsize - 10
    )
    yield "one flipped bit", bits.view(expected.dtype).reshape(expected.shape)
    noise = rng.choice([-1, 0, 1], expected.shape) * (
        1 if expected.dtype.kind in "iu" else 0.05 * np.abs(expected)
    )
    yield "noise", (expected + noise).astype(expected.dtype)
    yield "a constant factor", (expected * 0.9).astype(expected.dtype)
    yield "a row shifted", np.roll(expected, 1, -1)


def main():
    correct_count = case_count = misattributed_count = uncatalogued_count = 0
    for size in (6, 20, 70):
        for index, (cause, make_case) in enumerate(CASES):
            rng = np.random.default_rng([size, index])
            reference, inputs, actual = make_case(rng, size)
            model = jaxref.trace(reference, *inputs)
            causes = [fault.cause for fault in jaxref.check(model, inputs, actual).faults]
            case_count, correct_count = case_count + 1, correct_count + (causes == [cause])
            if causes != [cause]:
                print(f"size {size}: {cause} was diagnosed as {causes}")
            for label, corrupted in generate_uncatalogued_faults(model.run(inputs)["output"], rng):
                for fault in jaxref.check(model, inputs, corrupted).faults:
                    uncatalogued_count, misattributed_count = (
                        uncatalogued_count + 1,
                        misattributed_count + (fault.cause is not None),
                    )
                    if fault.cause is not None:
                        print(f"size {size}, {cause}'s model: {label} diagnosed as {fault.cause}")
    print(f"The correct cause ranked first in {correct_count} of {case_count} cases.")
    print(f"{misattributed_count} of {uncatalogued_count} uncatalogued faults were given a cause.")


if __name__ == "__main__":
    main()
