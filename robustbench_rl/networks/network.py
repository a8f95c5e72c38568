"""One network class for every feed-forward agent: a trunk, a score head and perhaps a value head."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.layers import INPUT_LAYERS, Centre, MeanOverQuantiles, Quantiles, Residual
from robustbench_rl.networks.space_to_depth import Conv


class CardNetwork(nn.Module):
    """Weights that a model card can describe."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def layers_on_the_input(self) -> list[nn.Linear]:
        """All that read the observation, if each is a dense layer. Otherwise none."""
        return []


class ScoreNetwork(CardNetwork, ABC):
    """Maps observations [B, ...] to scores [B, A]: Q-values, logits or mean actions. DQN and PPO train these."""

    @abstractmethod
    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The features that the heads share, and the first layer's output if that is linear in `obs`."""

    @abstractmethod
    def scores(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def state_value(self, features: Tensor) -> Tensor:
        """[B], for PPO."""

    @abstractmethod
    def decision_layers(self) -> nn.Module:
        """What gives the scores up to a constant for each row, which no choice depends on."""

    def decision_scores(self, obs: Tensor) -> Tensor:
        return self.decision_layers()(obs)

    def logits_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features, _ = self.encode(obs)
        return self.scores(features), self.state_value(features)


class Network(ScoreNetwork):
    """The layers that an Architecture lists."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        layers, width = _image_layers(architecture)
        hidden = architecture.hidden
        gaussian = architecture.head == "gaussian"
        shared = 0 if gaussian else len(hidden) - (architecture.head in ("dueling", "quantile") and bool(hidden))
        layers += dense(width, hidden[:shared])
        width, own = (width, *hidden)[shared], hidden[shared:]

        def stream(outputs: int) -> nn.Sequential:
            body = dense(width, own, nn.Tanh if gaussian else nn.ReLU)
            return nn.Sequential(*body, nn.Linear((width, *own)[-1], outputs))

        self.trunk = nn.Sequential(*layers)
        self.head = stream(architecture.actions)
        self.value = stream(1) if architecture.head in ("dueling", "actor-critic", "gaussian") else None
        self.log_std = nn.Parameter(torch.zeros(architecture.actions)) if gaussian else None
        if architecture.head == "quantile":  # the last layer is linear, so the mean may come before it
            self.head.insert(0, Quantiles(width)).insert(-1, MeanOverQuantiles())
        linear = [at for at, layer in enumerate(layers) if isinstance(layer, nn.Conv2d | nn.Linear)]
        self.first_layer_end = linear[0] + 1 if linear and architecture.inputs != "gated" else 0

    def forward(self, obs: Tensor) -> Tensor:
        return self.scores(self.trunk(obs))

    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        values, first = obs, None
        for count, layer in enumerate(self.trunk, start=1):
            values = layer(values)
            if count == self.first_layer_end:
                first = values
        return values, first

    def first_layer_gain(self, euclidean: bool = False) -> Tensor:
        """The most that a perturbation of norm 1 adds to each output of the first layer."""
        centre, layer = self.trunk[0], self.trunk[self.first_layer_end - 1]
        weight = layer.get_parameter("weight").abs()
        if isinstance(centre, Centre):
            scale = centre.scale.abs()
            weight = weight * (scale if weight.ndim > 2 else scale.expand_as(centre.shift).flatten())
        gain = weight.flatten(1).norm(dim=1) if euclidean else weight.flatten(1).sum(1)
        return gain.view(-1, *[1] * (weight.ndim - 2))

    def scores(self, features: Tensor) -> Tensor:
        scores: Tensor = self.head(features)
        if self.architecture.head == "dueling":
            assert self.value is not None
            scores = self.value(features) + scores - scores.mean(1, keepdim=True)
        return scores

    def state_value(self, features: Tensor) -> Tensor:
        assert self.value is not None
        return self.value(features).squeeze(1)

    def quantile_values(self, obs: Tensor, taus: Tensor) -> Tensor:
        """[B, K, A]: the return of each action at the quantiles `taus`, which are [B, K] or [K]."""
        return self.quantiles_of(self.trunk(obs), taus)

    def quantiles_of(self, features: Tensor, taus: Tensor) -> Tensor:
        spread, *hidden, _, last = self.head
        values = spread(features, taus)
        for layer in hidden:
            values = layer(values)
        return last(values)

    def input_layers(self) -> list[nn.Module]:
        """The layer, if there is one, that treats each pixel on its own."""
        return [] if self.architecture.inputs == "raw" else [self.trunk[0]]

    def layers_on_the_input(self) -> list[nn.Linear]:
        if self.architecture.head != "gaussian" or self.input_layers() or len(self.architecture.obs_shape) > 1:
            return []
        return [layer for stream in (self.head, self.value) if stream and isinstance(layer := stream[0], nn.Linear)]

    def decision_layers(self) -> nn.Sequential:
        return nn.Sequential(*self.trunk, *self.head)


def dense(width: int, sizes: tuple[int, ...], activation: type[nn.Module] = nn.ReLU) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in zip((width, *sizes), sizes, strict=False):
        layers += [nn.Linear(inputs, outputs), activation()]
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
    """He initialisation with zero biases. Under torch's default the biases drown small sprites, and every unit dies."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)


def channels_last(module: nn.Module) -> None:
    """Lay convolution weights out as the fast kernels want them, in place."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
