"""One worker process, and the pipe to it.

The standard pools return a job's result only at its end, and their workers outlive a killed parent.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from robustbench_rl.accel.allocator import keep_freed_memory
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.processes import ChildProcess, ParentProcess, messages

Message = tuple[str, bytes]  # "event", "done", "error" or "died", and its pickled content
Inbox = queue.SimpleQueue[tuple["Process", Message]]

ATTEMPTS = 3  # at a job whose process dies


class Process(ChildProcess):
    """It is sent packed jobs. It ends with its parent, or once it has been without a job for `patience` seconds."""

    def __init__(self, inbox: Inbox, environment: Mapping[str, str], patience: float | None = None) -> None:
        super().__init__(__name__, f"serve({patience})", environment)
        self.environment = environment
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: Inbox) -> None:
        with self.output:
            for message in messages(self.output):
                inbox.put((self, message))
        self.stop()
        inbox.put((self, ("died", b"")))


def serve(patience: float | None) -> None:
    """A worker's main loop."""
    parent, jobs = ParentProcess(), queue.SimpleQueue[bytes]()

    def listen() -> None:
        for packed in messages(sys.stdin.buffer):
            jobs.put(packed)
        os._exit(0)  # the parent is gone

    def reply(kind: str, content: object = None) -> None:
        parent.send((kind, pickle.dumps(content)))

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()
    while True:
        try:
            packed = jobs.get(timeout=patience)
        except queue.Empty:
            os._exit(0)
        try:
            with _interruptible():
                for event in _unpack(packed)():
                    reply("event", event)
            reply("done")
        except (UsageError, RunError) as error:
            reply("error", error)
        except Exception:
            reply("error", RuntimeError(f"A job failed in a worker:\n{traceback.format_exc()}"))


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM reaches the job as Ctrl-C would, so that it can save its work. Then the worker ends."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        os._exit(0)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _unpack(job: bytes) -> Any:
    try:
        return pickle.loads(job)
    except ModuleNotFoundError as error:
        raise UsageError(f"A worker cannot import {error.name}. Install it wherever workers run.") from None
