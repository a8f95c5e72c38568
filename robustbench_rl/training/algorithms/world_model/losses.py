"""The losses of the VAE and of the mixture-density RNN."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.networks.world_model import Forecast, WorldModelNetwork


def reconstruction_error(difference: Tensor) -> Tensor:
    """[B]: squared error, for images at several scales.

    Pixel by pixel, a small sprite drawn nearly right is as wrong as one drawn anywhere, so a VAE would
    leave it out. The coarse scales also order the latents by position, which a linear controller needs.
    """
    error = difference.square().flatten(1).sum(1)
    for scale in (2, 4, 8):
        if difference.ndim == 4 and min(difference.shape[2:]) > 1:
            difference = F.avg_pool2d(difference, 2)
            error = error + scale**4 / 4 * difference.square().flatten(1).sum(1)
    return error


def vae_loss(network: WorldModelNetwork, obs: Tensor, kl_weight: float, generator: torch.Generator) -> Tensor:
    mean, log_std = network.encode(obs)
    latent = mean + log_std.exp() * torch.randn(mean.shape, generator=generator, device=mean.device)
    error = reconstruction_error(network.decoder(latent) - network.encoder.trunk[0](obs))
    divergence = (mean.square() + (2 * log_std).exp() - 1 - 2 * log_std).sum(1) / 2
    return (error + kl_weight * divergence).mean()


def mixture_loss(forecast: Forecast, latent: Tensor) -> Tensor:
    """The negative log-likelihood [...] of `latent` [..., L], averaged over L."""
    distance = (latent[..., None] - forecast.mean) * (-forecast.log_std).exp()
    log_density = -distance.square() / 2 - forecast.log_std - math.log(2 * math.pi) / 2
    return -(forecast.logits.log_softmax(-1) + log_density).logsumexp(-1).mean(-1)


def memories(network: WorldModelNetwork, latent: Tensor, action: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
    """The RNN's state before and after each step [T, N]. It starts empty, and again after each end."""
    memory, before, after = latent.new_zeros(latent.shape[1], network.world.memory_size), [], []
    for step in range(len(latent)):
        before.append(memory)
        after.append(network.remember(latent[step], action[step], memory))
        memory = after[-1] * ~ended[step, :, None]
    return torch.stack(before), torch.stack(after)


def memory_loss(network: WorldModelNetwork, latent: Tensor, action: Tensor, reward: Tensor, ended: Tensor) -> Tensor:
    """Forecast each next latent, and each reward. All are [T, N]; the last row is only a target."""
    forecast = network.forecast(memories(network, latent[:-1], action[:-1], ended[:-1])[1])
    return (mixture_loss(forecast, latent[1:]) * ~ended[:-1] + (forecast.reward - reward[:-1]).square()).mean()
