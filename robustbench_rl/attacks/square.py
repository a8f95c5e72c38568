"""Square (Andriushchenko et al., 2020): a random search that reads only the scores."""

import bisect
import math
from dataclasses import dataclass
from functools import lru_cache
from types import EllipsisType

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.ascent import limits, per_row
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.losses import margin
from robustbench_rl.attacks.race import Race, run_race

Patch = tuple[EllipsisType, slice, slice]
_FIRST_AREA = 0.3  # of the image, for the first patch
_HALVINGS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # shares of the queries after which the area halves


@dataclass
class Square(Attack):
    """Starts from stripes, and keeps each patch that does not lower the margin. A vector is one row of pixels."""

    steps: int = 100
    deterministic = True
    needs_gradients = False

    def __post_init__(self) -> None:
        self.cost = self.steps / 3

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        shape = tuple(obs.shape[1:]) if obs.ndim == 4 else (1, 1, obs[0].numel())
        stripes, patches = _draw(shape, self.steps, obs.device)
        obs_shape = obs.shape[1:]

        def search(victim: Victim, low: Tensor, high: Tensor, wanted: Tensor) -> Tensor:
            race, point = Race(victim, low), high.where(stripes, low)
            best = margin(victim.scores(point.view(-1, *obs_shape)), wanted)
            for patch, bright in patches:
                point, best, low, high, wanted = race.end(best > 0, point, point, best, low, high, wanted)
                if not len(point):
                    break
                tried = point.clone()
                tried[patch] = high[patch].where(bright, low[patch])
                value = margin(race.victim.scores(tried.view(-1, *obs_shape)), wanted)
                kept = value >= best  # on flat scores, a random walk
                point[patch] = tried[patch].where(per_row(kept, point), point[patch])
                best = value.where(kept, best)
            return race.finish(point)

        effects, (low, high) = victim.effects, (limit.reshape(-1, *shape) for limit in limits(obs, eps))
        wanted = effects != effects[victim.action][:, None]
        return run_race(victim, "square", self.steps, search, low, high, wanted).view_as(obs)


@lru_cache(maxsize=4)
def _draw(shape: tuple[int, ...], steps: int, device: torch.device) -> tuple[Tensor, list[tuple[Patch, Tensor]]]:
    """Which stripes are bright, and each patch with its bright channels.

    Every observation gets the same, so outcomes can be cached.
    """
    (channels, height, width), fixed, patches = shape, torch.Generator().manual_seed(0), []
    stripes = torch.rand(channels, 1, width, generator=fixed).to(device) < 0.5
    for query in range(1, steps):
        area = _FIRST_AREA * height * width / 2 ** bisect.bisect(_HALVINGS, query / steps)
        tall = min(max(round(math.sqrt(area)), 1), height)
        wide = min(max(round(area / tall), 1), width)
        top, left = (int(torch.randint(room + 1, (), generator=fixed)) for room in (height - tall, width - wide))
        bright = torch.rand(channels, 1, 1, generator=fixed).to(device) < 0.5
        patches.append(((..., slice(top, top + tall), slice(left, left + wide)), bright))
    return stripes, patches
