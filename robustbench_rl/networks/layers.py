"""The layers that torch.nn lacks."""

import torch
from torch import Tensor, nn


class Centre(nn.Module):
    """Subtracts the usual observation and scales up what is left, so that small sprites stand out."""

    shift: Tensor
    scale: Tensor

    def __init__(self, obs_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(obs_shape))
        self.register_buffer("scale", torch.ones(obs_shape[0], *[1] * (len(obs_shape) - 1)))

    def fit(self, obs: Tensor, usual: Tensor) -> None:
        spread = (obs - usual).transpose(0, 1).flatten(1).std(1).view_as(self.scale)
        self.scale.copy_(1 / (spread + 1 / 8))  # at most 8, however still the screen is
        self.shift.copy_(-usual * self.scale)

    def forward(self, obs: Tensor) -> Tensor:
        return torch.addcmul(self.shift, obs, self.scale.expand_as(self.shift).contiguous())  # faster than broadcast


class Gate(nn.Module):
    """Marks each pixel as brighter than the background (1), darker (-1) or within `width` of it (0).

    No perturbation up to `width` can make the background show, so interval bounds stay narrow.
    """

    RISE = 0.4  # the output goes from 0 to 1 over this share of the width
    background: Tensor
    width: Tensor

    def __init__(self, obs_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("background", torch.zeros(obs_shape))
        self.register_buffer("width", torch.ones(()))

    def forward(self, obs: Tensor) -> Tensor:
        change = obs.detach() - self.background
        marks = (change - change.clamp(-self.width, self.width)).div_(self.RISE * self.width).clamp_(-1, 1)
        # The true gradient is nearly always zero, which would blind gradient attacks (Athalye et al., 2018).
        return marks + (obs - obs.detach()) if obs.requires_grad else marks


INPUT_LAYERS: dict[str, type[Centre | Gate]] = {"centred": Centre, "gated": Gate}


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        return input + output


def even_quantiles(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / count


class Quantiles(nn.Module):
    """Features [B, F] to [B, K, F], scaled by a non-negative embedding of each quantile (Dabney et al., 2018)."""

    COSINES = 64
    ACTING = 32  # quantiles that an agent averages to act

    def __init__(self, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(self.COSINES, features)

    def forward(self, features: Tensor, taus: Tensor | None = None) -> Tensor:
        taus = even_quantiles(self.ACTING, features.device) if taus is None else taus
        frequencies = torch.pi * torch.arange(1, self.COSINES + 1, device=taus.device)
        return features[:, None] * self.embed((taus[..., None] * frequencies).cos().to(features.dtype)).relu()


class MeanOverQuantiles(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.mean(1)


class Rearrange(nn.Module):
    """Puts observations with their channels first, or flat vectors, into a game's own shape."""

    def __init__(self, shape: tuple[int, ...], channels_last: bool) -> None:
        super().__init__()
        self.shape, self.channels_last = shape, channels_last

    def forward(self, obs: Tensor) -> Tensor:
        return (obs.permute(0, 2, 3, 1) if self.channels_last else obs).reshape(-1, *self.shape).contiguous()


class ExpectedValue(nn.Module):
    """Logits [B, A x atoms] to each action's mean return (C51: Bellemare et al., 2017)."""

    atoms: Tensor

    def __init__(self, atoms: Tensor) -> None:
        super().__init__()
        self.register_buffer("atoms", atoms.float().clone())

    def forward(self, logits: Tensor) -> Tensor:
        return (logits.unflatten(1, (-1, len(self.atoms))).softmax(2) * self.atoms).sum(2)
