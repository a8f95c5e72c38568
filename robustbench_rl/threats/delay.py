"""Observations that come late."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.base import refuse_masks
from robustbench_rl.threats.choices import ObservationChoice, Setting
from robustbench_rl.threats.ledger import Ledger, TimeStep

_DELAYS_TRIED = 4


class Delay(ObservationChoice):
    """The agent may be shown any of the last eps observations in place of the present one."""

    keeps_ledger = True

    def misfit(self, env: EnvInfo) -> str | None:
        return refuse_masks(env)

    def radius(self, eps: float) -> float:
        return math.ceil(eps)  # it is a fraction only while it ramps up in training

    def settings(self, radius: float) -> list[Setting]:
        delays = {math.ceil(radius * part / _DELAYS_TRIED) for part in range(1, _DELAYS_TRIED + 1)}
        return [((delay + 0.5) / (radius + 1),) for delay in sorted(delays, reverse=True)]

    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        delays = (choice[:, 0].abs() * (self.radius(steps[0].eps) + 1)).long().tolist()
        rows = zip(obs, delays, (step.ledger.past for step in steps), strict=True)
        return torch.stack([(*past, now)[max(len(past) - delay, 0)] for now, delay, past in rows])

    def noted(self, ledgers: list[Ledger], obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> list[Ledger]:
        most = int(self.radius(steps[0].eps))
        pasts = ((*ledger.past, now.clone()) for ledger, now in zip(ledgers, obs, strict=True))
        return [
            ledger._replace(past=past[max(len(past) - most, 0) :]) for ledger, past in zip(ledgers, pasts, strict=True)
        ]
