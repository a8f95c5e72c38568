"""Networks on which interval bounds stay narrow from the start, for distilling into.

In a game screen a few pixels are sprites and the rest is background. An ordinary first layer sums
the attacker's noise over the background, which swamps the sprites.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.networks.layers import Centre, Gate
from robustbench_rl.networks.network import Network, he_initialise
from robustbench_rl.specs.learners import DistillSettings
from robustbench_rl.training.fresh import architecture_for, random_play, seeded

_FILTER_WEIGHT = 0.5


def student_of(parent: Network, env: EnvSpec, settings: DistillSettings) -> Network:
    """The parent itself, unless the settings ask for another kind of network."""
    student, obs_range = parent, describe(env).obs_range
    if settings.student:
        head = {"head": "plain" if parent.architecture.head == "dueling" else parent.architecture.head}
        if (architecture := architecture_for(settings.student, head, env)) != parent.architecture:
            with seeded(settings.seed, "weights"), torch.no_grad():
                student = Network(architecture)
                _initialise(student, random_play(env, settings), obs_range.radius(settings.eps_start))
    if isinstance(gate := student.trunk[0], Gate):
        gate.width.fill_(obs_range.radius(settings.eps))
    return student


def _initialise(student: Network, seen: Tensor, eps: float) -> None:
    he_initialise(student)
    first, second = student.trunk[0], student.trunk[1]
    background = seen.median(0).values
    if isinstance(first, Gate):
        first.background.copy_(background)
        return
    assert isinstance(first, Centre)
    first.fit(seen, background)
    if isinstance(second, nn.Conv2d) and second.bias is not None:
        _watch_single_pixels(second, first(seen))
        second.bias -= eps * _noise_gain(first, second)


def _watch_single_pixels(layer: nn.Conv2d, seen: Tensor) -> None:
    """Give each filter one pixel. Channels and signs get filters in proportion to what happens in them."""
    filters, channels, kernel, _ = layer.weight.shape
    activity = torch.cat([side.clamp(min=0).sum((0, 2, 3)) for side in (seen, -seen)]) + 1e-9
    sources = torch.searchsorted(activity.cumsum(0) / activity.sum(), (torch.arange(filters) + 0.5) / filters)
    stride = layer.stride[0]
    layer.weight.zero_()
    for index, source in enumerate(sources.tolist()):
        # Along diagonals, so that neighbouring filters spread over the rows and columns of a stride.
        row, column = ((kernel - stride) // 2 + place % stride for place in (index, index + index // stride))
        layer.weight[index, source % channels, row, column] = _FILTER_WEIGHT if source < channels else -_FILTER_WEIGHT


def _noise_gain(centre: Centre, layer: nn.Conv2d) -> Tensor:
    """For each filter, the most that a perturbation of size 1 adds to its output."""
    return (layer.weight.detach().abs() * centre.scale).sum((1, 2, 3))


def keep_background_silent(student: Network, optimiser: torch.optim.Optimizer, eps: Callable[[], float]) -> None:
    """Have `optimiser` learn the first convolution's biases as offsets from the most that noise can add.

    They then fall as eps and the weights grow. Left alone, Adam would shrink the weights to nothing first.
    """
    centre, layer = student.trunk[0], student.trunk[1]
    if not (isinstance(centre, Centre) and isinstance(layer, nn.Conv2d)):
        return
    weight, bias = layer.weight, layer.get_parameter("bias")
    allowed_for: Tensor | None = None

    def before_step(*_: object) -> None:
        nonlocal allowed_for
        if allowed_for is None:  # not sooner, since a checkpoint may have been loaded
            allowed_for = eps() * _noise_gain(centre, layer)
        assert weight.grad is not None
        assert bias.grad is not None
        weight.grad -= eps() * centre.scale * weight.detach().sign() * bias.grad.view(-1, 1, 1, 1)

    def after_step(*_: object) -> None:
        nonlocal allowed_for
        assert allowed_for is not None
        noise = eps() * _noise_gain(centre, layer)
        bias.data -= noise - allowed_for
        allowed_for = noise

    optimiser.register_step_pre_hook(before_step)
    optimiser.register_step_post_hook(after_step)
