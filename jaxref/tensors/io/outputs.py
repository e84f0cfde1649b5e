"""The overwrite policy of every command: which existing files a write may replace or remove.

A ``protected`` file, which the job reads, is never changed. Any other file is replaced only if it
is empty, if jaxref wrote it, or with ``force``. An earlier result is replaced as a whole.
"""

import errno
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from jaxref.errors import JaxrefError
from jaxref.tensors.io import ownership, staging
from jaxref.tensors.io.ownership import MANIFEST_NAME, Digests

_FORCE_HINT = "Choose another path, or add --force (force=True in Python)"


@dataclass
class OverwritePolicy:
    """What one job may do to existing files."""

    force: bool = False
    protected: Iterable[Path] = ()
    """The files that the job reads. They are listed only if a destination exists."""
    _digests: dict[tuple[int, ...], str] = field(default_factory=dict, init=False)

    def is_protected(self, path: Path) -> bool:
        """Return whether ``path`` is a protected file, under any of its names."""
        return path.is_file() and _get_file_id(path) in self._protected_ids

    def is_recorded(self, directory: Path, name: str, results: Iterable[Digests]) -> bool:
        """Return whether ``directory/name`` is unchanged since it was written in ``results``."""
        path, recorded = directory / name, {result[name] for result in results if name in result}
        if not recorded or not path.is_file():
            return False
        status = path.stat()
        key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if key not in self._digests:
            self._digests[key] = ownership.compute_digest(path)
        return self._digests[key] in recorded

    def validate_names(self, directory: Path, names: Iterable[str]) -> None:
        """Raise unless each of ``names`` may be written in ``directory``."""
        paths = {name: directory / name for name in names}
        reject_duplicate_paths(paths.values())
        with staging.translate_write_errors(directory):
            results = ownership.read_manifest(directory) or []
        for name, path in paths.items():
            with staging.translate_write_errors(path):
                if staging.is_stream(path):
                    continue
                _validate_writable(path)
                if self.is_protected(path):
                    raise JaxrefError(
                        f"{path} is the model or an input of this job, so it is never overwritten."
                        " Choose another path"
                    )
                if not (self.force or self._is_replaceable(directory, name, results)):
                    raise JaxrefError(
                        f"{path} would be overwritten, but its directory has no record that jaxref"
                        f" wrote it as it is now. {_FORCE_HINT}"
                    )

    def validate_paths(self, paths: Collection[Path]) -> None:
        """Raise unless each of ``paths`` may be written as a single file."""
        reject_duplicate_paths(paths)
        for path in paths:
            target = _follow_symlink(path)
            self.validate_names(target.parent, [target.name])

    @cached_property
    def _protected_ids(self) -> set[tuple[int, int]]:
        # Unlike Path.is_file, this does not raise for a name that is too long.
        return set(map(_get_file_id, filter(os.path.isfile, self.protected)))

    def _is_replaceable(self, directory: Path, name: str, results: list[Digests]) -> bool:
        path = directory / name
        return not path.exists() or (
            path.is_file()
            and (
                not path.stat().st_size
                or self.is_recorded(directory, name, results)
                or ownership.is_report(path)
            )
        )


@contextmanager
def stage_result(
    directory: Path,
    names: Collection[str],
    policy: OverwritePolicy,
    *,
    conflicts: Collection[str] = (),
    superseded: Collection[str] = (),
    independent: Collection[str] = (),
) -> Iterator[Path]:
    """Yield a staging directory, whose files move into ``directory`` if the block succeeds.

    ``names``, the relative paths that the block writes, are validated before it starts.
    ``conflicts`` are other paths that would be mistaken for a part of the new result: each is
    removed if it could be overwritten, and is an error otherwise. ``superseded`` paths are removed
    only if jaxref wrote them. A protected file stays in both cases. Replacing or removing a file
    removes the rest of its result, unless its path is in ``independent``.
    """
    with staging.translate_write_errors(directory):
        with _lock_directory(directory):
            _plan_replacement(directory, names, policy, conflicts, superseded, independent)
        with staging.create_staging_directory(directory) as staged:
            yield staged
            files = staging.list_staged_files(staged)
            destinations = {file: directory / name for name, file in files.items()}
            if staging.is_staged(directory):
                staging.move_files(destinations)
                return
            digests = {
                name: ownership.compute_digest(file)
                for name, file in files.items()
                if not staging.is_stream(directory / name)
            }
            with staging.prepare_moves(destinations) as renames, _lock_directory(directory):
                # Another process may have written to the directory in the meantime.
                plan = _plan_replacement(
                    directory, files, policy, conflicts, superseded, independent
                )
                manifest = staged / MANIFEST_NAME
                results = [*plan.remaining_results, plan.reused_files | digests]
                manifest.write_text(ownership.format_manifest(results))
                with staging.defer_interrupts():
                    # In a directory such as /tmp, the manifest may belong to another user.
                    with suppress(PermissionError):
                        manifest.replace(directory / MANIFEST_NAME)
                    for source, target in renames.items():
                        source.replace(target)
                    for name in plan.stale_names:
                        _remove_file(directory, name)


def write_report(path: Path, text: str, policy: OverwritePolicy) -> None:
    """Write a report, which needs no manifest entry since its content identifies it."""
    policy.validate_paths([path])
    _write_text(path, text)


def write_editable_file(path: Path, text: str, policy: OverwritePolicy) -> None:
    """Write a text file that users edit, with a manifest entry that tells whether they have."""
    with staging.translate_write_errors(path):
        if staging.is_stream(path):
            return _write_text(path, text)
        target, content = _follow_symlink(path), text.encode()
        same_size = target.is_file() and target.stat().st_size == len(content)
        if same_size and not policy.is_protected(target) and target.read_bytes() == content:
            return None
    with stage_result(target.parent, [target.name], policy, independent=[target.name]) as staged:
        (staged / target.name).write_bytes(content)
    return None


def remove_report(path: Path, policy: OverwritePolicy) -> None:
    """Delete the file that ``path`` resolves to if it is a report, and otherwise do nothing."""
    with suppress(OSError):
        is_candidate = path.is_file() and not (staging.is_stream(path) or policy.is_protected(path))
        if is_candidate and ownership.is_report(path):
            try:
                staging.resolve_path(path).unlink()
            except PermissionError:
                os.truncate(path, 0)


def reject_duplicate_paths(paths: Iterable[Path]) -> None:
    """Raise if two outputs resolve to one file, so that the second would replace the first."""
    seen: dict[Path, Path] = {}
    for path in paths:
        target = staging.resolve_path(path)
        if target in seen and not staging.is_stream(path):
            raise JaxrefError(f"the outputs {seen[target]} and {path} are the same file")
        seen[target] = path


@dataclass(frozen=True)
class _Replacement:
    stale_names: set[str]
    reused_files: Digests
    """Files of earlier results that the job reads, and that join the new result."""
    remaining_results: list[Digests]


def _plan_replacement(
    directory: Path,
    names: Collection[str],
    policy: OverwritePolicy,
    conflicts: Collection[str],
    superseded: Collection[str],
    independent: Collection[str],
) -> _Replacement:
    """Validate a write, and determine what it removes."""
    results = ownership.read_manifest(directory)
    if results is None and not policy.force:
        raise JaxrefError(
            f"{directory / MANIFEST_NAME} is not a version {ownership.MANIFEST_VERSION} manifest of"
            f" jaxref's files. {_FORCE_HINT}"
        )
    results = results or []
    policy.validate_names(directory, names)
    others = {name for name in {*conflicts, *superseded} - {*names} if (directory / name).is_file()}
    reused = {name for name in others if policy.is_protected(directory / name)}
    stale = {name for name in others - reused if policy.is_recorded(directory, name, results)}
    foreign = (others & {*conflicts}) - reused - stale
    if foreign and not policy.force:
        raise JaxrefError(
            f"{directory / min(foreign)} would be mistaken for a part of the new result, but there"
            f" is no record that jaxref wrote it as it is now. {_FORCE_HINT} to delete it"
        )
    changed, remaining = {*names, *stale, *foreign}, []
    for result in results:
        kept = {name: digest for name, digest in result.items() if (directory / name).exists()}
        if not (changed - {*independent}).isdisjoint(result):
            owned = {name for name in kept if policy.is_recorded(directory, name, [result])}
            kept = {n: kept[n] for n in owned - changed if policy.is_protected(directory / n)}
            stale |= owned - kept.keys()
        if kept:
            remaining.append(kept)
    reused_files = {name: result[name] for result in results for name in reused & result.keys()}
    remaining = [result for result in remaining if not result.keys() <= reused]
    return _Replacement((stale | foreign) - {*names}, reused_files, remaining)


def _write_text(path: Path, text: str) -> None:
    with staging.stage_file(path) as file:
        file.write_text(text, encoding="utf-8")


def _remove_file(directory: Path, name: str) -> None:
    path = directory / name
    path.unlink(missing_ok=True)
    if path.parent != directory and not path.parent.is_symlink() and not any(path.parent.iterdir()):
        path.parent.rmdir()


def _follow_symlink(path: Path) -> Path:
    with staging.translate_write_errors(path):
        is_link = path.is_symlink() and not staging.is_stream(path)
    return staging.resolve_path(path) if is_link else path


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _validate_writable(path: Path) -> None:
    target = staging.resolve_path(path)
    parent = staging.find_existing_ancestor(target.parent)
    failures = {
        errno.ELOOP: target.is_symlink(),
        errno.EISDIR: target.is_dir(),
        errno.ENOTDIR: not parent.is_dir(),
        errno.ENOTSUP: target.exists() and not target.is_file(),
        errno.EACCES: not os.access(parent, os.W_OK),
    }
    if code := next((code for code, failed in failures.items() if failed), None):
        raise OSError(code, os.strerror(code))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize the processes that update one manifest, where the file system has locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
