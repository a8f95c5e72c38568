"""Searches in which each row stops when it is ready, and shortcuts that are tried only while they pay."""

from collections.abc import Iterable
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from robustbench_rl.accel.cuda_graphs import in_a_graph

LONGEST_GRAPH = 200  # steps; a longer search gains more from stopping early
_LONGEST_GAP = 31


class HasRows(Protocol):
    def rows(self, index: Tensor) -> Self: ...


Subject = TypeVar("Subject", bound=HasRows)
RowState = TypeVar("RowState", bound=tuple[Any, ...])  # a NamedTuple of tensors with a row each, or of more of those


class EarlyExit(Generic[Subject]):
    """A row that stops leaves the batch. A CUDA graph's batch is fixed, so there it runs on, and is ignored."""

    def __init__(self, victim: Subject, like: Tensor) -> None:
        self.victim = victim  # for the rows that are left
        self._answers, self._rows = like.clone(), torch.arange(len(like), device=like.device)
        self._running = torch.ones_like(self._rows, dtype=torch.bool)

    @property
    def all_stopped(self) -> bool:
        return not len(self._rows)

    def stop(self, done: Tensor, answers: Tensor, state: RowState) -> RowState:
        """The rows `done` stop with their `answers`. Gives what is left of `state`."""
        if in_a_graph():
            self._record_in_graph(done, answers)
        elif done.any():
            self._answers[self._rows[done]] = answers[done]
            left = (~done).nonzero().squeeze(1)
            self.victim, self._rows = self.victim.rows(left), self._rows[left]
            return take_rows(state, left)
        return state

    def finish(self, answers: Tensor) -> Tensor:
        """Every row's answer, given those of the rows that are left."""
        if in_a_graph():
            self._record_in_graph(self._running, answers)
        else:
            self._answers[self._rows] = answers
        return self._answers

    def _record_in_graph(self, done: Tensor, answers: Tensor) -> None:
        stopping = (done & self._running).view(-1, *[1] * (answers.ndim - 1))
        self._answers, self._running = answers.where(stopping, self._answers), self._running & ~done


def take_rows(state: RowState, index: Tensor) -> RowState:
    parts: Iterable[Any] = (_rows_of(part, index) for part in state)
    return type(state)(*parts)


def _rows_of(part: Any, index: Tensor) -> Any:
    if isinstance(part, Tensor):
        return part.index_select(0, index)  # which copies whole rows, several times as fast as indexing
    return take_rows(part, index) if isinstance(part, tuple) else part


class Backoff:
    """Says when to try a shortcut again. The longer it has not paid, the more rarely it is tried."""

    def __init__(self) -> None:
        self._gap = self._left = 0

    def is_due(self) -> bool:
        self._left -= 1
        return self._left < 0

    def record(self, paid: bool) -> None:
        self._gap = self._left = 0 if paid else min(2 * self._gap + 1, _LONGEST_GAP)
