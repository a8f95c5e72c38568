"""PPO's estimators (Schulman et al., 2016 and 2017)."""

import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """[B], from the ratio of each action's probability now to that when it was chosen. Higher is better."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def advantages(
    reward: Tensor, value: Tensor, ended: Tensor, gamma: float, gae_lambda: float, known: Tensor | None = None
) -> Tensor:
    """Generalised advantage estimates [T, N]. `value` is [T + 1, N]. A step that is not `known` gets 0."""
    result, ahead = torch.empty_like(reward), torch.zeros_like(reward[0])
    for t in reversed(range(len(reward))):
        ahead = reward[t] + gamma * ~ended[t] * (value[t + 1] + gae_lambda * ahead) - value[t]
        result[t] = ahead = ahead if known is None else ahead * known[t]
    return result


def standardised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
