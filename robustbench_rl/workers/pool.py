"""What every set of workers offers, and a worker process's side of it."""

import os
import pickle
import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import cloudpickle

from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.processes import ChildProcess, keep_freed_memory

Event = TypeVar("Event")
Work = Callable[[], Iterable[Event]]  # a job: picklable, and carrying all that it needs
ATTEMPTS = 3  # at a job whose process dies


class Pool(ABC):
    count: int
    """How many jobs run at once."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Stop every job."""

    @abstractmethod
    def run(self, jobs: Sequence[Work[Event]], alone: bool = False) -> Iterator[tuple[int, Event]]:
        """Each event with its job's index. A job whose worker dies starts over, so events may repeat.

        `alone` says that they are too little work to start new interpreters for. A fork costs little.
        """

    def ask(self, question: Callable[[], Event]) -> Event:
        """The answer where the jobs run."""
        return [answer for _, answer in self.run([lambda: [question()]])].pop()


def pack(job: object) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f"A model, game or attack cannot be sent to a worker ({error}). Leave out --cluster."
        ) from error


class WorkersKeepDying(RunError):
    def __init__(self, job: int = 0) -> None:
        super().__init__(job)
        self.job = job  # the index of the one that they died in

    def __str__(self) -> str:
        return "Workers keep dying, perhaps for lack of memory. Try fewer workers."


def serve_jobs(parent: Connection, patience: float | None = None) -> None:
    """A worker's main loop. It ends once it has been without a job for `patience` seconds.

    Each reply is "event", "error" or "done", with its pickled content.
    """

    def reply(kind: str, content: object = None) -> None:
        parent.send((kind, pickle.dumps(content)))

    keep_freed_memory()
    while parent.poll(patience):
        job = parent.recv()
        try:
            with _interruptible():
                for event in _unpack(job)():
                    reply("event", event)
            reply("done")
        except (UsageError, RunError) as error:
            reply("error", error)
        except Exception:
            reply("error", RuntimeError(f"A job failed in a worker:\n{traceback.format_exc()}"))


def next_reply(worker: ChildProcess) -> tuple[str, bytes]:
    try:
        return worker.receive()
    except EOFError:
        worker.stop()
        return "died", b""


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
