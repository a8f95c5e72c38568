"""Running a search from many starts in bounded memory, and stopping once no other start can do better."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.accel.early_exit import take_rows
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.limits import Limited, unless_discrete
from robustbench_rl.attacks.victim import Victim, away_from_clean_action, has_box_actions, run_search
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threat_model import Ball

_CANDIDATES_AT_ONCE = {"cpu": 32, "cuda": 1024}
_STARTS_AT_ONCE = 64  # of one row, so that fewer rows always need less memory

Merit = Callable[[Victim], Tensor]  # [B, A]: how much the attacker wants each action


def any_other_action(victim: Victim) -> Tensor:
    return torch.ones_like(victim.clean_scores).scatter(1, victim.action[:, None], 0.0)


def lowest_scored_action(victim: Victim) -> Tensor:
    return -victim.clean_scores


@dataclass(kw_only=True)
class RestartedAttack(BuiltInAttack, Limited):
    """Of all its starts, the earliest counts that leads to the action of highest merit: in a box, the farthest."""

    steps: int
    restarts: int = 1
    clean_start: bool  # whether the first start is the observation itself; all others are random
    merit: Merit = any_other_action

    def __post_init__(self) -> None:
        self.deterministic = self.clean_start and self.restarts == 1
        self.cost = self.steps * self.restarts**0.5  # most observations end early

    @abstractmethod
    def search(self, victim: Victim, ball: Ball, start: Tensor, start_number: Tensor) -> Tensor:
        """Where each row's search ends. It must draw nothing, and in a graph never look at a tensor's values."""

    def random_start(self, ball: Ball, uniform: Tensor) -> Tensor:
        return ball.sample(uniform)

    def start_count(self, victim: Victim) -> int:
        return self.restarts

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        ranks = self.merit is not any_other_action
        return unless_discrete(env, "needs a score for each action", "critic or mad") if ranks else None

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        if (count := self.start_count(victim)) == 1:
            return self._search_from(range(1), victim, ball, rng)
        ceiling, budget = self._highest_merit(victim), _CANDIDATES_AT_ONCE[ball.centre.device.type]
        best, best_merit = ball.centre.clone(), torch.full_like(ceiling, -torch.inf)
        for starts in _chunks(count, min(budget, _STARTS_AT_ONCE)):
            unfinished = (best_merit < ceiling).nonzero().squeeze(1)
            if not len(unfinished):
                break
            for rows in unfinished.split(budget // len(starts)):
                repeated = rows.repeat_interleave(len(starts))
                victims = victim.rows(repeated)
                tried = self._search_from(starts, victims, take_rows(ball, repeated), rng.rows(rows.tolist()))
                reached, winner = self._merit_of(victims, victims.scores(tried)).view(len(rows), -1).max(1)
                better = reached > best_merit[rows]
                best[rows[better]] = tried.unflatten(0, (len(rows), -1))[better, winner[better]]
                best_merit[rows[better]] = reached[better]
        return best

    def _merit_of(self, victim: Victim, scores: Tensor) -> Tensor:
        if has_box_actions(victim):
            return away_from_clean_action(victim)(scores)
        return self.merit(victim).gather(1, scores.argmax(1, keepdim=True)).squeeze(1)

    def _highest_merit(self, victim: Victim) -> Tensor:
        if has_box_actions(victim):
            return torch.full_like(victim.clean_scores[:, 0], torch.inf)
        return self.merit(victim).masked_fill(~victim.possible, -torch.inf).amax(1)

    def _search_from(self, starts: range, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        """`victim` and `ball` repeat each of `rng`'s rows, once for each start."""
        start = ball.centre
        if not (self.clean_start and starts == range(1)):
            start = self.random_start(ball, rng.uniform(len(starts), *start.shape[1:]).flatten(0, 1))
        numbers = torch.arange(starts.start, starts.stop, device=start.device).repeat(len(start) // len(starts))
        return run_search(repr(self), self.search, victim, ball, start, numbers)


def _chunks(total: int, most: int) -> Iterator[range]:
    """Small at first, since weak agents fall to the first start."""
    start, size = 0, 1
    while start < total:
        yield range(start, min(start + size, total))
        start, size = start + size, min(4 * size, most)
