"""Interval bound propagation (Gowal et al., 2018). Differentiable, so it serves training too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.agents.policy import is_hooked
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.layers import Centre, Gate, MeanOverQuantiles, Quantiles, Rearrange, Residual
from robustbench_rl.networks.space_to_depth import Conv, convolve
from robustbench_rl.threats.base import Ball
from robustbench_rl.threats.l2 import RoundBall

# Bounds and networks both round. A gap counts as proved only beyond this share of the scores' size.
ROUNDING_MARGIN = 1e-4


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor | float) -> "Interval":
        return cls(centre - radius, centre + radius)

    @classmethod
    def enclosing(cls, ball: Ball) -> "Interval":
        """Of a ball in the L-infinity or the Euclidean norm."""
        if not isinstance(ball, RoundBall):
            return Interval(ball.low, ball.high)
        lower, upper = (ball.centre - ball.radius).maximum(ball.low), (ball.centre + ball.radius).minimum(ball.high)
        return Ellipsoid(lower, upper, ball.centre, ball.radius.expand_as(ball.centre))

    def parts(self) -> tuple[Tensor, ...]:
        """What `region_of` takes."""
        return tuple(self)

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        centre = torch.lerp(self.lower, self.upper, 0.5)
        return centre, self.upper - centre


class Ellipsoid(Interval):
    """The points of an interval that are also `centre + axes * u`, for some u of Euclidean length at most 1.

    The first layer with weights bounds it exactly. To any rule that does not know it, it is just the interval.
    """

    centre: Tensor
    axes: Tensor

    def __new__(cls, lower: Tensor, upper: Tensor, centre: Tensor, axes: Tensor) -> Self:
        region = tuple.__new__(cls, (lower, upper))
        region.centre, region.axes = centre, axes
        return region

    def parts(self) -> tuple[Tensor, ...]:
        return *self, self.centre, self.axes


def region_of(*parts: Tensor) -> Interval:
    return Interval(*parts) if len(parts) == len(Interval._fields) else Ellipsoid(*parts)


def carried(affine: Callable[[Tensor], Tensor], region: Interval, after: Interval) -> Interval:
    """Keeps an ellipsoid through a function that only reorders values, or scales and shifts each by itself."""
    if not isinstance(region, Ellipsoid) or after.lower.numel() != region.lower.numel():
        return after
    centre = affine(region.centre)
    return Ellipsoid(*after, centre, (affine(region.centre + region.axes) - centre).abs())


def _narrowed(after: Interval, middle: Tensor, squared_spread: Tensor) -> Interval:
    spread = (squared_spread.clamp(min=0) + 1e-20).sqrt()
    return Interval(after.lower.maximum(middle - spread), after.upper.minimum(middle + spread))


def score_bounds(layers: Iterable[nn.Module], region: Interval) -> Interval:
    """Bounds on the output of `layers`, applied in order, over every input in `region`."""
    for layer in layers:
        region = rule_for(layer)(layer, region)
    return region


def gap_bounds(layers: Iterable[nn.Module], region: Interval) -> Interval:
    """Bounds [B, A, A] on score[i] - score[j].

    Subtracting the last layer's rows before bounding cancels what two scores share, which is
    tighter than subtracting their bounds.
    """
    *body, last = layers
    if type(last) is not nn.Linear:
        return gaps_between(score_bounds([*body, last], region))
    region, rows = score_bounds(body, region), (last.weight[:, None] - last.weight[None]).flatten(0, 1)

    def gaps_at(point: Tensor) -> Tensor:
        scores: Tensor = last(point)
        return scores[:, :, None] - scores[:, None, :]

    centre, radius = region.centre_and_radius()
    gaps = gaps_at(centre)
    found = Interval.around(gaps, F.linear(radius, rows.abs()).view_as(gaps))
    if not isinstance(region, Ellipsoid):
        return found
    return _narrowed(found, gaps_at(region.centre), F.linear(region.axes.square(), rows.square()).view_as(gaps))


def gaps_between(scores: Interval) -> Interval:
    """Bounds [B, A, A] on score[i] - score[j], from those on each score."""
    distinct = 1 - torch.eye(scores.lower.shape[1], device=scores.lower.device)
    upper = (scores.upper[:, :, None] - scores.lower[:, None, :]) * distinct
    return Interval(-upper.transpose(1, 2), upper)


class Bounds(ABC):
    """Bounds on one module, over every input in a region."""

    @abstractmethod
    def scores(self, region: Interval) -> Interval: ...

    @abstractmethod
    def gaps(self, region: Interval) -> Interval:
        """[B, A, A], on score[i] - score[j]."""

    @torch.no_grad()
    def check_against(self, real_scores: Callable[[Tensor], Tensor], example: Tensor, name: str) -> None:
        """Bounds around a single point must be its real scores. Otherwise they would certify another network."""
        for point in (example[:1], example[:1] / 16, example[:1].round(), -example[:1]):
            real = real_scores(point.clone())
            tolerance = ROUNDING_MARGIN * (1 + float(real.nan_to_num(0, 0, 0).abs().max()))
            if not all(torch.allclose(end, real, 0, tolerance, True) for end in self.scores(Interval(point, point))):
                raise UnsupportedError(f"Bounds on {name} disagree with its real output.")


class LayerBounds(Bounds):
    """Bounds on a list of layers that are applied in order."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers

    def checked(self, module: nn.Module) -> Self:
        """Raises UnsupportedError unless there is a rule for every part of `module`."""
        rule_for(module)
        if isinstance(module, nn.Sequential):
            for layer in module:
                self.checked(layer)
        return self

    def scores(self, region: Interval) -> Interval:
        return score_bounds(self._layers, region)

    def gaps(self, region: Interval) -> Interval:
        return gap_bounds(self._layers, region)


def _linear(layer: nn.Linear, region: Interval) -> Interval:
    centre, radius = region.centre_and_radius()
    after = Interval.around(layer(centre), F.linear(radius, layer.weight.abs()))
    if not isinstance(region, Ellipsoid):
        return after
    return _narrowed(after, layer(region.centre), F.linear(region.axes.square(), layer.weight.square()))


def _conv(layer: nn.Conv2d, region: Interval) -> Interval:
    centre, radius = region.centre_and_radius()
    after = Interval.around(
        convolve(layer, centre, layer.weight, layer.bias), convolve(layer, radius, layer.weight.abs(), None)
    )
    if not isinstance(region, Ellipsoid) or layer.padding_mode != "zeros":  # other paddings read a pixel twice
        return after
    return _narrowed(after, layer(region.centre), convolve(layer, region.axes.square(), layer.weight.square(), None))


def _reordering(layer: nn.Module, region: Interval) -> Interval:
    return carried(layer, region, _rising(layer, region))


def _clipping(layer: nn.Hardtanh, region: Interval) -> Interval:
    """It moves no two values farther apart."""
    after = _rising(layer, region)
    return Ellipsoid(*after, layer(region.centre.clone()), region.axes) if isinstance(region, Ellipsoid) else after


def _rising(layer: nn.Module, region: Interval) -> Interval:
    """The rule for a layer whose outputs never fall when an input rises."""
    if getattr(layer, "inplace", False):
        region = Interval(region.lower.clone(), region.upper.clone())
    return Interval(layer(region.lower), layer(region.upper))


def _centre(layer: Centre, region: Interval) -> Interval:
    ends = layer(region.lower), layer(region.upper)
    rising = layer.scale.is_cpu and (layer.scale >= 0).all()  # a GPU would have to stop to find out
    return carried(layer, region, Interval(*ends) if rising else Interval(torch.minimum(*ends), torch.maximum(*ends)))


def _batch_norm(layer: nn.BatchNorm2d, region: Interval) -> Interval:
    """With stored statistics it scales and shifts each input, perhaps by a negative factor."""
    ends = layer(region.lower), layer(region.upper)
    return carried(layer, region, Interval(torch.minimum(*ends), torch.maximum(*ends)))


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
    **dict.fromkeys((Rearrange, nn.Flatten, nn.Unflatten, nn.Identity), _reordering),
    nn.Hardtanh: _clipping,
    Residual: _residual,
    nn.Sequential: score_bounds,
    **dict.fromkeys((nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.AvgPool2d), _rising),
    **dict.fromkeys((nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.ZeroPad2d, nn.Dropout, nn.Dropout2d), _rising),
    **dict.fromkeys((nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.Softplus, nn.SELU), _rising),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d), _batch_norm),
}

_LEAST_SOFTPLUS_THRESHOLD = 20  # torch's default, at which the drop is too small for float32


def knows(layer: nn.Module) -> bool:
    return type(layer) in _RULES


def rule_for(layer: nn.Module) -> Callable[[Any, Interval], Interval]:
    name = type(layer).__name__
    if not knows(layer) or any(getattr(layer, key, 0) < 0 for key in ("negative_slope", "alpha", "beta")):
        raise UnsupportedError(f"Interval bounds cannot pass through the layer {name}.")
    if isinstance(layer, nn.Softplus) and layer.threshold < _LEAST_SOFTPLUS_THRESHOLD:
        raise UnsupportedError("Interval bounds cannot pass through a Softplus with a low threshold, where it drops.")
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and (layer.training or layer.running_mean is None):
        raise UnsupportedError(f"Interval bounds cannot pass through a {name} that uses the batch's own statistics.")
    _refuse_layer_hooks(layer)
    return _RULES[type(layer)]


def sharing_weights(module: nn.Module) -> nn.Module:
    """A copy for a tracer to work on, which follows the module as it is trained."""
    parameters = nn.Sequential(module).parameters()  # auto_LiRPA's modules cannot list their own
    return copy_of(module, {id(each): each for each in parameters if each.requires_grad})


def refuse_hooks(module: nn.Module) -> None:
    for layer in module.modules():
        _refuse_layer_hooks(layer)


def _refuse_layer_hooks(layer: nn.Module) -> None:
    if is_hooked(layer):
        raise UnsupportedError(f"Bounds cannot see what the hooks on the layer {type(layer).__name__} do. Remove them.")
