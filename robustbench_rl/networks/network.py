"""One network class for every feed-forward agent: a trunk, a score head and perhaps a value head."""

import math

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.layers import INPUT_LAYERS, Conv, MeanOverQuantiles, Quantiles, Residual


class CardNetwork(nn.Module):
    """Weights that a model card can describe."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture


class Network(CardNetwork):
    """Maps observations [B, ...] in [0, 1] to scores [B, A]: Q-values or logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        layers, width = _image_layers(architecture)
        hidden = architecture.hidden
        shared = len(hidden) - (architecture.head in ("dueling", "quantile") and bool(hidden))
        layers += dense(width, hidden[:shared])
        width, own = (width, *hidden)[shared], hidden[shared:]

        def stream(outputs: int) -> nn.Sequential:
            return nn.Sequential(*dense(width, own), nn.Linear((width, *own)[-1], outputs))

        self.trunk = nn.Sequential(*layers)
        self.head = stream(architecture.actions)
        self.value = stream(1) if architecture.head in ("dueling", "actor-critic") else None
        if architecture.head == "quantile":  # the last layer is linear, so the mean may come before it
            self.head.insert(0, Quantiles(width)).insert(-1, MeanOverQuantiles())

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

    def quantile_values(self, obs: Tensor, taus: Tensor) -> Tensor:
        """[B, K, A]: the return of each action at the quantiles `taus`, which are [B, K] or [K]."""
        spread, *hidden, _, last = self.head
        values = spread(self.trunk(obs), taus)
        for layer in hidden:
            values = layer(values)
        return last(values)

    def input_layers(self) -> list[nn.Module]:
        """The layer, if there is one, that treats each pixel on its own."""
        return [] if self.architecture.inputs == "raw" else [self.trunk[0]]

    def decision_layers(self) -> nn.Sequential:
        """The layers that give the scores up to a constant for each row, which no choice depends on."""
        return nn.Sequential(*self.trunk, *self.head)


def dense(width: int, sizes: tuple[int, ...]) -> list[nn.Module]:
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


def he_initialise(module: nn.Module) -> None:
    """With torch's own initialisation the biases drown small sprites, and every unit dies."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)


def channels_last(module: nn.Module) -> None:
    """Lay convolution weights out as the fast kernels want them, in place."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
