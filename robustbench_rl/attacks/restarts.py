"""Running a search from many starts in bounded memory, and stopping once no other start can do better."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_rl.accel.early_exit import take_rows
from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BallSearch
from robustbench_rl.attacks.victim import Victim, run_search
from robustbench_rl.threats.base import Ball

_CANDIDATES_AT_ONCE = {"cpu": 32, "cuda": 1024}
_STARTS_AT_ONCE = 64  # of one row, so that fewer rows always need less memory
_STARTS_FOR_WIDE = 256  # fewer would leave most of a wide batch to padding


@dataclass(kw_only=True)
class RestartedAttack(BallSearch):
    """Runs every restart, and keeps the first that reaches the most harmful action."""

    steps: int
    restarts: int = 1
    clean_start: bool  # whether the first start is the observation itself; all others are random
    by_score: bool = False  # whether the action with the lowest clean score is the most harmful, or any other action

    def __post_init__(self) -> None:
        self.deterministic = self.clean_start and self.restarts == 1
        self.cost = self.steps * self.restarts**0.5  # most observations end early
        self.spaces = ("discrete",) if self.by_score else self.spaces

    @abstractmethod
    def search(self, victim: Victim, ball: Ball, start: Tensor, start_number: Tensor) -> Tensor:
        """Where each row's search ends. It must draw nothing, and in a graph never look at a tensor's values."""

    def random_start(self, ball: Ball, uniform: Tensor) -> Tensor:
        return ball.sample(uniform)

    def start_count(self, victim: Victim) -> int:
        return self.restarts

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        if (count := self.start_count(victim)) == 1:
            return self._search_from(range(1), victim, ball, rng)
        space, budget = victim._space, _CANDIDATES_AT_ONCE[ball.centre.device.type]
        most = min(budget, _STARTS_AT_ONCE)
        ceiling = space.most_harm(victim.clean_scores, victim.possible, self.by_score)
        best, best_harm = ball.centre.clone(), torch.full_like(ceiling, -torch.inf)
        for starts in _chunks(count, most, victim._runner.wide_size):
            unfinished = (best_harm < ceiling).nonzero().squeeze(1)
            if not len(unfinished):
                break
            is_wide = len(starts) > most  # such a batch holds one row's starts, and so depends on no other row
            for rows in unfinished.split(1 if is_wide else budget // len(starts)):
                repeated = rows.repeat_interleave(len(starts))
                victims = victim.rows(repeated)
                if is_wide:
                    victims = replace(victims, _runner=victim._runner.wide)
                tried = self._search_from(starts, victims, take_rows(ball, repeated), rng.rows(rows.tolist()))
                harm = space.harm(victims.scores(tried), victims.clean_scores, self.by_score)
                reached, winner = harm.view(len(rows), -1).max(1)
                better = reached > best_harm[rows]
                best[rows[better]] = tried.unflatten(0, (len(rows), -1))[better, winner[better]]
                best_harm[rows[better]] = reached[better]
        return best

    def _search_from(self, starts: range, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        """`victim` and `ball` repeat each of `rng`'s rows, once for each start."""
        start = ball.centre
        if not (self.clean_start and starts == range(1)):
            start = self.random_start(ball, rng.uniform(len(starts), *start.shape[1:]).flatten(0, 1))
        numbers = torch.arange(starts.start, starts.stop, device=start.device).repeat(len(start) // len(starts))
        return run_search(repr(self), self.search, victim, ball, start, numbers)


def _chunks(total: int, most: int, wide_size: int) -> Iterator[range]:
    """Ranges of restarts to run together. The first are small, since weak agents fall to the first start."""
    start, size = 0, 1
    while start < total:
        if size >= most:
            size = wide_size if wide_size and total - start >= _STARTS_FOR_WIDE else most
        yield range(start, min(start + size, total))
        start, size = start + size, 4 * size
