"""TOSA 1.0: flatbuffers, their JSON form, and ``desc.json`` tests."""

from collections.abc import Mapping
from pathlib import Path

from jaxref.errors import JaxrefError
from jaxref.formats.base import Expectation
from jaxref.formats.tosa.descriptor import read_descriptor
from jaxref.formats.tosa.file import TosaFile
from jaxref.formats.tosa.rules import LEVELS

# Each option's choices, the default first.
_OPTION_CHOICES = {"level": tuple(LEVELS), "state": ("internal", "external")}


def read(path: Path, options: Mapping[str, str]) -> TosaFile:
    """Read a graph file or a test descriptor. ``options`` are ``level`` and ``state``."""
    settings = {name: choices[0] for name, choices in _OPTION_CHOICES.items()}
    for name, value in options.items():
        settings[name] = str(value).lower()
        if settings[name] not in _OPTION_CHOICES.get(name, ()):
            supported = ", ".join(
                f"{key}={'|'.join(choices)}" for key, choices in _OPTION_CHOICES.items()
            )
            raise JaxrefError(f"{name}={value} is not a TOSA option; the options are {supported}")
    level, external_state = LEVELS[settings["level"]], settings["state"] == "external"
    return TosaFile(path, read_descriptor(path), level, external_state)


def read_expectation(path: Path) -> Expectation:
    """Read a test's operator and, for a negative test, the ERROR_IF that it must trigger."""
    if (descriptor := read_descriptor(path)) is None:
        return Expectation()
    details = descriptor.test_details
    error_name = f"ERROR_IF {details.violated_rule or ''}".strip()
    return Expectation(
        details.operator or "",
        error_name if descriptor.expected_failure else None,
        descriptor.matches_error,
    )
