"""Child processes of our own, and the pipes to them. Each reads until its parent is gone, so none outlives it."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any


def has_child_processes() -> bool:
    """On Windows, a thread that waits on a child's input can block the loading of libraries for ever."""
    return sys.platform != "win32"


class ChildProcess:
    """Runs `call`, a call of a function in `module`."""

    def __init__(self, module: str, call: str, environment: Mapping[str, str] | None = None) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        fixed = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {module}; {module}.{call}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **fixed, **(environment or {})},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        assert self._process.stdout
        self.output = self._process.stdout

    def send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # a death shows as the end of `output`
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def interrupt(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


class ParentProcess:
    """The child's end."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a print() must not land among the replies

    def send(self, message: object) -> None:
        try:
            pickle.dump(message, self._replies, pickle.HIGHEST_PROTOCOL)
            self._replies.flush()
        except BrokenPipeError:
            os._exit(0)


def messages(stream: IO[bytes]) -> Iterator[Any]:
    """What our own other process sends, until it ends."""
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
