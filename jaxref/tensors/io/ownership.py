"""Identifying the files that jaxref wrote.

A report is identified by its content. Any other file is jaxref's while its SHA-256 digest equals
the one in its directory's manifest, since a device dump has the same format as a reference output.
"""

import hashlib
import json
import re
from pathlib import Path, PurePath

import msgspec

from jaxref.errors import JaxrefError
from jaxref.tensors.io.files import read_json

MANIFEST_NAME = ".jaxref.json"
MANIFEST_VERSION = 1

Digests = dict[str, str]
"""The files of one result: the SHA-256 digest for each path relative to the output directory."""

_HEAD_BYTES = 1 << 16
_JSON_REPORT_KEYS = (
    {"version", "verdict", "model", "outputs", "faults"},
    {"version", "verdict", "mismatches", "sqnr"},
)
_TEXT_REPORT = re.compile(
    rb'<\?xml version="1\.0"\?>\s<testsuites>\s+<testsuite name="[^"]*" tests="\d+" failures="\d+"'
    rb' errors="\d+" skipped="\d+" time="\d+\.\d{3}"'
    rb"|<!DOCTYPE html>.{0,400}content=\"default-src 'none'; img-src data:;.*<div class=\"jaxref "
    rb'|"sample","tensor","verdict","mismatch_count","max_error","error_to_bound_ratio"\r?\n',
    re.DOTALL,
)


class _Manifest(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    results: list[Digests]


def compute_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> list[Digests] | None:
    """Return the results recorded in ``directory``, or None if the manifest is not readable."""
    path = directory / MANIFEST_NAME
    if not path.exists():
        return []
    try:
        manifest = read_json(path, _Manifest)
    except JaxrefError:
        return None
    paths = (PurePath(name) for result in manifest.results for name in result)
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        return None
    return manifest.results if manifest.version == MANIFEST_VERSION else None


def format_manifest(results: list[Digests]) -> str:
    """Return the text of a manifest."""
    return json.dumps({"version": MANIFEST_VERSION, "results": results}, indent=2) + "\n"


def is_report(path: Path) -> bool:
    """Return whether a regular file is a JSON, JUnit, HTML or CSV report of any jaxref version."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not (head.startswith(b"{") and b'"verdict"' in head):
                return _TEXT_REPORT.match(head) is not None
            keys = msgspec.json.decode(head + file.read(), type=dict[str, msgspec.Raw]).keys()
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False
    return any(required <= keys for required in _JSON_REPORT_KEYS)
