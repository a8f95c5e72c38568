"""Trying many starts for each observation in bounded memory, and stopping once none can do better."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from robustbench_rl.attacks.base import Victim

# Candidates alive at once.
_BUDGET = {"cpu": 32, "cuda": 1024}
_MOST_STARTS = 64  # of one row, so that fewer rows always need less memory


def any_other_action(victim: Victim) -> Tensor:
    return torch.ones_like(victim.clean_scores).scatter(1, victim.action[:, None], 0.0)


def lowest_scored_action(victim: Victim) -> Tensor:
    return -victim.clean_scores


def _chunks(total: int, most: int) -> Iterator[range]:
    """Small at first, since weak agents fall to the first start."""
    start, size = 0, 1
    while start < total:
        yield range(start, min(start + size, total))
        start, size = start + size, min(4 * size, most)


def best_of_restarts(
    victim: Victim,
    obs: Tensor,
    restarts: int,
    merit: Tensor,
    candidates: Callable[[Tensor, range], Tensor],
) -> Tensor:
    """For each row, the earliest candidate that leads to the action of highest `merit` [B, A].

    `candidates(rows, starts)` gives one observation for each row and start, rows outermost.
    """
    budget = _BUDGET[obs.device.type]
    ceiling = merit.masked_fill(~victim.possible, -torch.inf).amax(1)
    best, best_merit = obs.clone(), torch.full_like(ceiling, -torch.inf)
    for starts in _chunks(restarts, min(budget, _MOST_STARTS)):
        unfinished = (best_merit < ceiling).nonzero().squeeze(1)
        if not len(unfinished):
            break
        for rows in unfinished.split(budget // len(starts)):
            tried = candidates(rows, starts)
            actions = victim.rows(rows.repeat_interleave(len(starts))).scores(tried).argmax(1)
            reached, start = merit[rows].gather(1, actions.view(len(rows), -1)).max(1)
            better = reached > best_merit[rows]
            best[rows[better]] = tried.unflatten(0, (len(rows), -1))[better, start[better]]
            best_merit[rows[better]] = reached[better]
    return best
