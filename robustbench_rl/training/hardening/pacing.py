"""An eps that rises as fast as the network can bear. This is ours, not the BCL paper's."""

import math

import torch
from torch import Tensor, nn

from robustbench_rl.training.settings.shared import Settings

_LEAST_EPS = 1e-7  # a deep undefended network's bounds are already wide just above this
_FIRST_SHARE = 1e-3  # of the target, where eps starts from 0
_CURVED_SHARE = 0.25  # of an unhindered ramp, in which eps grows by a constant factor
_MEMORY = 0.95  # of the running regret, at each update
_RETREAT = 0.97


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
        updates = max(settings.updates() * settings.pace_share, 1)
        self._growth = math.expm1(math.log(1 / _FIRST_SHARE) / (updates * _CURVED_SHARE))
        self._most_rise = max(settings.eps - settings.eps_start, settings.eps / 10) / (updates * (1 - _CURVED_SHARE))
        start = settings.eps_start or settings.eps * _FIRST_SHARE
        self.register_buffer("state", torch.tensor([start, 0.0], dtype=torch.float64))

    @property
    def eps(self) -> float:
        """As users give it."""
        return float(self.state[0])

    @property
    def regret(self) -> float:
        return float(self.state[1])

    def update(self, batch_regret: float, speed: float) -> None:
        eps, recent = self.eps, _MEMORY * self.regret + (1 - _MEMORY) * batch_regret
        if recent < self._limit:
            eps = min(eps + speed * min(self._growth * eps, self._most_rise), self._target)
        elif min(recent, batch_regret) > (1 + self._limit) / 2:  # such a loss would flatten the network
            eps = max(eps * _RETREAT, _LEAST_EPS)
        self.state[0], self.state[1] = eps, recent
