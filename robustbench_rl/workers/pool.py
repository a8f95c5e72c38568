"""What every set of workers offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

import cloudpickle

from robustbench_rl.errors import RunError, UsageError

Event = TypeVar("Event")
Work = Callable[[], Iterable[Event]]  # a job: picklable, and carrying all that it needs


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

        `alone` says that they are too little work to start processes for.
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


def dying() -> RunError:
    return RunError("Workers keep dying, perhaps for lack of memory. Try fewer workers.")
