"""Child processes of our own, each with one connection. A child ends as soon as its parent is gone.

The standard pools return a job's result only at its end, and their workers outlive a killed parent.
"""

import atexit
import ctypes
import gc
import os
import platform
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

_WITH_OWN_THREADS = {"jax", "numba", "onnxruntime", "tensorflow"}


def has_child_processes() -> bool:
    return sys.platform != "win32"


def can_fork() -> bool:
    """Whether a copy of this process is safe to compute in, on one thread. Other threads are not copied."""
    torch = sys.modules.get("torch")
    has_accelerator = torch is not None and torch.accelerator.is_available()
    return sys.platform == "linux" and not has_accelerator and not sys.modules.keys() & _WITH_OWN_THREADS


class ChildProcess:
    """Runs `serve(connection, *arguments)`, a function at the top of a module.

    With `fork` it is a copy of this process, which saves it the seconds that importing takes. See `can_fork`.
    """

    def __init__(
        self,
        serve: Callable[..., None],
        *arguments: object,
        environment: Mapping[str, str] | None = None,
        fork: bool = False,
    ) -> None:
        self.environment, (self.connection, theirs) = environment or {}, Pipe()
        self._lifeline, their_lifeline = Pipe()  # never written to: each end closes when its process ends
        with theirs, their_lifeline:
            ends = theirs.fileno(), their_lifeline.fileno()
            self._started = None if fork else _start(ends, self.environment)
            self._id = self._started.pid if self._started else _fork(ends, (self.connection, self._lifeline))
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
        if not self._lifeline.closed:
            os.kill(self._id, signal.SIGTERM)

    def stop(self, patience: float = 0) -> None:
        """End the process. It first gets `patience` seconds to end by itself."""
        if self._lifeline.closed:
            return
        try:
            wait([self._lifeline], patience)
        finally:
            with self._lifeline, self.connection, suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._id, signal.SIGKILL)
                if self._started:
                    self._started.wait()
                else:
                    os.waitpid(self._id, 0)


def _start(ends: tuple[int, int], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.run_as_child{ends}"],
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=ends,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )


def _fork(ends: tuple[int, int], parents_ends: Collection[Connection]) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # for the idle threads of the maths libraries
        if child := os.fork():
            return child
    try:
        gc.freeze()  # or a collection would copy every page, and might close what the parent still uses
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout = sys.stderr = sys.__stderr__
        for end in parents_ends:
            end.close()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads were not copied
        run_as_child(*ends)
    finally:
        os._exit(1)


def run_as_child(descriptor: int, lifeline: int) -> None:
    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve, arguments = (parent := Connection(descriptor)).recv()
        serve(parent, *arguments)
    os._exit(0)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a command's first large import. Collecting garbage among it, and at the exit, takes a third of its time."""
    if "pandas" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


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
