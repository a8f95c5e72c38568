"""PPO's losses (Schulman et al., 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor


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


def standardised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)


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
