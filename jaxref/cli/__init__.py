"""The command-line interface. A command imports JAX only when it runs."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_INTERRUPTED_STATUS = 130


def main() -> None:
    """Run the ``jaxref`` command."""
    # Typer exits quietly on Ctrl-C too, but only once it is imported and has built the commands.
    try:
        with _handle_interrupts():
            from jaxref.cli.application import run_command

            run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)


@contextmanager
def _handle_interrupts() -> Iterator[None]:
    """Unwind the stack on the first SIGINT, and exit at once on the second.

    Both skip interpreter shutdown, which aborts the process if an XLA thread is still running.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    is_interrupted = False

    def handle_signal(_number: int, _frame: object) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            _exit_interrupted()
        is_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        if is_interrupted:
            _exit_interrupted()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The exit status is decided, so a SIGINT must not interrupt the exit handlers.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)


def _exit_interrupted() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A module that is not fully imported has nothing to clean up.
    with suppress(KeyError, AttributeError):
        sys.modules["jaxref.tensors.io.staging"].remove_staging_directories()
    with suppress(KeyError, AttributeError):
        for worker in sys.modules["multiprocessing"].active_children():
            worker.kill()
    with suppress(OSError, RuntimeError, ValueError):
        if sys.stderr.isatty():
            os.write(2, b"\x1b[?25h")  # Show the cursor, which a progress bar hides.
        sys.stdout.flush()
    os._exit(_INTERRUPTED_STATUS)
