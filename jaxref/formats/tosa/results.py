"""Running a TOSA test and writing its outputs, as Arm's reference model does."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path

import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.formats import read_model
from jaxref.formats.tosa.descriptor import read_descriptor
from jaxref.formats.tosa.file import TosaFile
from jaxref.tensors.io.files import stage_directory
from jaxref.tensors.io.outputs import OverwritePolicy


class Status(Enum):
    """The outcome of running a test's graph."""

    VALID = auto()
    UNPREDICTABLE = auto()
    ILLEGAL = auto()
    """It violates an ERROR_IF rule: the one that the test names, if it names one."""
    FAILED = auto()
    """Any other error."""


def write_results(
    path: Path, run_file: Callable[[TosaFile], Mapping[str, np.ndarray]], level: str = "8k"
) -> tuple[Status, str | None]:
    """Run the test that ``path`` describes, and write its outputs beside it as Arm's tools do."""
    descriptor = None
    try:
        descriptor = read_descriptor(path)
        test = read_model(path, {"level": level})
        if descriptor is None or not isinstance(test, TosaFile):
            raise JaxrefError(f"{path}: not a TOSA test descriptor")
        # Arm's runner expects the files that the descriptor names to be replaced.
        policy = OverwritePolicy(force=True, protected=test.list_source_paths())
        policy.validate_names(path.parent, descriptor.ofm_file)
        outputs = run_file(test)
        with stage_directory(path.parent) as staging_directory:
            for name, file in descriptor.get_file_names("output").items():
                if name not in outputs or Path(file).name != file:
                    raise JaxrefError(f"{path}: cannot write an output {name!r} to {file!r}")
                test.write_tensor(staging_directory / file, outputs[name])
    except UnpredictableError as error:
        return Status.UNPREDICTABLE, str(error)
    except JaxrefError as error:
        is_illegal = descriptor is not None and descriptor.matches_error(error)
        return Status.ILLEGAL if is_illegal else Status.FAILED, str(error)
    return Status.VALID, None
