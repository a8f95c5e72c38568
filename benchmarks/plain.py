"""The baselines: networks and attacks as papers' scripts write them, in float32 and with weight gradients."""

import copy
from collections.abc import Callable
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustbench_rl as rb
from robustbench_rl.agents.policy import builtin_network
from robustbench_rl.envs.registry import make_env
from robustbench_rl.networks.space_to_depth import Conv
from robustbench_rl.spaces.observations import to_tensor

EPS = 10
Perturb = Callable[[nn.Module, Tensor], Tensor]


def plain_network(model: rb.Model) -> nn.Module:
    """The model's weights in stock layers."""
    network = copy.deepcopy(builtin_network(model.policy))
    assert network is not None
    for layer in network.modules():
        if type(layer) is Conv:
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
    for parameter in network.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return network.eval().requires_grad_()


def _step(network: nn.Module, obs: Tensor, point: Tensor, action: Tensor, size: float) -> Tensor:
    network.zero_grad()
    F.cross_entropy(network(point.requires_grad_()), action).backward()
    assert point.grad is not None
    return (point + size * point.grad.sign()).detach().clamp(obs - EPS / 255, obs + EPS / 255).clamp(0, 1)


def pgd(network: nn.Module, obs: Tensor) -> Tensor:
    action, point = network(obs).argmax(1), obs.clone()
    for _ in range(30):
        point = _step(network, obs, point, action, 0.1 * EPS / 255)
    return point


def ri_fgsm_multi(network: nn.Module, obs: Tensor, together: int = 1000) -> Tensor:
    """For one observation. The BCL authors try all 1000 starts in one batch; smaller ones can stop early."""
    action, obs = network(obs).argmax(1).repeat(together), torch.cat([obs] * together)
    for _ in range(1000 // together):
        start = (obs + torch.empty_like(obs).uniform_(-EPS / 255, EPS / 255)).clamp(0, 1)
        points = _step(network, obs, start, action, 0.375)
        if len(flipping := points[network(points).argmax(1) != action]):
            return flipping[:1]
    return points[:1]


def play(model: rb.Model, network: nn.Module, attack: Perturb, steps: int, seed: int) -> tuple[Tensor, float]:
    """One game at a time. Gives the frames met, and the share on which the action changed."""
    device, frames, flips = next(network.parameters()).device, [], 0
    with closing(make_env(model.env)) as env:
        frame = env.reset(seed)
        for step in range(steps):
            frames.append(obs := to_tensor(frame[None], device))
            action = int(network(attack(network, obs)).argmax())
            flips += action != int(network(obs).argmax())
            frame, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                frame = env.reset(seed + step)
    return torch.cat(frames), flips / steps
