"""A few pixels or entries may take any valid value. A pixel is one place of an image, in all its channels."""

import math

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.base import Ball, Norm, like, refuse_masks

_LEVELS = 4096  # a draw's digits below this share give a pixel's value


class L0(Norm):
    """The radius is the number of pixels."""

    mixes_eps = False  # the number of pixels that are sought decides how ties break

    def misfit(self, env: EnvInfo) -> str | None:
        if not env.spec.masks and not all(np.isfinite(end).all() for end in (env.obs_range.low, env.obs_range.high)):
            return f"An entry of {env.spec.id} may be any number, so a change to it has no limit. Use l2 or linf."
        return refuse_masks(env)

    def radius(self, eps: float) -> float:
        return math.ceil(eps)  # it is a fraction only while it ramps up in training

    def usual_change(self, eps: float, values: int) -> float:
        return 1.0

    def project(self, change: Tensor, radius: Tensor) -> Tensor:
        return change * _largest(_by_pixel(change.square()), radius)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * _largest(_by_pixel(gradient.abs()), like(gradient, 1.0))

    def ball(self, obs: Tensor, radius: Tensor | float) -> Ball:
        return _SparseBall(obs, like(obs, radius), *self.obs_range.limits(obs, math.inf), self)


class _SparseBall(Ball):
    def project(self, point: Tensor) -> Tensor:
        valid = point.clamp(self.low, self.high)
        return valid.where(_largest(_by_pixel((valid - self.centre).square()), self.radius), self.centre)

    def is_beyond_radius(self, point: Tensor) -> Tensor:
        changed = _by_pixel((point - self.centre).abs()) > 1e-6
        return changed.flatten(1).sum(1) > self.radius.flatten()

    def steepest_step(self, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        """Up to `size` new pixels go to an end of their range, and may displace those that now gain less."""
        size, best_value = like(point, size), self.high.where(gradient > 0, self.low.where(gradient < 0, point))
        gain, changed = _by_pixel(gradient * (best_value - self.centre)), _by_pixel((point - self.centre).abs()) > 0
        new = _largest(gain.masked_fill(changed, -torch.inf), size.ceil().minimum(self.radius))
        kept = _largest(gain.masked_fill(~(changed | new), -torch.inf), self.radius) & (changed | new)
        share = (2 * size / self.radius.clamp(min=1)).clamp(max=1)
        return point.lerp(best_value, share).where(changed, best_value).where(kept, self.centre)

    def sample(self, uniform: Tensor) -> Tensor:
        uniform = uniform.expand_as(self.centre)
        values = self.low.lerp(self.high, (uniform * _LEVELS).frac())
        return values.where(_largest(_by_pixel(uniform), self.radius), self.centre)


def _by_pixel(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True) if values.ndim == 4 else values


def _largest(values: Tensor, count: Tensor) -> Tensor:
    """True for the `count` largest values of each row."""
    flat = values.flatten(1)
    places = flat.topk(min(int(count.max()), flat.shape[1])).indices
    counted = torch.arange(places.shape[1], device=flat.device) < count.reshape(-1, 1)
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, places, counted.expand_as(places)).view(values.shape)
