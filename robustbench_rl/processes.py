"""Child processes of our own, each with one connection. A child ends as soon as its parent is gone.

The standard pools return a job's result only at its end, and their workers outlive a killed parent.
"""

import ctypes
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any


def has_child_processes() -> bool:
    return sys.platform != "win32"


class ChildProcess:
    """Runs `serve(connection, *arguments)`, a function at the top of a module."""

    def __init__(
        self, serve: Callable[..., None], *arguments: object, environment: Mapping[str, str] | None = None
    ) -> None:
        self.environment, (self.connection, theirs) = environment or {}, Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.run_as_child({theirs.fileno()})"],
                stdin=subprocess.PIPE,  # never written to: it closes when this process ends
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={
                    **os.environ,
                    "PYTHONPATH": path,
                    "OMP_NUM_THREADS": "1",
                    "OPENBLAS_NUM_THREADS": "1",
                    **self.environment,
                },
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.send((serve, arguments))

    def send(self, message: object) -> None:
        with suppress(OSError):  # a death shows in `receive`
            self.connection.send(message)

    def receive(self) -> Any:
        """Raises EOFError if the process has died."""
        try:
            return self.connection.recv()
        except OSError:
            raise EOFError from None

    def interrupt(self) -> None:
        self._process.terminate()

    def stop(self, patience: float = 0) -> None:
        """End the process. It first gets `patience` seconds to end by itself."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        finally:
            with self._process, self.connection:
                self._process.kill()


def run_as_child(descriptor: int) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve, arguments = (parent := Connection(descriptor)).recv()
        serve(parent, *arguments)
    os._exit(0)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, since a fresh tensor otherwise page-faults on every step.

    This changes the whole process, so only our own commands and workers call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 512 << 20)
        mallopt(mmap_threshold, 32 << 20)


def with_messages(children: Collection[ChildProcess], timeout: float | None = None) -> list[ChildProcess]:
    """Waits until at least one of them has a message or has died."""
    ready = wait([child.connection for child in children], timeout)
    return [child for child in children if child.connection in ready]
