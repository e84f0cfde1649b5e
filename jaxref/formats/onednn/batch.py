"""benchdnn's batch files: lists of graphs, each with the rewrites to apply."""

import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.base import Case
from jaxref.formats.onednn.attributes import format_suggestion
from jaxref.formats.onednn.rewrites import OPTION_NAMES, format_flag

MAX_CASES = 200_000
"""The maximum number of cases, and of included batch files, for one batch file."""
MAX_DEPTH = 32

_OPTIONS_BY_FLAG = {format_flag(name): name for name in OPTION_NAMES}
# These flags configure benchdnn itself, and do not affect the graph.
_IGNORED_FLAG_PATTERN = re.compile(
    r"--(graph|expected-n-partitions|engine|mode|mode-modifier|verbose|skip-impl|impl|cold-cache"
    r"|max-ms-per-prb|fix-times-per-prb|perf-template)|-v\d*"
)


def list_cases(path: Path, options: Mapping[str, str] | None = None) -> list[Case]:
    """List the cases of a batch file or a graph's ``.json``, with comma lists expanded.

    ``options`` are the initial rewrite options, as on benchdnn's command line.
    """
    reader = _BatchReader(options or {})
    if path.suffix.lower() == ".json":
        reader.add_cases(str(path), path)
    else:
        reader.read_file(path, ())
    if not reader.cases:
        raise JaxrefError(f"{path}: this batch file has no --case")
    return reader.cases


def _tokenize_batch(text: str) -> list[tuple[int, str]]:
    """Return each token with its line number. A trailing backslash joins a token to the next."""
    tokens: list[tuple[int, list[str]]] = []
    is_continued = False
    for line_number, line in enumerate(text.splitlines(), 1):
        for fragment in itertools.takewhile(lambda fragment: fragment[0] != "#", line.split()):
            if not tokens or not (is_continued or fragment == "\\"):
                tokens.append((line_number, []))
            tokens[-1][1].append(fragment.removesuffix("\\"))
            is_continued = fragment.endswith("\\")
    return [(line_number, "".join(parts)) for line_number, parts in tokens]


class _BatchReader:
    def __init__(self, options: Mapping[str, str]) -> None:
        self.cases: list[Case] = []
        self._options = dict(options)
        self._directories: dict[Path, None] = {}
        self._file_count = 0

    def read_file(self, path: Path, include_stack: tuple[Path, ...]) -> None:
        self._file_count += 1
        with add_error_context(path):
            if path.resolve() in include_stack:
                raise JaxrefError("this batch file includes itself")
            if len(include_stack) >= MAX_DEPTH or self._file_count > MAX_CASES:
                raise JaxrefError(
                    f"--batch exceeds the limit of {MAX_DEPTH} levels or {MAX_CASES:,} files"
                )
            try:
                text = path.read_text(encoding="utf-8-sig")
            except OSError as error:
                raise JaxrefError(str(error.strerror)) from None
            except UnicodeError:
                raise JaxrefError("not a benchdnn batch file: invalid UTF-8") from None
            self._directories[path.parent] = None
            for line, token in _tokenize_batch(text):
                with add_error_context(f"line {line}"):
                    self._process_token(token, (*include_stack, path.resolve()))

    def _process_token(self, token: str, include_stack: tuple[Path, ...]) -> None:
        name, equals, value = token.partition("=")
        if "\0" in token:
            raise JaxrefError("found a NUL character; a benchdnn batch file must be UTF-8 text")
        if token == "--reset":
            self._options = {}
        elif _IGNORED_FLAG_PATTERN.fullmatch(name):
            return
        elif name not in (*_OPTIONS_BY_FLAG, "--case", "--batch"):
            hint = format_suggestion(name[:40], [*_OPTIONS_BY_FLAG, "--case", "--batch", "--reset"])
            raise JaxrefError(f"{token[:40]!r} is not an option of benchdnn's graph driver{hint}")
        elif not equals or (not value and name not in _OPTIONS_BY_FLAG):
            raise JaxrefError(f"{name} needs a value, as in {name}=VALUE")
        elif name == "--batch":
            self.read_file(self._resolve_path(value, include_stack[-1]), include_stack)
        elif name == "--case":
            self.add_cases(value, self._resolve_path(value, include_stack[-1]))
        elif name == "--attr-fpmath" and "attr_fpmath" in self._options:
            self._options["attr_fpmath"] += f",{value}"
        elif value:
            self._options[_OPTIONS_BY_FLAG[name]] = value

    def _resolve_path(self, name: str, batch_path: Path) -> Path:
        """Search the batch files' directories, the working directory, then parent directories.

        benchdnn's own paths are relative to an ancestor of ``batch_path``.
        """
        directories = [batch_path.parent, *self._directories, Path(), *batch_path.parents]
        candidates = (directory / name for directory in directories)
        # A missing graph fails only its own case, not the whole batch file.
        return next((path for path in candidates if os.path.isfile(path)), batch_path.parent / name)  # noqa: PTH113

    def add_cases(self, name: str, path: Path) -> None:
        alternatives = {
            each: self._options[each].split(",") for each in OPTION_NAMES if each in self._options
        }
        if len(self.cases) + math.prod(map(len, alternatives.values())) > MAX_CASES:
            raise JaxrefError(f"there are more than {MAX_CASES:,} cases")
        for values in itertools.product(*alternatives.values()):
            options = {
                each: value for each, value in zip(alternatives, values, strict=True) if value
            }
            arguments = [f"{format_flag(each)}={value}" for each, value in options.items()]
            self.cases.append(Case(" ".join([*arguments, f"--case={name}"]), path, options))
