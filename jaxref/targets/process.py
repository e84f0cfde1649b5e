"""Calling a function in a child process, which may crash or load clashing libraries safely.

The function takes JSON data and named arrays, and returns named arrays. Each direction uses one
file, in which every array is dense, starts on a multiple of ``ALIGNMENT`` and is followed by at
least that many bytes of ``POISON``. The child is reused for later calls, and imports no JAX unless
the function's module does.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.targets import TargetCrashError, create_timeout_error, get_timeout
from jaxref.tensors import as_dtype
from jaxref.tensors.arrays import ALIGNMENT, allocate_aligned_bytes

POISON = 0xFF
"""All bits set is NaN, which exposes an element that is read from padding or never written."""

# Every mapping holds a file descriptor, and the results of thousands of samples may be kept.
_MIN_MAPPED_BYTES = 1 << 24

_Index = dict[str, tuple[str, tuple[int, ...], int]]
"""The type, shape and offset of each array in a file."""


class TargetProcess:
    """The process that runs ``execute(request, arrays)`` of one module."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module, self._environment = module, environment or {}
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def call(self, request: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run one request, starting the process if none is alive."""
        seconds = get_timeout()
        with self._lock, tempfile.TemporaryDirectory(prefix="jaxref-") as temporary_directory:
            directory = Path(temporary_directory)
            message = {
                "directory": temporary_directory,
                "request": request,
                "arrays": _write_arrays(directory / "in", arrays),
            }
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self._module],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env={**os.environ, **self._environment},
                )
            try:
                line = _send_request(self._process, json.dumps(message), seconds)
            except BaseException:
                self.close()
                raise
            if not line:
                raise TargetCrashError(
                    _format_crash_message(self._process.wait(), directory / "log")
                )
            reply = json.loads(line)
            if "error" in reply:
                raise (UnsupportedError if reply["unsupported"] else JaxrefError)(reply["error"])
            return _read_arrays(directory / "out", reply["arrays"])

    def close(self) -> None:
        """Kill the process."""
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _send_request(process: subprocess.Popen[str], message: str, seconds: float) -> str:
    """Send a line and return the reply, or "" if the process has exited."""
    assert process.stdin and process.stdout
    start = time.monotonic()
    # Killing the process ends a write that it never reads, as well as the wait for its reply.
    timer = threading.Timer(seconds, process.kill)
    timer.daemon = True
    timer.start()
    try:
        line = ""
        with suppress(BrokenPipeError):
            print(message, file=process.stdin, flush=True)
            line = process.stdout.readline()
        if not line:
            process.wait()
    finally:
        timer.cancel()
        timer.join()
    if time.monotonic() - start >= seconds:
        raise create_timeout_error(seconds)
    return line


def _format_crash_message(status: int, log: Path) -> str:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"the target crashed ({cause})" + (f": {lines[-1]}" if lines else "")


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> _Index:
    index = {}
    with path.open("wb") as file:
        for name, values in arrays.items():
            dense = np.asarray(values, values.dtype.newbyteorder("="), order="C")
            index[name] = dense.dtype.name, dense.shape, file.tell()
            file.write(dense.reshape(-1).view(np.uint8).data)
            file.write(bytes([POISON]) * (ALIGNMENT + -dense.nbytes % ALIGNMENT))
    return index


def _read_arrays(path: Path, index: _Index) -> dict[str, np.ndarray]:
    """Return writable views of a file's arrays, which outlive it."""
    if (size := path.stat().st_size) >= _MIN_MAPPED_BYTES:
        data = np.asarray(np.memmap(path, np.uint8, "c"))
    else:
        data = allocate_aligned_bytes(size)
        with path.open("rb") as file:
            file.readinto(data.data)
    return {
        name: np.ndarray(shape, as_dtype(dtype), data, offset)
        for name, (dtype, shape, offset) in index.items()
    }


def _handle_request(module: str, message: Mapping[str, Any]) -> dict[str, Any]:
    directory = Path(message["directory"])
    # Redirect the libraries' output, which must not reach the reply pipe or the terminal.
    with (directory / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        arrays = _read_arrays(directory / "in", message["arrays"])
        results = import_module(module).execute(message["request"], arrays)
        return {"arrays": _write_arrays(directory / "out", results)}
    except JaxrefError as error:
        return {"error": str(error), "unsupported": isinstance(error, UnsupportedError)}


def _serve_requests(module: str, replies: IO[str]) -> None:
    for message in map(json.loads, sys.stdin):
        print(json.dumps(_handle_request(module, message)), file=replies, flush=True)


if __name__ == "__main__":
    _serve_requests(sys.argv[1], os.fdopen(os.dup(sys.stdout.fileno()), "w"))
