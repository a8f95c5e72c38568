"""Trying bounds against points of real boxes, before anything is certified by them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.certifier import ROUNDING_MARGIN
from robustbench_rl.bounds.interval import Bounds, Interval
from robustbench_rl.envs.action_space import Discrete
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_frames import random_frames
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.threat_model import Ball

_FRAMES = 4
_SEARCHES = 8  # in each box
_STEP_SIZES = (1.0, 0.5, 0.25, 0.125)  # as shares of eps


@torch.no_grad()
def require_sound(bounds: Bounds, runner: Runner, spec: EnvSpec, grid: Sequence[float]) -> None:
    """Raises UnsupportedError if a sampled or an attacked point of a box lies outside the bounds on that box."""
    threat, frames = describe(spec).threat, to_tensor(random_frames(spec, _FRAMES), runner.device)
    by_gaps = isinstance(runner.action_space, Discrete)
    bound = bounds.gaps if by_gaps else bounds.scores
    for eps in grid:
        ends = [bound(Interval.enclosing(threat.ball(frame, threat.radius(eps)))) for frame in frames.split(1)]
        lower, upper = (torch.cat(end).repeat_interleave(_SEARCHES, 0) for end in zip(*ends, strict=True))
        for scores in _scores_within(threat.ball(frames.repeat_interleave(_SEARCHES, 0), threat.radius(eps)), runner):
            found = scores[:, :, None] - scores[:, None, :] if by_gaps else scores
            excess = torch.maximum(lower - found, found - upper).nan_to_num(0).flatten(1).amax(1)
            if (excess > ROUNDING_MARGIN * (1 + scores.abs().amax(1))).any():
                raise UnsupportedError(
                    f"Bounds on {runner.name} are wrong: at eps {eps:g}, an observation within eps gives an output "
                    "outside them. So nothing is certified. Attack it instead."
                )


def _scores_within(ball: Ball, runner: Runner) -> Iterator[Tensor]:
    """At random points, at random corners, and along searches that each raise a random mix of the scores."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(ball.centre.shape, generator=generator).to(runner.device)
    yield runner.calls.scores(ball.high.where(uniform < 0.5, ball.low), None)
    yield (scores := runner.calls.scores(point := ball.project(ball.sample(uniform)), None))
    mix = torch.randn(scores.shape, generator=generator).to(runner.device)
    with suppress(RuntimeError):  # a policy without gradients is tried on the random points alone
        for size in _STEP_SIZES:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(runner.calls.scores(point.requires_grad_(), None), point, mix)
            point = ball.steepest_step(point.detach(), gradient.nan_to_num(0), size * ball.radius)
            yield runner.calls.scores(point, None)
