"""From an observation to a direction for the action, and from that direction to a perturbation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.episode import Perturb
from robustbench_rl.attacks.losses import Loss, margin
from robustbench_rl.attacks.victim import Victim, ball_around, has_box_actions

MOST_FEATURES = 96
_MOST_FITTED = 1024  # inputs
_LEAST_SPREAD = 0.05  # of the mean one, so that an entry which hardly varies in clean play is not blown up
_MOST_FEATURE = 10
_BOX_STEPS, _DISCRETE_STEPS = 1, 4
_LAST_STEP = 0.25  # in eps; the first is all of it

Direct = Callable[[Tensor], Tensor]  # from inputs [B, D] on the CPU to directions [B, A]
Layers = Sequence[Tensor]  # the weight and the bias of each layer, with tanh between layers


class Features(NamedTuple):
    """The leading principal components of the standardised inputs: a true observation, then the agent's scores."""

    mean: Tensor
    projection: Tensor

    @classmethod
    def fit(cls, inputs: Tensor) -> "Features":
        inputs = inputs[:: len(inputs) // _MOST_FITTED + 1]
        mean, spread = inputs.mean(0), inputs.std(0, correction=0)
        spread = spread + _LEAST_SPREAD * spread.mean() + 1e-8
        _, sizes, axes = torch.linalg.svd((inputs - mean) / spread, full_matrices=False)
        usual_size = (sizes[:MOST_FEATURES].square().mean() / len(inputs)).sqrt().clamp(min=1e-3)
        return cls(mean, axes[:MOST_FEATURES].T / spread[:, None] / usual_size)

    def of(self, inputs: Tensor) -> Tensor:
        return ((inputs.to(self.mean) - self.mean) @ self.projection).clamp(-_MOST_FEATURE, _MOST_FEATURE)


def forward(layers: Layers, values: Tensor) -> Tensor:
    for at in range(0, len(layers), 2):
        values = F.linear(values.tanh() if at else values, layers[at], layers[at + 1])
    return values


def named(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{at}": tensor for at, tensor in enumerate(tensors)}


def listed(prefix: str, learned: Mapping[str, Tensor]) -> list[Tensor]:
    """What `named` stored."""
    count = sum(name.rpartition(".")[0] == prefix for name in learned)
    return [learned[f"{prefix}.{at}"] for at in range(count)]


def inputs_of(victim: Victim, obs: Tensor) -> Tensor:
    return torch.cat([obs.flatten(1), victim.clean_scores.nan_to_num(neginf=0)], 1).cpu()


def pushing(direct: Direct, steps: int | None) -> Perturb:
    """Sign steps through the policy, which move its action as `direct` says."""

    def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        with torch.no_grad():
            loss = _towards(victim, direct(inputs_of(victim, obs)).to(obs))
        ball, point = ball_around(victim, obs, eps), obs
        count = steps or (_BOX_STEPS if has_box_actions(victim) else _DISCRETE_STEPS)
        for share_of_eps in _LAST_STEP ** np.linspace(0, 1, count):
            point = ball.steepest_step(point, victim.gradient(point, loss), float(share_of_eps) * eps)
        return point

    return perturb


def _towards(victim: Victim, direction: Tensor) -> Loss:
    """Among discrete actions, a direction names the one with its largest entry."""
    if has_box_actions(victim):
        return lambda scores: (scores * direction).sum(1)
    effects = victim.effects
    return partial(margin, wanted=effects == effects[direction.argmax(1)][:, None])
