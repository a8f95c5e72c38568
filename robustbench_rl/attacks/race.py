"""Searches in which each row ends when it is ready."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from robustbench_rl.agents.graphs import in_a_graph
from robustbench_rl.attacks.ascent import per_row
from robustbench_rl.attacks.base import Victim

_LONGEST_GRAPH = 200  # steps; a longer search gains more from ending early


class Race:
    """A row that ends leaves the batch. A graph's batch is fixed, so there it runs on, and is ignored."""

    def __init__(self, victim: Victim, like: Tensor) -> None:
        self.victim = victim  # for the rows that are left
        self._answers, self._rows = like.clone(), torch.arange(len(like), device=like.device)
        self._running = torch.ones_like(self._rows, dtype=torch.bool)

    def end(self, done: Tensor, answers: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The rows `done` end with their `answers`. Gives what is left of each tensor in `state`."""
        if in_a_graph():
            self._answers = answers.where(per_row(done & self._running, answers), self._answers)
            self._running = self._running & ~done
        elif done.any():
            self._answers[self._rows[done]], left = answers[done], (~done).nonzero().squeeze(1)
            self.victim, self._rows = self.victim.rows(left), self._rows[left]
            return tuple(values[left] for values in state)
        return state

    def finish(self, answers: Tensor) -> Tensor:
        """Every row's answer, given those of the rows that are left."""
        self.end(torch.ones_like(self._rows, dtype=torch.bool), answers)
        return self._answers


def run_race(victim: Victim, name: Hashable, steps: int, search: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """`search(victim, *rows)`, which looks at values only through a `Race`. Equal names must mean the same search."""
    if victim._runner.replays and steps <= _LONGEST_GRAPH:
        return victim._in_one_go((name, steps), search, *rows)
    return search(victim, *rows)
