"""A picture of what a World Model has learnt: frames, their reconstructions and its forecasts."""

import io

import torch
from matplotlib.figure import Figure
from torch import Tensor

from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.world_model import WorldModelNetwork
from robustbench_rl.threat_model import PIXEL_MAX, to_pixels
from robustbench_rl.training.algorithms.world_model.losses import memories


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
