"""A network for Catch as a user might write it, with layers that no model card can describe."""

import torch
from torch import Tensor, nn


class Padded(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Conv2d(12, 12, 3, padding=1)
        self.head = nn.Sequential(nn.Linear(12 * 12 * 12, 48), nn.ReLU(), nn.Linear(48, 3))

    def forward(self, obs: Tensor) -> Tensor:
        features = self.stem(obs)
        features = features + torch.tanh(self.block(features))
        return self.head(features.view(features.size(0), -1))
