"""Workers on a Dask cluster.

Each Dask thread hands its jobs to a process of ours. So jobs share none of torch's global settings, the scheduler
needs no torch, and a job can be stopped, which a Dask task cannot.
"""

import logging
import pickle
import queue
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from typing import Any

import dask.config
import distributed
from distributed.utils import silence_logging_cmgr

from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.processes import ChildProcess, with_messages
from robustbench_rl.workers.pool import ATTEMPTS, Event, Pool, Work, WorkersKeepDying, next_reply, pack, serve_jobs

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60
_JOBS_AHEAD = 2  # for each thread; the scheduler holds the weights of every job that it has been given

_own = threading.local()  # on a Dask thread: its process, and the client that it serves


class Cluster(Pool):
    def __init__(self, address: str) -> None:
        self._address, self._topic = address, f"robustbench-rl-{uuid.uuid4().hex}"
        self._inbox: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"Cannot reach a Dask scheduler at {address} ({error}). Check --cluster.") from None
        self._open = ExitStack()
        self._open.enter_context(silence_logging_cmgr(logging.CRITICAL))  # it logs a traceback for what we report
        self._open.callback(self._client.close)
        self._open.callback(self._drop_events)
        self._client.subscribe_topic(self._topic, lambda event: self._inbox.put(event[1]))
        self._count_threads()

    def close(self) -> None:
        self._open.close()

    def _drop_events(self) -> None:
        """The scheduler would keep a run's last events, which may hold weights, for as long as it lives."""

        def drop(topic: str, dask_scheduler: Any) -> None:  # sent by value, since the scheduler may lack our package
            dask_scheduler._broker._topics.pop(topic, None)

        if self._client.status == "running":
            with suppress(Exception):  # the scheduler may be gone, or refuse to run functions
                self._client.run_on_scheduler(drop, self._topic)

    def _count_threads(self) -> int:
        try:
            threads: int = sum(self._client.nthreads().values())
        except Exception:  # how a lost connection shows depends on the moment
            raise self._lost() from None
        self.count = max(threads, 1)
        return threads

    def _lost(self) -> RunError:
        return RunError(f"Lost the Dask scheduler at {self._address}. Run the same command to go on.")

    def run(self, jobs: Sequence[Work[Event]], alone: bool = False) -> Iterator[tuple[int, Event]]:
        if jobs and not self._count_threads():
            log.warning(f"The scheduler at {self._address} has no workers yet. Waiting for one.")
        waiting, running = deque(range(len(jobs))), dict[str, tuple[int, distributed.Future[None]]]()
        while waiting or running:
            while waiting and len(running) < _JOBS_AHEAD * self.count:
                future = self._submit(jobs[waiting[0]], priority=-waiting[0])
                running[str(future.key)] = waiting.popleft(), future
            try:
                key, kind, content = self._inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                key = None
            if key not in running:  # Dask may run a task again after it has ended, if its worker dies just then
                self._watch(dict(running.values()))
            elif kind == "event":
                yield running[key][0], pickle.loads(content)
            elif kind == "error":
                raise pickle.loads(content)
            else:
                del running[key]
                self._count_threads()

    def _submit(self, job: object, priority: int) -> "distributed.Future[None]":
        packed = pack(job)
        if self._client.status != "running":
            raise self._lost()
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
            return self._client.submit(_work, self._topic, _version(), packed, pure=False, priority=priority)

    def _watch(self, futures: "dict[int, distributed.Future[None]]") -> None:
        for index, future in futures.items():
            if self._client.status != "running" or future.cancelled():
                raise self._lost()
            if future.status == "error":
                error = future.exception()
                raise (
                    WorkersKeepDying(index) if isinstance(error, distributed.KilledWorker | WorkersKeepDying) else error
                )
        self._count_threads()


def _version() -> str:
    return metadata.version("robustbench-rl")


def _work(topic: str, version: str, job: bytes) -> None:
    """The task. It sends the process's messages on to the client, in order."""
    worker = distributed.get_worker()
    if version != _version():
        raise UsageError(f"{worker.address} has robustbench-rl {_version()}, and this is {version}. Install the same.")
    key = worker.get_current_task()
    for _ in range(ATTEMPTS):
        process = _process_for(topic)
        process.send(job)
        kind = "event"
        while kind == "event":
            if worker.state.tasks[key].state == "cancelled" or worker.status == distributed.Status.closing:
                process.stop()
                raise distributed.Reschedule  # if anybody still wants it
            if with_messages([process], _POLL_SECONDS):
                kind, content = next_reply(process)
                if kind != "died":
                    worker.log_event(topic, (key, kind, content))
        if kind != "died":
            return
        _own.topic = None
    raise WorkersKeepDying


def _process_for(topic: str) -> ChildProcess:
    """This thread's worker process. Each client gets a new one, since a user's modules may have changed."""
    if getattr(_own, "topic", None) != topic:
        if hasattr(_own, "process"):
            _own.process.stop()
        _own.topic, _own.process = topic, ChildProcess(serve_jobs, _PATIENCE_SECONDS)
    return _own.process
