"""PPO's losses (Schulman et al., 2017), and the robust surrogates of RADIAL and BCL."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_rl.bounds.interval import box, gap_bounds, score_bounds
from robustbench_rl.networks.network import Network
from robustbench_rl.training.adversary import adversarial_examples
from robustbench_rl.training.settings import Settings

LogitPair = tuple[Tensor, Tensor]


class Choices(NamedTuple):
    """What the policy did when it played. All are [B]."""

    action: Tensor
    log_prob: Tensor
    advantage: Tensor


def log_prob(logits: Tensor, action: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, action[:, None]).squeeze(1)


def clipped_surrogate(logits: Tensor, choices: Choices, clip: float) -> Tensor:
    """[B]; higher is better."""
    ratio = (log_prob(logits, choices.action) - choices.log_prob).exp()
    return torch.minimum(ratio * choices.advantage, ratio.clamp(1 - clip, 1 + clip) * choices.advantage)


def robust_surrogate(extremes: LogitPair, choices: Choices, clip: float) -> Tensor:
    """The lower of the surrogates at two perturbed sets of logits."""
    return torch.minimum(*(clipped_surrogate(logits, choices, clip) for logits in extremes))


def mix(first: Tensor, second: Tensor, action: Tensor) -> LogitPair:
    """The taken action's logit from `first` with the others from `second`, and the reverse."""
    taken = torch.zeros_like(first, dtype=torch.bool).scatter(1, action[:, None], True)
    return torch.where(taken, first, second), torch.where(taken, second, first)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    held = old_value + (value - old_value).clamp(-clip, clip)
    return 0.5 * torch.maximum((value - target).square(), (held - target).square()).mean()


def entropy(logits: Tensor) -> Tensor:
    logs = logits.log_softmax(1)
    return -(logs.exp() * logs).sum(1).mean()


def advantages(reward: Tensor, value: Tensor, ended: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates [T, N]. `value` is [T + 1, N]."""
    result, ahead = torch.empty_like(reward), torch.zeros_like(reward[0])
    for t in reversed(range(len(reward))):
        onward = gamma * ~ended[t]
        result[t] = ahead = reward[t] + onward * (value[t + 1] + gae_lambda * ahead) - value[t]
    return result


def _adversarial(
    network: Network,
    obs: Tensor,
    logits: Tensor,
    action: Tensor,
    eps: float,
    settings: Settings,
    generator: torch.Generator,
) -> LogitPair:
    attacked = adversarial_examples(network, obs, eps, logits.detach(), action, settings, generator)
    return mix(network(attacked), logits, action)


def _radial(
    network: Network,
    obs: Tensor,
    logits: Tensor,
    action: Tensor,
    eps: float,
    settings: Settings,
    generator: torch.Generator,
) -> LogitPair:
    layers, region = network.decision_layers(), box(obs, eps)
    if settings.bounds == "interval":
        bounds = score_bounds(layers, region)
        return mix(bounds.upper, bounds.lower, action)
    gaps, rows = gap_bounds(layers, region), torch.arange(len(obs))
    return gaps.lower[rows, :, action], gaps.upper[rows, :, action]  # logits relative to the taken action's


ROBUST_LOGITS: dict[str, Callable[[Network, Tensor, Tensor, Tensor, float, Settings, torch.Generator], LogitPair]] = {
    "at": _adversarial,
    "radial": _radial,
}
