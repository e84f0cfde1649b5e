"""Running a kernel on all the cases of one shape, and classifying a failure."""

import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from jaxref.api.checking import check
from jaxref.api.model import Model, trace
from jaxref.api.nesting import flatten_results, map_leaves
from jaxref.api.reporting.report import Report
from jaxref.api.sweep.inputs import CONTIGUOUS, InputBuffer, convert_array, generate_floats
from jaxref.api.sweep.shapes import Shape, ShapeSpace
from jaxref.errors import JaxrefError
from jaxref.tensors import is_float
from jaxref.tensors.arrays import as_array

FailureKind = Literal[
    "wrong_result",
    "exception",
    "invalid_output",
    "mutated_input",
    "stale_output",
    "varying_result",
    "state_between_calls",
]


@dataclass(frozen=True)
class Case:
    """One set of input values, in one memory layout."""

    distribution: str
    layout: str = CONTIGUOUS


@dataclass(frozen=True)
class Failure:
    """A call of the kernel that failed."""

    kind: FailureKind
    description: str
    shape: Shape
    case: Case
    inputs: Sequence[np.ndarray] = field(repr=False)
    outputs: Any = field(default=None, repr=False)
    """Copies of the kernel's results, as NumPy arrays, if they were checked."""
    check_report: Report | None = field(default=None, repr=False)
    """The result of ``check`` for them."""
    exception: Exception | None = None


@dataclass
class ShapeOutcome:
    """What the cases of one shape gave, up to the first failure."""

    shape: Shape
    passing_cases: list[Case] = field(default_factory=list)
    inconclusive_reasons: Counter[str] = field(default_factory=Counter)
    failure: Failure | None = None
    trace_error: Exception | None = None
    """The error with which the reference rejects this shape."""


@dataclass
class CaseRunner:
    """A reference, a kernel, and the options that all shapes share."""

    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    space: ShapeSpace
    dtypes: Sequence[np.dtype]
    cases: Sequence[Case]
    repeats: int
    framework: str
    device: Any
    seed: int
    check_options: Mapping[str, Any]
    _example_type: tuple[str, Any] | None = field(default=None, init=False)

    def run_shape(self, shape: Shape, cases: Sequence[Case] | None = None) -> ShapeOutcome:
        """Run ``cases``, by default all, until one fails."""
        outcome = ShapeOutcome(shape)
        model = self._trace_reference(shape)
        if isinstance(model, Exception):
            return replace(outcome, trace_error=model)
        buffers: dict[str, list[InputBuffer]] = {}
        earlier_outputs: set[int] = set()
        for case in cases or self.cases:
            inputs = self._generate_inputs(model, shape, case)
            if case.layout not in buffers:
                buffers[case.layout] = [
                    InputBuffer(case.layout, self.framework, self.device) for _ in inputs
                ]
            for buffer, values in zip(buffers[case.layout], inputs, strict=True):
                buffer.write_values(values)
            call = _KernelCall(self, model, shape, case, inputs, buffers[case.layout])
            result = call.check_repeats(earlier_outputs)
            if isinstance(result, Failure):
                return replace(outcome, failure=result)
            if result.passed:
                outcome.passing_cases.append(case)
            else:
                outcome.inconclusive_reasons[result.result.reasons[0]] += 1
        return outcome

    def _trace_reference(self, shape: Shape) -> Model | Exception:
        """Return the model, or the exception, of any type, with which the reference rejects it."""
        shapes, errors = self.space.get_operand_shapes(shape), []
        # A PyTorch reference needs PyTorch examples, whichever arrays the kernel takes.
        candidates = [("numpy", None), *[("torch", None)] * ("torch" in sys.modules)]
        if self.framework == "torch":
            candidates = [("torch", self.device)]
        for candidate in [self._example_type] if self._example_type else candidates:
            try:
                examples = [
                    convert_array(x, *candidate) for x in map(np.zeros, shapes, self.dtypes)
                ]
                model = trace(self.reference, *examples)
            except Exception as error:
                errors.append(error)
            else:
                self._example_type = candidate
                return model
        for error_with_torch in errors[1:]:
            errors[0].add_note(f"With PyTorch tensors: {error_with_torch}")
        return errors[0]

    def _generate_inputs(self, model: Model, shape: Shape, case: Case) -> list[np.ndarray]:
        """Return values that depend only on the seed, ``shape`` and ``case``."""
        label = zlib.crc32(f"{case.distribution} {case.layout}".encode())
        rng = np.random.default_rng([self.seed, label, *shape.values()])
        # The graph's constraints keep integers valid, as indices and lengths must be.
        has_integers = not all(map(is_float, self.dtypes))
        seeded = model.seeded_inputs(int(rng.integers(2**32))) if has_integers else {}
        return [
            generate_floats(case.distribution, rng, spec.shape, spec.dtype)
            if is_float(spec.dtype)
            else seeded[spec.name]
            for spec in model.inputs
        ]


@dataclass
class _KernelCall:
    """The kernel with the inputs of one case. It never gets ``inputs``, only ``buffers``."""

    runner: CaseRunner
    model: Model
    shape: Shape
    case: Case
    inputs: Sequence[np.ndarray]
    buffers: Sequence[InputBuffer]

    def check_repeats(self, earlier_outputs: set[int]) -> Failure | Report:
        """Check each distinct result of the repeated calls, and add it to ``earlier_outputs``."""
        results: dict[int, Failure | Report] = {}
        for _ in range(self.runner.repeats):
            outputs = self._call_kernel()
            if isinstance(outputs, Failure):
                return outputs
            if (digest := _hash_outputs(outputs)) not in results:
                results[digest] = self._check_outputs(outputs, digest in earlier_outputs)
            failures = [x for x in results.values() if isinstance(x, Failure)]
            if failures and len(results) > 1:
                description = (
                    "returns different results for the same inputs, beyond the bounds: a race,"
                    " uninitialized memory, or state between calls"
                )
                is_checked = failures[0].check_report is not None
                varying = replace(failures[0], kind="varying_result", description=description)
                return varying if is_checked else failures[0]
        earlier_outputs.update(results)
        return min(results.values(), key=lambda x: isinstance(x, Report) and x.passed)

    def _call_kernel(self) -> Any:
        """Return copies of the kernel's results, or a ``Failure``."""
        try:
            # An asynchronous kernel raises only when its results are read.
            results = self.runner.kernel(*(buffer.view for buffer in self.buffers))
            outputs = map_leaves(lambda name, x: np.array(as_array(x, name)), results, "output")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            description = f"raises {error!r} at {frame.filename}:{frame.lineno}"
            return self._create_failure("exception", description, exception=error)
        for spec, buffer in zip(self.model.inputs, self.buffers, strict=True):
            if buffer.is_modified():
                return self._create_failure("mutated_input", f"modifies its input {spec.name!r}")
        return outputs

    def _check_outputs(self, outputs: Any, is_earlier_output: bool) -> Failure | Report:
        options = {**self.runner.check_options, "budget": 0}
        leaves = list(flatten_results(outputs).values())
        shapes, expected = [x.shape for x in leaves], [x.shape for x in self.model.outputs]
        # ``check`` would take an extra leading axis as a batch of results.
        if sorted(shapes) != sorted(expected):
            description = f"returns the shapes {shapes}, but the reference returns {expected}"
            return self._create_failure("invalid_output", description)
        try:
            report = check(self.model, self.inputs, outputs, **options)
        except JaxrefError as error:
            # This raises too if the cause is in the options or the reference.
            check(self.model, self.inputs, self.model.run(self.inputs), **options)
            return self._create_failure("invalid_output", f"returns an invalid result: {error}")
        if report.verdict != "fail":
            return report
        kind: FailureKind = "wrong_result"
        description = "returns a result outside the bounds"
        if not any(x.any() for x in leaves):
            description = "returns only zeros, and the reference does not"
        elif is_earlier_output and sum(x.nbytes for x in leaves) >= 4:
            kind, description = "stale_output", "returns its result for earlier, different inputs"
        return self._create_failure(kind, description, outputs=outputs, check_report=report)

    def _create_failure(self, kind: FailureKind, description: str, **fields: Any) -> Failure:
        return Failure(kind, description, self.shape, self.case, self.inputs, **fields)


def _hash_outputs(outputs: Any) -> int:
    return hash(tuple((x.shape, x.dtype, x.tobytes()) for x in flatten_results(outputs).values()))
