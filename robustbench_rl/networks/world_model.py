"""A World Model's parts (Ha and Schmidhuber, 2018): a VAE, a mixture-density RNN and a linear controller."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork, Network, dense, he_initialise


class Forecast(NamedTuple):
    """For each latent a mixture of Gaussians [..., L, K], and the reward [...]."""

    logits: Tensor
    mean: Tensor
    log_std: Tensor
    reward: Tensor


class Standardise(nn.Module):
    usual: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("usual", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def fit(self, values: Tensor) -> None:
        spread = values.std(0)
        self.usual.copy_(values.mean(0))
        self.spread.copy_(spread + spread.mean() / 10 + 1e-6)  # so that an idle unit stays quiet

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.usual) / self.spread


class WorldModelNetwork(CardNetwork):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert architecture.world
        self.world = world = architecture.world
        self.encoder = Network(architecture.encoder(2 * world.latents))
        self.decoder = _decoder(architecture, world.latents)
        he_initialise(self)
        self.memory = nn.GRUCell(world.latents + architecture.actions, world.memory_size)
        self.forecaster = nn.Linear(world.memory_size, 3 * world.latents * world.mixtures + 1)
        self.controller = nn.Linear(world.latents + world.memory_size + world.extra_inputs, architecture.actions)
        # So that one learning rate, and one step size of the search, suits every game.
        self.latent_scale = Standardise(world.latents)
        self.context_scale = Standardise(world.memory_size + world.extra_inputs)

    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The latents' means and log standard deviations."""
        mean, spread = self.encoder(obs).chunk(2, 1)
        return mean, F.logsigmoid(spread - 3)  # little noise at first, or the decoder learns to ignore the code

    def latent(self, obs: Tensor) -> Tensor:
        """What the RNN and the controller see: the means, standardised."""
        return self.latent_scale(self.encode(obs)[0])

    def remember(self, latent: Tensor, action: Tensor, memory: Tensor) -> Tensor:
        return self.memory(torch.cat([latent, F.one_hot(action, self.architecture.actions).to(latent)], 1), memory)

    def forecast(self, memory: Tensor) -> Forecast:
        outputs = self.forecaster(memory)
        logits, mean, log_std = outputs[..., :-1].unflatten(-1, (3, self.world.latents, -1)).unbind(-3)
        return Forecast(logits, mean, log_std, outputs[..., -1])

    def context(self, obs: Tensor, memory: Tensor) -> Tensor:
        return torch.cat([memory, obs[:, -count:].mean((2, 3))], 1) if (count := self.world.extra_inputs) else memory

    def features(self, obs: Tensor, latent: Tensor, memory: Tensor) -> Tensor:
        """The controller's inputs."""
        return torch.cat([latent, self.context_scale(self.context(obs, memory))], 1)


def _decoder(architecture: Architecture, latents: int) -> nn.Sequential:
    """The encoder's mirror image. It gives centred observations, in which small sprites count."""
    if architecture.impala:
        raise UsageError("A World Model's decoder cannot mirror the impala network. Use --network vae.")
    shape, layers = architecture.obs_shape, list[nn.Module]()
    for outputs, kernel, stride in architecture.convs:
        rows, columns = ((side - kernel) % stride for side in shape[1:])
        layers = [nn.ELU(), nn.ConvTranspose2d(outputs, shape[0], kernel, stride, 0, (rows, columns)), *layers]
        shape = (outputs, *((side - kernel) // stride + 1 for side in shape[1:]))
    hidden = architecture.hidden[::-1]
    return nn.Sequential(
        *dense(latents, hidden), nn.Linear((latents, *hidden)[-1], math.prod(shape)), nn.Unflatten(1, shape), *layers
    )
