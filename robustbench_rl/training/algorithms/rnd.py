"""Random network distillation (Burda et al., 2018): a reward for observations that a predictor has not learnt yet."""

import math

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.learning.normalising import RunningMoments
from robustbench_rl.networks.architecture import NATURE_CONVS
from robustbench_rl.networks.network import channels_last, dense
from robustbench_rl.networks.space_to_depth import Conv
from robustbench_rl.specs.learners import RNDSettings
from robustbench_rl.training.algorithms.intrinsic import IntrinsicReward
from robustbench_rl.training.algorithms.ppo import PPO
from robustbench_rl.training.fresh import seeded

_CLIP = 5.0  # standard deviations


def _encoder(shape: tuple[int, ...], settings: RNDSettings) -> nn.Sequential:
    layers: list[nn.Module] = []
    if len(shape) == 1:
        layers = dense(shape[0], (64, 64))
    elif settings.rnd_encoder == "pathak":
        for channels in (shape[0], 32, 32, 32):
            layers += [Conv(channels, 32, 3, 2, 1), nn.ELU()]
    elif min(shape[1:]) < 36:
        raise UsageError(f"Observations of shape {shape} are too small for the mnih encoder. Use --rnd-encoder pathak.")
    else:
        for channels, conv in zip((shape[0], 32, 64), NATURE_CONVS, strict=True):
            layers += [Conv(channels, *conv), nn.ReLU()]
    encoder = nn.Sequential(*layers, nn.Flatten())
    encoder.append(nn.Linear(encoder(torch.zeros(1, *shape)).shape[1], settings.rnd_features))
    if settings.rnd_init == "orthogonal":
        for layer in encoder:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
    channels_last(encoder)
    return encoder


class RND(IntrinsicReward):
    def __init__(self, obs_shape: tuple[int, ...], settings: RNDSettings) -> None:
        super().__init__()
        self._settings = settings
        self.batch_size = round(settings.rnd_batch_size / settings.rnd_share)  # `update` takes its share of each
        self.predictor = _encoder(obs_shape, settings)
        self.target = _encoder(obs_shape, settings).requires_grad_(False)
        self._optimiser = torch.optim.Adam(self.predictor.parameters(), settings.rnd_lr)
        self.observations = RunningMoments(obs_shape, prior=0)

    def _error(self, obs: Tensor) -> Tensor:
        if self._settings.rnd_obs_scaling == "rms":
            mean, variance = (each.float() for each in self.observations.mean_and_variance())
            obs = (obs - mean).mul_((variance + 1e-8).rsqrt()).clamp_(-_CLIP, _CLIP)
        return (self.predictor(obs) - self.target(obs)).square().mean(1)

    def compute(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        if not self.observations.moments.any():
            self.observations.add(next_obs.double())
        return self._error(next_obs)

    def update(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> None:
        used = next_obs[: math.ceil(len(next_obs) * self._settings.rnd_share)]
        self.observations.add(used.double())
        self._optimiser.zero_grad()
        self._error(used).mean().backward()
        self._optimiser.step()


class RNDPPO(PPO):
    settings: RNDSettings

    def intrinsic_reward(self) -> IntrinsicReward:
        with seeded(self.settings.seed, "rnd"):
            return super().intrinsic_reward() or RND(self.network.architecture.obs_shape, self.settings)
