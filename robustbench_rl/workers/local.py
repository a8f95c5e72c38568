"""Workers on this machine."""

import logging
import pickle
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from robustbench_rl.errors import UsageError
from robustbench_rl.workers.pool import Event, Pool, Work, dying, pack
from robustbench_rl.workers.process import ATTEMPTS, Inbox, Process

log = logging.getLogger(__name__)

_SAVING_SECONDS = 5  # for an interrupted training run to write its checkpoint


class Workers(Pool):
    """With one worker, jobs run in this process. With `gpus`, each worker sees only one of them."""

    def __init__(self, count: int, gpus: Sequence[str] = ()) -> None:
        self.count = count
        self._places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
        self._inbox = Inbox()
        self._idle: list[Process] = []
        self._busy: dict[Process, int] = {}

    def close(self) -> None:
        try:
            for worker in self._busy:
                worker.interrupt()
            for worker in self._busy:
                worker.wait(_SAVING_SECONDS)
        finally:
            for worker in [*self._idle, *self._busy]:
                worker.stop()
            self._idle, self._busy = [], {}

    def run(self, jobs: Sequence[Work[Event]], alone: bool = False) -> Iterator[tuple[int, Event]]:
        if self.count == 1 or len(jobs) == 1 or alone or not _can_be_sent(jobs):
            for index, job in enumerate(jobs):
                yield from ((index, event) for event in job())
            return
        waiting, deaths = deque(range(len(jobs))), Counter[int]()
        while waiting or self._busy:
            self._dispatch(jobs, waiting)
            worker, (kind, content) = self._inbox.get()
            if kind == "event":
                yield self._busy[worker], pickle.loads(content)
            elif kind == "error":
                raise pickle.loads(content)
            elif kind == "done":
                del self._busy[worker]
                self._idle.append(worker)
            elif (lost := self._bury(worker)) is not None:
                deaths[lost] += 1
                if deaths[lost] == ATTEMPTS:
                    raise dying()
                waiting.appendleft(lost)

    def _dispatch(self, jobs: Sequence[object], waiting: deque[int]) -> None:
        starting = min(len(waiting), self.count - len(self._busy))
        while len(self._idle) < starting:  # all first, so that they load their libraries together
            taken = [worker.environment for worker in (*self._idle, *self._busy)]
            self._idle.append(Process(self._inbox, min(self._places, key=taken.count)))
        for _ in range(starting):
            worker = self._idle.pop()
            self._busy[worker] = waiting.popleft()
            worker.send(pack(jobs[self._busy[worker]]))

    def _bury(self, worker: Process) -> int | None:
        if worker in self._idle:
            self._idle.remove(worker)
        return self._busy.pop(worker, None)


def _can_be_sent(jobs: Sequence[object]) -> bool:
    try:
        pack(jobs)
    except UsageError as error:
        log.warning(
            f"A model, game or attack cannot be sent to a worker ({error.__cause__}), so this process does it all."
        )
        return False
    return True
