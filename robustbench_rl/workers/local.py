"""Workers on this machine, and the choice between them and a cluster."""

import logging
import os
import pickle
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import torch

from robustbench_rl.devices import count_cores
from robustbench_rl.errors import UsageError
from robustbench_rl.processes import ChildProcess, can_fork, has_child_processes, with_messages
from robustbench_rl.workers.pool import ATTEMPTS, Event, Pool, Work, WorkersKeepDying, next_reply, pack, serve_jobs

log = logging.getLogger(__name__)

_SAVING_SECONDS = 5  # for an interrupted training run to write its checkpoint


def open_pool(device: torch.device, workers: int | None, cluster: str | None, one_thread: bool = False) -> Pool:
    """`one_thread` promises that no job uses more, so that a worker may be a copy of this process."""
    if cluster:
        if not find_spec("distributed"):
            raise UsageError("--cluster needs Dask. Run: pip install 'robustbench-rl[cluster]'")
        from robustbench_rl.workers.cluster import Cluster

        return Cluster(cluster)
    if not has_child_processes():
        if (workers or 1) > 1:
            raise UsageError("More than one worker is not supported on Windows. Leave out --workers, or use WSL.")
        return Workers(1)
    gpus = _visible_gpus() if device == torch.device("cuda") else []
    return Workers(
        workers or len(gpus) or (1 if device.type == "cuda" else count_cores()), gpus, one_thread and can_fork()
    )


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


class Workers(Pool):
    """With one worker, jobs run in this process. With `gpus`, each worker sees only one of them."""

    def __init__(self, count: int, gpus: Sequence[str] = (), fork: bool = False) -> None:
        self.count, self._fork = count, fork
        self._places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
        self._idle: list[ChildProcess] = []
        self._busy: dict[ChildProcess, int] = {}

    def close(self) -> None:
        try:
            for worker in self._busy:
                worker.interrupt()
            for worker in self._busy:
                worker.stop(_SAVING_SECONDS)
        finally:
            for worker in [*self._idle, *self._busy]:
                worker.stop()
            self._idle, self._busy = [], {}

    def run(self, jobs: Sequence[Work[Event]], alone: bool = False) -> Iterator[tuple[int, Event]]:
        if self.count == 1 or len(jobs) == 1 or (alone and not self._fork) or not _can_be_sent(jobs):
            for index, job in enumerate(jobs):
                yield from ((index, event) for event in job())
            return
        waiting, deaths = deque(range(len(jobs))), Counter[int]()
        while waiting or self._busy:
            self._dispatch(jobs, waiting)
            worker = with_messages(self._busy)[0]
            kind, content = next_reply(worker)
            index = self._busy.pop(worker)
            if kind == "event":
                self._busy[worker] = index  # now last, so that no talkative worker holds up the others
                yield index, pickle.loads(content)
            elif kind == "error":
                self._idle.append(worker)
                raise pickle.loads(content)
            elif kind == "done":
                self._idle.append(worker)
            else:
                self._fork = False  # in case that was the cause
                deaths[index] += 1
                if deaths[index] == ATTEMPTS:
                    raise WorkersKeepDying(index)
                waiting.appendleft(index)

    def _dispatch(self, jobs: Sequence[object], waiting: deque[int]) -> None:
        starting = min(len(waiting), self.count - len(self._busy))
        while len(self._idle) < starting:  # all first, so that they load their libraries together
            taken = [worker.environment for worker in (*self._idle, *self._busy)]
            self._idle.append(ChildProcess(serve_jobs, environment=min(self._places, key=taken.count), fork=self._fork))
        for _ in range(starting):
            worker = self._idle.pop()
            self._busy[worker] = waiting.popleft()
            worker.send(pack(jobs[self._busy[worker]]))


def _can_be_sent(jobs: Sequence[object]) -> bool:
    try:
        pack(jobs)
    except UsageError as error:
        log.warning(
            f"A model, game or attack cannot be sent to a worker ({error.__cause__}), so this process does it all."
        )
        return False
    return True
