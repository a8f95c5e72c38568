"""What an attacker could possibly cause: which discrete actions, or how large a move of a box action."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.agents.policy import builtin_network, decision_module
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.backends import builtin_bounds, interval_bounds
from robustbench_rl.bounds.interval import ROUNDING_MARGIN, Bounds, Interval, region_of
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.base import Ball, Norm

LIRPA_METHODS = {"lirpa-ibp": "IBP", "crown-ibp": "CROWN-IBP", "crown": "CROWN"}
_FRAMES = 4
_SEARCHES = 8  # in each box
_STEP_SIZES = (1.0, 0.5, 0.25, 0.125)  # as shares of eps


def bounds_on(runner: Runner, backend: str | None) -> Bounds:
    """Bounds on the runner's policy. Without a `backend`, only our own rules are tried."""
    module = decision_module(runner.policy)
    if backend in LIRPA_METHODS:
        bounds: Bounds = LirpaBounds(module, runner.sample, LIRPA_METHODS[backend])
    else:
        bounds = (interval_bounds if backend else builtin_bounds)(module, runner.sample)
    if not builtin_network(runner.policy):  # a user's policy may do more than its module shows
        bounds.check_against(partial(runner.scores, state=None), runner.sample, runner.name)
    return bounds


class Certifier:
    """Raises UnsupportedError if the backend cannot bound the runner's policy."""

    def __init__(self, runner: Runner, backend: str | None = None) -> None:
        if not runner.action_space.choices:
            raise UnsupportedError(
                "It tries each possible action, and a box has no list of them. certification-rate bounds how far "
                "the action can move."
            )
        self.bounds = bounds_on(runner, backend)
        self._leads: Callable[..., Tensor] = partial(_least_leads, self.bounds.gaps)
        if isinstance(self.bounds, LirpaBounds):
            self._batch_sizes = FixedBatchSizes((1,))  # CROWN needs gigabytes for a batch
        else:
            self._leads = runner.as_graph("interval bounds", self._leads)
            self._batch_sizes = _sizes_for(partial(_least_leads, self.bounds.gaps), runner)

    def possible(self, ball: Ball, scores: Tensor) -> Tensor:
        """[B, A]: False for each action that some other action beats everywhere in the ball.

        A bound that has overflowed proves nothing.
        """
        lead = self._batch_sizes.map(self._leads, *Interval.enclosing(ball).parts())
        margin = ROUNDING_MARGIN * (1 + scores.abs().amax(1))
        return ~(lead.isfinite() & (lead > margin[:, None, None])).any(1)


def _sizes_for(bound: Callable[[Tensor, Tensor], Tensor], runner: Runner) -> FixedBatchSizes:
    return FixedBatchSizes.probe(torch.no_grad()(lambda obs: bound(obs - 0.01, obs + 0.01)), runner.sample)


def _least_leads(gaps: Callable[[Interval], Interval], *region: Tensor) -> Tensor:
    return gaps(region_of(*region)).lower


class ActionRange:
    """Raises UnsupportedError if the backend cannot bound the runner's policy."""

    def __init__(self, runner: Runner, backend: str) -> None:
        self.bounds, self._space = bounds_on(runner, backend), runner.action_space
        is_lirpa = isinstance(self.bounds, LirpaBounds)
        self._batch_sizes = FixedBatchSizes((len(runner.sample),)) if is_lirpa else _sizes_for(self._ends, runner)

    def _ends(self, *region: Tensor) -> Tensor:
        return torch.stack(self.bounds.scores(region_of(*region)), 1)

    def farthest(self, ball: Ball, action: Tensor) -> Tensor:
        """[B, A]: in each entry, the end of the possible range that lies farther from `action`."""
        lower, upper = self._batch_sizes.map(self._ends, *Interval.enclosing(ball).parts()).unbind(1)
        proved = lower.isfinite() & upper.isfinite()  # a bound that has overflowed proves nothing
        lower, upper = lower.where(proved, -torch.inf), upper.where(proved, torch.inf)
        margin = ROUNDING_MARGIN * (1 + action.abs())
        lower, upper = self._space.greedy(lower - margin), self._space.greedy(upper + margin)
        return lower.where(action - lower > upper - action, upper)


@torch.no_grad()
def require_sound(bounds: Bounds, runner: Runner, spec: EnvSpec, threat: Norm, grid: Sequence[float]) -> None:
    """Raises UnsupportedError if a sampled or an attacked point of a box lies outside the bounds on that box."""
    frames = to_tensor(random_frames(spec, _FRAMES), runner.device)
    by_gaps = bool(runner.action_space.choices)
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
    """Scores at points of the ball: random corners, random points, and searches that raise a random mix of scores."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(ball.centre.shape, generator=generator).to(runner.device)
    yield runner.calls.scores(ball.steepest_step(ball.centre, 0.5 - uniform, ball.radius), None)
    yield (scores := runner.calls.scores(point := ball.project(ball.sample(uniform)), None))
    mix = torch.randn(scores.shape, generator=generator).to(runner.device)
    with suppress(RuntimeError):  # a policy without gradients is tried on the random points alone
        for size in _STEP_SIZES:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(runner.calls.scores(point.requires_grad_(), None), point, mix)
            point = ball.steepest_step(point.detach(), gradient.nan_to_num(0), size * ball.radius)
            yield runner.calls.scores(point, None)
