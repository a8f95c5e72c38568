"""An eps that rises as fast as the network can bear. This is ours, not the BCL paper's."""

import math

import torch
from torch import Tensor, nn

from robustbench_rl.specs.training import Settings

_FIRST_SHARE = 1e-3  # of the target, where eps starts from 0
_LEAST_SHARE = 2e-4  # much further down, rounding would hide the width of the bounds
_CURVED_SHARE = 0.25  # of an unhindered ramp, in which eps grows by a constant factor
_MEMORY = 0.95  # of the running regret, at each update
_RETREAT = 0.97
_MOST_SOFTENED_LOSS = 0.05


def regret(worth: Tensor, clean_action: Tensor, reachable: Tensor) -> Tensor:
    """What an attacker can take, as a share of what choosing the worst action would.

    `worth` [B, A] values each action, and `reachable` [B, A] marks those that the attacker can cause.
    """
    held = worth.gather(1, clean_action[:, None])
    taken = ((held - worth) * reachable).amax(1).clamp(min=0)
    return taken.sum() / (worth.amax(1) - worth.amin(1)).sum().clamp(min=1e-12)


class Pacer(nn.Module):
    """Raises eps after each update at which the recent regret is low, and lowers it where that is far too high."""

    state: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._target, self._limit = settings.eps, settings.max_regret
        self._excessive_regret = (1 + settings.max_regret) / 2
        updates = max(settings.updates() * settings.pace_share, 1)
        self._growth = math.expm1(math.log(1 / _FIRST_SHARE) / (updates * _CURVED_SHARE))
        self._most_rise = max(settings.eps - settings.eps_start, settings.eps / 10) / (updates * (1 - _CURVED_SHARE))
        start = settings.eps_start or settings.eps * _FIRST_SHARE
        self.register_buffer("state", torch.tensor([start, 0.0], dtype=torch.float64))

    @property
    def eps(self) -> float:
        """The eps that has been reached, in the unit in which users give it."""
        return float(self.state[0])

    @property
    def regret(self) -> float:
        return float(self.state[1])

    def update(self, batch_regret: float, speed: float) -> None:
        eps, recent = self.eps, _MEMORY * self.regret + (1 - _MEMORY) * batch_regret
        if recent < self._limit:
            eps = min(eps + speed * min(self._growth * eps, self._most_rise), self._target)
        elif min(recent, batch_regret) > self._excessive_regret:
            eps = max(eps * _RETREAT, self._target * _LEAST_SHARE)
        self.state[0], self.state[1] = eps, recent

    def softened(self, loss: Tensor, batch_regret: Tensor) -> Tensor:
        """A hinge far beyond what the network can bear would flatten it, so it gets the gradient of its logarithm.

        On a deep undefended network it is in the millions at any eps.
        """
        share = _MOST_SOFTENED_LOSS / loss.detach().abs().clamp(min=_MOST_SOFTENED_LOSS)
        return loss * share.where(batch_regret > self._excessive_regret, 1)
