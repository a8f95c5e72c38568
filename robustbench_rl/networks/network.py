"""One network class for every feed-forward agent: a trunk, a score head and perhaps a value head."""

import math

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.layers import INPUT_LAYERS, Conv, Residual


class Network(nn.Module):
    """Maps observations [B, ...] in [0, 1] to scores [B, A]: Q-values or logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        layers, width = _image_layers(architecture)
        hidden = architecture.hidden
        shared = len(hidden) - (architecture.head == "dueling" and bool(hidden))
        layers += _dense(width, hidden[:shared])
        width, own = (width, *hidden)[shared], hidden[shared:]

        def stream(outputs: int) -> nn.Sequential:
            return nn.Sequential(*_dense(width, own), nn.Linear((width, *own)[-1], outputs))

        self.trunk = nn.Sequential(*layers)
        self.head = stream(architecture.actions)
        self.value = None if architecture.head == "plain" else stream(1)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.trunk(obs)
        scores: Tensor = self.head(features)
        if self.architecture.head == "dueling":
            assert self.value is not None
            scores = self.value(features) + scores - scores.mean(1, keepdim=True)
        return scores

    def logits_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        assert self.value is not None
        features = self.trunk(obs)
        return self.head(features), self.value(features).squeeze(1)

    def input_layers(self) -> list[nn.Module]:
        """The layer, if there is one, that treats each pixel on its own."""
        return [] if self.architecture.inputs == "raw" else [self.trunk[0]]

    def decision_layers(self) -> nn.Sequential:
        """The layers that give the scores up to a constant for each row, which no choice depends on."""
        return nn.Sequential(*self.trunk, *self.head)


def _dense(width: int, sizes: tuple[int, ...]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in zip((width, *sizes), sizes, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers


def _image_layers(architecture: Architecture) -> tuple[list[nn.Module], int]:
    """The layers up to and including the flattening, and how many features they give."""
    channels, *size = architecture.obs_shape
    if (architecture.convs or architecture.impala) and len(size) != 2:
        raise UsageError("A convolutional network needs image observations. Use --network mlp.")
    first = INPUT_LAYERS.get(architecture.inputs)
    layers: list[nn.Module] = [first(architecture.obs_shape)] if first else []
    for outputs, kernel, stride in architecture.convs:
        layers += [Conv(channels, outputs, kernel, stride), nn.ReLU()]
        channels, size = outputs, [(side - kernel) // stride + 1 for side in size]
        if min(size) < 1:
            raise UsageError(
                f"Observations of shape {architecture.obs_shape} are too small for this network. "
                "Use --network tiny or mlp."
            )
    for outputs in architecture.impala:
        layers += [Conv(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1), _block(outputs), _block(outputs)]
        channels, size = outputs, [(side + 1) // 2 for side in size]
    if architecture.impala:
        layers.append(nn.ReLU())
    return [*layers, nn.Flatten()], channels * math.prod(size)


def _block(channels: int) -> Residual:
    return Residual(
        nn.ReLU(), Conv(channels, channels, 3, padding=1), nn.ReLU(), Conv(channels, channels, 3, padding=1)
    )


def channels_last(module: nn.Module) -> None:
    """Lay convolution weights out as the fast kernels want them, in place."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
