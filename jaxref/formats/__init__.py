"""Model formats: one subpackage and one row of ``FORMATS`` for each.

A subpackage is imported only when one of its files is read. It defines::

    def read(path: Path, options: Mapping[str, str]) -> ModelFile
    def list_cases(path: Path, options: Mapping[str, str]) -> list[Case]  # if has_batch_files
    def read_expectation(path: Path) -> Expectation  # if it has a test_file_name
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.base import Case, Expectation, ModelFile
from jaxref.ops.core.settings import use_default_tracing

_HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class Format:
    """How to recognize a format's files without importing its subpackage."""

    name: str
    """The name of the subpackage, and the ``format`` of its graphs."""
    title: str
    suffixes: tuple[str, ...]
    """The suffixes of the files that a suite collects from a directory."""
    magic: tuple[int, bytes] | None = None
    """The offset and the bytes that identify the binary form."""
    json_markers: tuple[str, ...] = ()
    """Strings of which the JSON form contains at least one."""
    test_file_name: str | None = None
    """The file that makes a directory a test: a model with its inputs and expected outcome."""
    has_batch_files: bool = False
    """Whether its files expand to several cases. It gets every file with an unknown suffix."""

    def import_package(self) -> ModuleType:
        """Import the subpackage."""
        return import_module(f"{__name__}.{self.name}")

    def matches_header(self, header: bytes) -> bool:
        """Return whether a file that starts with ``header`` may have this format."""
        if self.magic is not None and header.startswith(self.magic[1], self.magic[0]):
            return True
        # The markers are ASCII, so dropping all other bytes handles every Unicode encoding.
        text = header.decode("ascii", "ignore").replace("\0", "").lstrip()
        return text.startswith("{") and any(marker in text for marker in self.json_markers)

    def read_expectation(self, path: Path) -> Expectation:
        """Read the expected outcome of the test at ``path``, without loading its model."""
        with add_error_context(path):
            return self.import_package().read_expectation(path)


# The first match wins, so weaker signatures come last.
FORMATS = (
    Format(
        "tosa",
        "TOSA",
        (".tosa", ".json"),
        magic=(4, b"TOSA"),
        json_markers=('"regions"', '"tosa_file"', '"_major"'),
        test_file_name="desc.json",
    ),
    Format("onednn", "oneDNN Graph", (".json",), json_markers=("{",), has_batch_files=True),
    # An ONNX file starts with its ir_version, which is protobuf field 1.
    Format("onnx", "ONNX", (".onnx",), magic=(0, b"\x08")),
)


def read_model(path: Path, options: Mapping[str, str]) -> ModelFile:
    """Read a model. The format interprets ``options``, and rejects unknown ones."""
    with add_error_context(path), use_default_tracing():
        try:
            path = _find_test_file(path) or path
            return _detect_format(path).import_package().read(path, options)
        except OSError as error:
            is_other_file = error.filename not in (None, str(path))
            raise JaxrefError(f"{error.filename}: " * is_other_file + str(error.strerror)) from None


def find_test_format(path: Path) -> Format | None:
    """Return the format of the test that ``path`` describes, or None for any other file."""
    return next((format for format in FORMATS if path.name == format.test_file_name), None)


def list_cases(path: Path, options: Mapping[str, str]) -> list[Case]:
    """List the suite cases of a test, a model, a batch file, or a directory tree."""
    path = _find_test_file(path) or path
    if path.is_dir():
        entries = filter(_is_suite_entry, sorted(path.iterdir()))
        return [case for entry in entries for case in list_cases(entry, options)]
    if find_test_format(path) is not None:
        return [Case(path.absolute().parent.name, path, options)]
    candidates = _list_formats_by_suffix(path) or [x for x in FORMATS if x.has_batch_files]
    format = candidates[-1]
    if len(candidates) > 1:
        # An unreadable model is an error of its own case, not of the suite.
        with suppress(OSError, JaxrefError):
            format = _detect_format(path)
    if format.has_batch_files:
        return format.import_package().list_cases(path, options)
    return [Case(str(path), path, options)]


def _find_test_file(directory: Path) -> Path | None:
    paths = (directory / format.test_file_name for format in FORMATS if format.test_file_name)
    return next(filter(Path.is_file, paths), None) if directory.is_dir() else None


def _list_formats_by_suffix(path: Path) -> list[Format]:
    return [format for format in FORMATS if path.suffix.lower() in format.suffixes]


def _is_suite_entry(entry: Path) -> bool:
    if entry.name.startswith(".") or not (_list_formats_by_suffix(entry) or entry.is_dir()):
        return False
    # Following a link to an ancestor directory would recurse forever.
    return not (entry.is_symlink() and entry.parent.resolve().is_relative_to(entry.resolve()))


def _detect_format(path: Path) -> Format:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header[4:8] == b"TFL3":
        raise JaxrefError("this is a LiteRT model; convert it with tosa-converter-for-tflite")
    for format in FORMATS:
        if format.matches_header(header):
            return format
    *others, last = (format.title for format in FORMATS)
    content = "it starts with " + repr(header[:12])[1:] if header else "it is empty"
    raise JaxrefError(f"not a {', '.join(others)} or {last} model: {content}")
