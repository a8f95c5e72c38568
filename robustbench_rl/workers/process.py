"""One worker process, and the pipe to it.

The standard pools return a job's result only at its end, and their workers outlive a killed parent.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.memory import keep_freed_memory

Message = tuple[str, bytes]  # "event", "done", "error" or "died", and its pickled content
Inbox = queue.SimpleQueue[tuple["Process", Message]]

ATTEMPTS = 3  # at a job whose process dies


def _messages(stream: IO[bytes]) -> Iterator[Any]:
    """What our own other process sends, until it ends."""
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


class Process:
    """It ends with its parent, or once it has been without a job for `patience` seconds."""

    def __init__(self, inbox: Inbox, environment: Mapping[str, str], patience: float | None = None) -> None:
        self.environment = environment
        fixed = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({patience})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **fixed, **environment},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: Inbox) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for message in _messages(stream):
                inbox.put((self, message))
        self.stop()
        inbox.put((self, ("died", b"")))

    def send(self, job: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # the listener reports a dead worker
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


def serve(patience: float | None) -> None:
    """A worker's main loop."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a policy's print() must not land among the replies
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for packed in _messages(sys.stdin.buffer):
            jobs.put(packed)
        os._exit(0)  # the parent is gone

    def reply(kind: str, content: object = None) -> None:
        try:
            pickle.dump((kind, pickle.dumps(content)), replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()
    while True:
        try:
            packed = jobs.get(timeout=patience)
        except queue.Empty:
            os._exit(0)
        try:
            for event in _unpack(packed)():
                reply("event", event)
            reply("done")
        except (UsageError, RunError) as error:
            reply("error", error)
        except Exception:
            reply("error", RuntimeError(f"A job failed in a worker:\n{traceback.format_exc()}"))


def _unpack(job: bytes) -> Any:
    try:
        return pickle.loads(job)
    except ModuleNotFoundError as error:
        raise UsageError(f"A worker cannot import {error.name}. Install it wherever workers run.") from None
