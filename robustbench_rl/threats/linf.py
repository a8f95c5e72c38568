"""The L-infinity norm: each value of an observation may move by up to eps."""

from collections.abc import Sequence

from torch import Tensor

from robustbench_rl.threats.base import Ball, Norm, like
from robustbench_rl.threats.ledger import TimeStep


class Linf(Norm):
    has_bounds = fits_graphs = True

    def radius(self, eps: float) -> float:
        return self.obs_range.radius(eps)

    def project(self, change: Tensor, radius: Tensor) -> Tensor:
        return change.clamp(-radius, radius)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def ball(self, obs: Tensor, radius: Tensor | float) -> Ball:
        return Cube(obs, like(obs, radius), *self.obs_range.limits(obs, radius), self)

    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        return self.obs_range.as_shown(choice)


class Cube(Ball):
    """`low` and `high` are its corners, so each operation is a single pass over the batch."""

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(self.low, self.high)

    def steepest_step(self, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        return point.addcmul(gradient.sign(), like(point, size)).clamp_(self.low, self.high)

    def sample(self, uniform: Tensor) -> Tensor:
        return self.centre + self.radius * (2 * uniform - 1)

    def sample_in_place(self, uniform: Tensor) -> Tensor:
        return uniform.mul_(2 * self.radius).sub_(self.radius).add_(self.centre)
