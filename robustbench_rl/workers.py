"""Running jobs side by side in worker processes, with their results streamed back as they come.

The standard pools return a job's result only at its end, and their workers outlive a killed parent.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, Self, TypeVar

import cloudpickle

from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.memory import keep_freed_memory

Event = TypeVar("Event")
Message = tuple[str, Any]  # "event", "done", "error" or "died", and its content

_ATTEMPTS = 3


def _messages(stream: IO[bytes]) -> Iterator[Any]:
    """What our own other process sends, until it ends."""
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


class _Worker:
    def __init__(self, inbox: "queue.SimpleQueue[tuple[_Worker, Message]]") -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: "queue.SimpleQueue[tuple[_Worker, Message]]") -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for message in _messages(stream):
                inbox.put((self, message))
        inbox.put((self, ("died", None)))

    def send(self, job: object) -> None:
        try:
            packed = cloudpickle.dumps(job)
        except Exception as error:
            raise UsageError(f"A model or attack cannot be sent to a worker ({error}). Use --workers 1.") from error
        assert self._process.stdin
        with suppress(OSError):  # the listener reports a dead worker
            pickle.dump(packed, self._process.stdin)
            self._process.stdin.flush()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


class Workers:
    """A job is a picklable callable that yields events. With one worker, jobs run in this process."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._inbox: queue.SimpleQueue[tuple[_Worker, Message]] = queue.SimpleQueue()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in [*self._idle, *self._busy]:
            worker.stop()
        self._idle, self._busy = [], {}

    def run(self, jobs: Sequence[Callable[[], Iterable[Event]]]) -> Iterator[tuple[int, Event]]:
        """Each event with its job's index. A job whose worker dies starts over, so events may repeat."""
        if self.count == 1 or len(jobs) == 1:
            for index, job in enumerate(jobs):
                yield from ((index, event) for event in job())
            return
        waiting, deaths = deque(range(len(jobs))), Counter[int]()
        while waiting or self._busy:
            self._dispatch(jobs, waiting)
            worker, (kind, content) = self._inbox.get()
            if kind == "event":
                yield self._busy[worker], content
            elif kind == "error":
                raise content
            elif kind == "done":
                del self._busy[worker]
                self._idle.append(worker)
            elif (lost := self._bury(worker)) is not None:
                deaths[lost] += 1
                if deaths[lost] == _ATTEMPTS:
                    raise RunError("Workers keep dying, perhaps for lack of memory. Try fewer --workers.")
                waiting.appendleft(lost)

    def _dispatch(self, jobs: Sequence[object], waiting: deque[int]) -> None:
        starting = min(len(waiting), self.count - len(self._busy))
        while len(self._idle) < starting:  # all first, so that they load their libraries together
            self._idle.append(_Worker(self._inbox))
        for _ in range(starting):
            worker = self._idle.pop()
            self._busy[worker] = waiting.popleft()
            worker.send(jobs[self._busy[worker]])

    def _bury(self, worker: _Worker) -> int | None:
        worker.stop()
        if worker in self._idle:
            self._idle.remove(worker)
        return self._busy.pop(worker, None)


def serve() -> None:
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
            pickle.dump((kind, content), replies)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()
    while True:
        try:
            for event in pickle.loads(jobs.get())():
                reply("event", event)
            reply("done")
        except (UsageError, RunError) as error:
            reply("error", error)
        except Exception:
            reply("error", RuntimeError(f"A job failed in a worker:\n{traceback.format_exc()}"))
