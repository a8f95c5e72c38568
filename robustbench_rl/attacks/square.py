"""Square (Andriushchenko et al., 2020): a random search that reads only the scores."""

import bisect
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.ascent import limits
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.losses import margin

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
        channels, height, width = obs.shape[1:] if obs.ndim == 4 else (1, 1, obs[0].numel())
        low, high = (limit.reshape(-1, channels, height, width) for limit in limits(obs, eps))
        wanted = victim.effects != victim.effects[victim.action][:, None]

        def lead(rows: Tensor, images: Tensor) -> Tensor:
            return margin(victim.rows(rows).scores(images.view(-1, *obs.shape[1:])), wanted[rows])

        # Every observation gets the same stripes and patches, so outcomes can be cached.
        fixed = torch.Generator().manual_seed(0)
        point = high.where(torch.rand(channels, 1, width, generator=fixed).to(obs.device) < 0.5, low)
        best = lead(torch.arange(len(obs), device=obs.device), point)
        for query in range(1, self.steps):
            if not len(rows := (best <= 0).nonzero().squeeze(1)):
                break
            area = _FIRST_AREA * height * width / 2 ** bisect.bisect(_HALVINGS, query / self.steps)
            tall = min(max(round(math.sqrt(area)), 1), height)
            wide = min(max(round(area / tall), 1), width)
            top, left = (int(torch.randint(room + 1, (), generator=fixed)) for room in (height - tall, width - wide))
            bright = torch.rand(channels, 1, 1, generator=fixed).to(obs.device) < 0.5
            tried, patch = point[rows], (..., slice(top, top + tall), slice(left, left + wide))
            tried[patch] = high[patch][rows].where(bright, low[patch][rows])
            value = lead(rows, tried)
            kept = value >= best[rows]  # on flat scores, a random walk
            point[rows[kept]], best[rows[kept]] = tried[kept], value[kept]
        return point.view_as(obs)
