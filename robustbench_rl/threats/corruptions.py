"""Faults of a sensor: noise on any observation, and brightness, blur, shifts and rotations of an image."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.base import Threat, per_row
from robustbench_rl.threats.choices import ObservationChoice, Setting, in_whole_steps
from robustbench_rl.threats.ledger import TimeStep

_BLUR_REACH = 3  # deviations


class Noise(Threat):
    def observation(self, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return obs.addcmul(rng.normal(*obs.shape[1:]), eps / self.obs_range.eps_per_unit)


class Corruption(ObservationChoice):
    """It treats all the frames of a stack alike. What comes into view at an edge repeats that edge."""

    def misfit(self, env: EnvInfo) -> str | None:
        if len(env.obs_shape) != 3:
            return f"It changes images, and {env.spec.id} shows vectors."
        return f"Some channels of {env.spec.id} hold numbers, and no image." if env.extra_inputs else None

    def settings(self, radius: float) -> list[Setting]:
        return [(1.0,), (-1.0,), (0.5,), (-0.5,)]

    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        return self.obs_range.as_shown(self.corrupted(obs, choice, self.radius(steps[0].eps)))

    @abstractmethod
    def corrupted(self, images: Tensor, setting: Tensor, radius: float) -> Tensor:
        """`images` are [B, C, H, W]. A setting of 0 leaves its image exactly as it is."""


class Brightness(Corruption):
    def radius(self, eps: float) -> float:
        return self.obs_range.radius(eps)

    def corrupted(self, images: Tensor, setting: Tensor, radius: float) -> Tensor:
        return (images + per_row(setting * radius, images)).clamp_(0, 1)


class Blur(Corruption):
    def settings(self, radius: float) -> list[Setting]:
        return [(1.0,), (0.5,)]

    def corrupted(self, images: Tensor, setting: Tensor, radius: float) -> Tensor:
        reach, deviation = math.ceil(_BLUR_REACH * radius), (setting.abs() * radius).clamp(min=1e-3)
        weights = (-((torch.arange(-reach, reach + 1, device=images.device) / deviation).square()) / 2).softmax(1)
        padded = F.pad(images, [reach] * 4, "replicate")
        for axis in (2, 3):  # sums of slices, since a convolution's rounding would depend on the batch
            slices = [padded.narrow(axis, at, images.shape[axis]) for at in range(2 * reach + 1)]
            padded = torch.zeros_like(slices[0])
            for part, weight in zip(slices, weights.T, strict=True):
                padded.addcmul_(part, weight[:, None, None, None])
        return padded.clamp_(0, 1)


class Shift(Corruption):
    size = 2

    def radius(self, eps: float) -> float:
        return math.ceil(eps)  # it is a fraction only while it ramps up in training

    def settings(self, radius: float) -> list[Setting]:
        """Small shifts are among them, since a network may bear one of a whole stride and none below it."""
        sizes = sorted({radius, math.ceil(radius / 2), min(radius, 1)}, reverse=True)
        ways = [way for way in product((-1, 0, 1), repeat=2) if any(way)]
        return [
            (down * size / (radius + 0.5), across * size / (radius + 0.5)) for size in sizes for down, across in ways
        ]

    def corrupted(self, images: Tensor, setting: Tensor, radius: float) -> Tensor:
        most, (height, width) = int(radius), images.shape[2:]
        padded, corners = F.pad(images, [most] * 4, "replicate"), (most - in_whole_steps(setting, most)).tolist()
        pairs = zip(padded, corners, strict=True)
        return torch.stack([image[:, top : top + height, left : left + width] for image, (top, left) in pairs])


class Rotation(Corruption):
    def corrupted(self, images: Tensor, setting: Tensor, radius: float) -> Tensor:
        height, width = images.shape[2:]
        angle = (setting.double() * math.radians(radius))[:, :, None]
        cos, sin = angle.cos().float(), angle.sin().float()
        down, across = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (height, width))
        down = down[:, None]
        places = (cos * across - sin * down) * (2 / width), (sin * across + cos * down) * (2 / height)
        turned = F.grid_sample(images, torch.stack(places, 3), padding_mode="border", align_corners=False)
        return images.where(per_row(setting == 0, images), turned.clamp_(0, 1))
