"""Atomic writes: files are completed in a staging directory, then moved to their destinations."""

import os
import re
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxref.errors import JaxrefError

_STAGING_PREFIX = ".jaxref-"
_MAX_SYMLINK_DEPTH = 40
_staging_directories: set[Path] = set()


def resolve_path(path: Path) -> Path:
    """Follow every symlink. Unlike ``Path.resolve``, this does not raise for a loop."""
    return Path(os.path.realpath(path))


def get_file_descriptor(path: Path) -> int | None:
    """Return the descriptor of this process that ``path`` names, such as 1 for ``/dev/stdout``."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = resolve_path(path.parent) / path.name
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Return whether ``path`` is a FIFO, a character device or an open file descriptor."""
    return get_file_descriptor(path) is not None or path.is_fifo() or path.is_char_device()


def find_existing_ancestor(directory: Path) -> Path:
    """Return ``directory`` or, if it does not exist yet, its nearest ancestor that does."""
    resolved = resolve_path(directory)
    return next(path for path in (resolved, *resolved.parents) if path.exists())


def is_staged(path: Path) -> bool:
    """Return whether ``path`` is inside a staging directory of this process."""
    return any(path.is_relative_to(directory) for directory in tuple(_staging_directories))


def remove_staging_directories() -> None:
    """Delete all incomplete output, for a process that exits without unwinding its stack."""
    for directory in tuple(_staging_directories):
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def translate_write_errors(destination: Path) -> Iterator[None]:
    """Turn an ``OSError`` into a ``JaxrefError`` that names ``destination``."""
    try:
        yield
    except OSError as error:
        if is_staged(destination):
            raise  # The enclosing block names the user's path.
        raise JaxrefError(f"cannot write to {destination}: {error.strerror or error}") from None


@contextmanager
def create_staging_directory(directory: Path | None) -> Iterator[Path]:
    """Yield a hidden temporary directory on the file system of ``directory``."""
    parent = None if directory is None else find_existing_ancestor(directory)
    path = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
    _staging_directories.add(path)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        _staging_directories.discard(path)


def list_staged_files(staging: Path) -> dict[str, Path]:
    """Return the files below ``staging``, keyed by relative path."""
    files = (path for path in sorted(staging.rglob("*")) if path.is_file())
    return {file.relative_to(staging).as_posix(): file for file in files}


@contextmanager
def prepare_moves(destinations: Mapping[Path, Path]) -> Iterator[dict[Path, Path]]:
    """Do each step of moving staged files that can fail or block, and yield the renames left.

    ``destinations`` maps each staged file to its path. A stream receives its content here.
    """
    renames = {}
    with ExitStack() as stack:
        for source, destination in destinations.items():
            if is_stream(destination):
                _copy_to_stream(source, destination)
                continue
            target = resolve_path(destination)
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_dev != target.parent.stat().st_dev:
                staging = stack.enter_context(create_staging_directory(target.parent))
                source = shutil.copyfile(source, staging / target.name)
            if target.is_file():
                source.chmod(stat.S_IMODE(target.stat().st_mode))
            renames[source] = target
        yield renames


def move_files(destinations: Mapping[Path, Path]) -> None:
    """Move each staged file to its path, through symlinks and into streams."""
    with prepare_moves(destinations) as renames, defer_interrupts():
        for source, target in renames.items():
            source.replace(target)


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose content goes to ``path`` only if the block succeeds."""
    with translate_write_errors(path):
        directory = None if is_stream(path) else resolve_path(path).parent
        with create_staging_directory(directory) as staging:
            yield staging / "file"
            move_files({staging / "file": path})


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver a SIGINT after the block, so that Ctrl-C cannot leave old and new files mixed."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda number, _frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _copy_to_stream(source: Path, destination: Path) -> None:
    # Reopening /dev/stdout would truncate a log file that the shell opened for appending.
    descriptor = get_file_descriptor(destination)
    with (
        source.open("rb") as content,
        destination.open("wb")
        if descriptor is None
        else os.fdopen(os.dup(descriptor), "wb") as out,
    ):
        shutil.copyfileobj(content, out)
