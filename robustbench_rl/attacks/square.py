"""Square (Andriushchenko et al., 2020): a random search that reads only the scores."""

import bisect
import math
from dataclasses import dataclass
from functools import lru_cache
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_rl.accel.early_exit import EarlyExit
from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BallSearch
from robustbench_rl.attacks.victim import Victim, run_search_with_exits
from robustbench_rl.threats.base import Ball, per_row
from robustbench_rl.threats.linf import Linf

Patch = tuple[EllipsisType, slice, slice]
_FIRST_AREA = 0.3  # of the image, for the first patch
_HALVINGS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # shares of the queries after which the area halves


class _Walk(NamedTuple):
    """Where each row's search stands. Points are images, between the ball's corners `low` and `high`."""

    point: Tensor
    margin: Tensor
    low: Tensor
    high: Tensor
    goal: Tensor  # [B, A]


@dataclass
class Square(BallSearch):
    """Starts from stripes, and keeps each patch that does not lower the margin. A vector is one row of pixels.

    With box actions the margin is the distance from the clean action, and no margin is enough.
    """

    steps: int = 100
    deterministic = True
    needs_gradients = False
    threats = (Linf,)

    def __post_init__(self) -> None:
        self.cost = self.steps / 3

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        obs = ball.centre
        image_shape = tuple(obs.shape[1:]) if obs.ndim == 4 else (1, 1, obs[0].numel())
        stripes, patches = _draw(image_shape, self.steps, victim._attack_seed, obs.device)
        obs_shape, space = obs.shape[1:], victim._space

        def margin_at(victim: Victim, image: Tensor, goal: Tensor) -> Tensor:
            return space.margin(victim.scores(image.view(-1, *obs_shape)), goal)

        def search(victim: Victim, ball: Ball, goal: Tensor) -> Tensor:
            low, high = ball.low.reshape(-1, *image_shape), ball.high.reshape(-1, *image_shape)
            exits, start = EarlyExit(victim, low), high.where(stripes, low)
            walk = _Walk(start, margin_at(victim, start, goal), low, high, goal)
            for patch, bright in patches:
                walk = exits.stop(walk.margin > space.winning_margin, walk.point, walk)
                if exits.all_stopped:
                    break
                tried = walk.point.clone()
                tried[patch] = walk.high[patch].where(bright, walk.low[patch])
                tried_margin = margin_at(exits.victim, tried, walk.goal)
                kept = tried_margin >= walk.margin  # on flat scores, a random walk
                walk.point[patch] = tried[patch].where(per_row(kept, tried), walk.point[patch])
                walk = walk._replace(margin=tried_margin.where(kept, walk.margin))
            return exits.finish(walk.point)

        goal = space.goal(victim.action, victim.effects)
        return run_search_with_exits("square", self.steps, search, victim, ball, goal).view_as(obs)


@lru_cache(maxsize=4)
def _draw(
    shape: tuple[int, ...], steps: int, seed: int, device: torch.device
) -> tuple[Tensor, list[tuple[Patch, Tensor]]]:
    """Which stripes are bright, and each patch with its bright channels.

    Every observation gets the same, so outcomes can be cached.
    """
    (channels, height, width), fixed, patches = shape, torch.Generator().manual_seed(seed), []
    stripes = torch.rand(channels, 1, width, generator=fixed).to(device) < 0.5
    for query in range(1, steps):
        area = _FIRST_AREA * height * width / 2 ** bisect.bisect(_HALVINGS, query / steps)
        tall = min(max(round(math.sqrt(area)), 1), height)
        wide = min(max(round(area / tall), 1), width)
        top, left = (int(torch.randint(room + 1, (), generator=fixed)) for room in (height - tall, width - wide))
        bright = torch.rand(channels, 1, 1, generator=fixed).to(device) < 0.5
        patches.append(((..., slice(top, top + tall), slice(left, left + wide)), bright))
    return stripes, patches
