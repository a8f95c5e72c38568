"""The Euclidean norm, on each observation or on all those of an episode together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_rl.threats.base import Ball, Norm, like, per_row
from robustbench_rl.threats.ledger import Ledger, TimeStep

_TINY = 1e-30
_CRUMB = 1e-3  # of an episode's budget; less is not worth a search


def length(values: Tensor) -> Tensor:
    """Each row's, in the shape that broadcasts against it."""
    return per_row(torch.linalg.vector_norm(values.flatten(1), dim=1), values)


class L2(Norm):
    has_bounds = fits_graphs = True

    def project(self, change: Tensor, radius: Tensor) -> Tensor:
        return change * _shrinking(change, radius)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient / length(gradient).clamp(min=_TINY)

    def ball(self, obs: Tensor, radius: Tensor | float) -> Ball:
        return RoundBall(obs, like(obs, radius), *self.obs_range.limits(obs, math.inf), self)

    def usual_change(self, eps: float, values: int) -> float:
        return self.radius(eps) / values**0.5


class L2Episode(L2):
    limits_length, has_bounds = True, False

    def radius_at(self, step: TimeStep) -> float:
        whole = self.radius(step.eps)
        left = math.sqrt(max(whole**2 - step.ledger.spent, 0))
        return left if left > _CRUMB * whole else 0.0

    def noted(self, ledgers: list[Ledger], obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> list[Ledger]:
        costs = (self.shown(obs, choice, steps) - obs).double().square().flatten(1).sum(1).tolist()
        pairs = zip(ledgers, costs, strict=True)
        return [ledger._replace(spent=ledger.spent + cost) if cost else ledger for ledger, cost in pairs]


class RoundBall(Ball):
    def project(self, point: Tensor) -> Tensor:
        """What the valid range cuts off does not count against the radius. The second pass makes sure of the radius."""
        share = _shrinking(point.clamp(self.low, self.high).sub_(self.centre), self.radius)
        nearer = self.centre.lerp(point, share).clamp_(self.low, self.high)
        return self.centre.lerp(nearer, _shrinking(nearer - self.centre, self.radius))

    def steepest_step(self, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        return self.project(point.addcmul(gradient, size / length(gradient).clamp(min=1e-20)))

    def sample(self, uniform: Tensor) -> Tensor:
        """A point of the sphere, where nearly all the volume of a ball with many dimensions lies."""
        normal = (2 * uniform - 1).clamp(min=-1 + 1e-7).erfinv().expand_as(self.centre)
        return self.centre + self.radius * self.norm.steepest(normal)


def _shrinking(change: Tensor, radius: Tensor) -> Tensor:
    return (radius / length(change).clamp(min=_TINY)).clamp(max=1)
