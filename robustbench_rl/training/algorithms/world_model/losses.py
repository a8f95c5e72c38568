"""The losses of the VAE and of the mixture-density RNN, and a picture of what the two have learnt."""

import io
import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.world_model import Forecast, WorldModelNetwork
from robustbench_rl.spaces.observations import PIXEL_MAX, to_pixels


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


@torch.no_grad()
def picture(network: WorldModelNetwork, obs: Tensor, action: Tensor, ended: Tensor) -> bytes:
    """A PNG for consecutive steps [T] of one game. Each forecast is made from the steps before its own."""
    latent, centre = network.latent(obs), network.encoder.trunk[0]
    assert isinstance(centre, Centre)
    forecast = network.forecast(memories(network, latent[:, None], action[:, None], ended[:, None])[1][:-1, 0])
    likeliest = forecast.mean.gather(-1, forecast.logits.argmax(-1, keepdim=True)).squeeze(-1)
    codes = (each * network.latent_scale.spread + network.latent_scale.usual for each in (latent[1:], likeliest))
    decoded = ((network.decoder(code) - centre.shift) / centre.scale for code in codes)
    figure = Figure(figsize=(1.3 * (len(obs) - 1), 4.2), layout="constrained")
    rows = figure.subplots(3, len(obs) - 1, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, title, frames in zip(rows, ("seen", "reconstructed", "predicted"), (obs[1:], *decoded), strict=True):
        row[0].set_ylabel(title)
        for axes, frame in zip(row, to_pixels(frames).cpu(), strict=True):
            axes.imshow(_image(frame, network.world.extra_inputs).numpy(), cmap="gray", vmin=0, vmax=PIXEL_MAX)
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _image(frame: Tensor, extra_inputs: int) -> Tensor:
    """RGB, the newest of a stack of grey frames, or a vector as one row."""
    if frame.ndim == 1:
        return frame[None]
    return frame[:3].permute(1, 2, 0) if len(frame) - extra_inputs == 3 else frame[-1]
