"""Interval bound propagation (Gowal et al., 2018). Differentiable, so it serves training too."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.layers import Centre, Conv, Gate, MeanOverQuantiles, Quantiles, Residual, convolve


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor | float) -> "Interval":
        return cls(centre - radius, centre + radius)

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        centre = torch.lerp(self.lower, self.upper, 0.5)
        return centre, self.upper - centre


def box(obs: Tensor, eps: Tensor | float) -> Interval:
    """All that an attacker can show in place of `obs`. `eps` is on the [0, 1] scale."""
    return Interval((obs - eps).clamp_(min=0), (obs + eps).clamp_(max=1))


def score_bounds(layers: Iterable[nn.Module], region: Interval) -> Interval:
    """Bounds on the output of `layers`, applied in order, over every input in `region`."""
    for layer in layers:
        region = _rule(layer)(layer, region)
    return region


def gap_bounds(layers: Iterable[nn.Module], region: Interval) -> Interval:
    """Bounds [B, A, A] on score[i] - score[j].

    Subtracting the last layer's rows before bounding cancels what two scores share, which is
    tighter than subtracting their bounds.
    """
    *body, last = layers
    if type(last) is not nn.Linear:
        scores = score_bounds([*body, last], region)
        distinct = 1 - torch.eye(scores.lower.shape[1], device=scores.lower.device)
        upper = (scores.upper[:, :, None] - scores.lower[:, None, :]) * distinct
        return Interval(-upper.transpose(1, 2), upper)
    centre, radius = score_bounds(body, region).centre_and_radius()
    middle = last(centre)
    spread = F.linear(radius, (last.weight[:, None] - last.weight[None]).abs().flatten(0, 1))
    gaps = middle[:, :, None] - middle[:, None, :]
    return Interval.around(gaps, spread.view_as(gaps))


def check_supported(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        _rule(layer)
        if isinstance(layer, nn.Sequential):
            check_supported(layer)


def _linear(layer: nn.Linear, region: Interval) -> Interval:
    centre, radius = region.centre_and_radius()
    return Interval.around(layer(centre), F.linear(radius, layer.weight.abs()))


def _conv(layer: nn.Conv2d, region: Interval) -> Interval:
    centre, radius = region.centre_and_radius()
    return Interval.around(
        convolve(layer, centre, layer.weight, layer.bias), convolve(layer, radius, layer.weight.abs(), None)
    )


def _rising(layer: nn.Module, region: Interval) -> Interval:
    """For layers whose outputs never fall when an input rises."""
    if getattr(layer, "inplace", False):
        region = Interval(region.lower.clone(), region.upper.clone())
    return Interval(layer(region.lower), layer(region.upper))


def _centre(layer: Centre, region: Interval) -> Interval:
    ends = layer(region.lower), layer(region.upper)
    rising = layer.scale.is_cpu and (layer.scale >= 0).all()  # a GPU would have to stop to find out
    return Interval(*ends) if rising else Interval(torch.minimum(*ends), torch.maximum(*ends))


def _residual(layer: Residual, region: Interval) -> Interval:
    inner = score_bounds(layer, region)
    return Interval(region.lower + inner.lower, region.upper + inner.upper)


# By exact type: a subclass may compute anything.
_RULES: dict[type, Callable[[Any, Interval], Interval]] = {
    nn.Linear: _linear,
    nn.Conv2d: _conv,
    Conv: _conv,
    Centre: _centre,
    **dict.fromkeys((Gate, Quantiles, MeanOverQuantiles), _rising),
    Residual: _residual,
    nn.Sequential: score_bounds,
    **dict.fromkeys((nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.AvgPool2d, nn.Flatten, nn.Identity), _rising),
}


def _rule(layer: nn.Module) -> Callable[[Any, Interval], Interval]:
    name = type(layer).__name__
    if type(layer) not in _RULES:
        known = ", ".join(kind.__name__ for kind in _RULES if kind.__module__.startswith("torch"))
        raise UnsupportedError(
            f"Interval bounds cannot pass through the layer {name}. They support {known}. "
            "For other networks try --bounds lirpa-ibp."
        )
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise UnsupportedError(f"Interval bounds cannot see what the hooks on the layer {name} do. Remove them.")
    return _RULES[type(layer)]
