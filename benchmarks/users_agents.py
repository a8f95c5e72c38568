"""Untrained networks as users write them. SHAPES_SEED decides their shapes, so that nothing is tuned to one."""

import os
import random
from itertools import pairwise

import torch
from torch import nn

ACROBOT_INPUTS, MOUNTAIN_CAR_INPUTS, ACTIONS, PONG_ACTIONS = 6, 2, 3, 6


def seeded(name: str) -> random.Random:
    rng = random.Random(f"{name} {os.environ.get('SHAPES_SEED', '0')}")
    torch.manual_seed(rng.getrandbits(32))
    return rng


def _mlp(sizes: list[int], activation: type[nn.Module]) -> nn.Sequential:
    """Its weights are larger than PyTorch's, under which every input would get the same action."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        nn.init.orthogonal_((layer := nn.Linear(inputs, outputs)).weight, 2.0)
        layers += [layer, activation()]
    return nn.Sequential(*layers[:-1])


def small_mlp() -> nn.Sequential:
    rng = seeded("small")
    return _mlp([ACROBOT_INPUTS, rng.randint(24, 96), rng.randint(24, 96), ACTIONS], nn.Tanh)


def wide_mlp() -> nn.Sequential:
    rng = seeded("wide")
    return _mlp([MOUNTAIN_CAR_INPUTS, rng.randint(200, 450), rng.randint(200, 450), ACTIONS], nn.ReLU)


def cnn() -> nn.Sequential:
    rng = seeded("cnn")
    first, second, hidden = rng.randint(10, 24), rng.randint(20, 40), rng.randint(64, 160)
    return nn.Sequential(
        nn.Conv2d(4, first, 7, 4, 3), nn.BatchNorm2d(first), nn.ReLU(),
        nn.Conv2d(first, second, 3, 2, 1), nn.BatchNorm2d(second), nn.ReLU(),
        nn.Flatten(), nn.Linear(second * 11 * 11, hidden), nn.ReLU(), nn.Linear(hidden, PONG_ACTIONS),
    ).eval()  # fmt: skip
