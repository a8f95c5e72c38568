"""Which actions an attacker could possibly cause, by any backend."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.agents.policy import decision_module, own_network
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.backends import interval_bounds, own_bounds
from robustbench_rl.bounds.interval import Bounds, Interval
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.envs.action_space import Discrete
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.threat_model import Ball

LIRPA_METHODS = {"lirpa-ibp": "IBP", "crown-ibp": "CROWN-IBP", "crown": "CROWN"}
# Bounds and networks both round. A gap counts as proved only beyond this share of the scores' size.
ROUNDING_MARGIN = 1e-4


def bounds_on(runner: Runner, backend: str | None) -> Bounds:
    """Without a `backend`, only our own rules are tried."""
    module = decision_module(runner.policy)
    if backend in LIRPA_METHODS:
        return LirpaBounds(module, runner.sample, LIRPA_METHODS[backend])
    return (interval_bounds if backend else own_bounds)(module, runner.sample)


class Certifier:
    """Raises UnsupportedError if the backend cannot bound the runner's policy."""

    def __init__(self, runner: Runner, backend: str | None = None) -> None:
        if not isinstance(runner.action_space, Discrete):
            raise UnsupportedError(
                "It tries each possible action, and a box has no list of them. certification-rate bounds how far "
                "the action can move."
            )
        self.bounds = bounds_on(runner, backend)
        if not own_network(runner.policy):
            self._check_against(runner)
        self._leads: Callable[..., Tensor] = partial(_least_leads, self.bounds.gaps)
        if isinstance(self.bounds, LirpaBounds):
            self._batch_sizes = FixedBatchSizes((1,))  # CROWN needs gigabytes for a batch
        else:
            self._leads = runner.as_graph("interval bounds", self._leads)
            with torch.no_grad():
                self._batch_sizes = FixedBatchSizes.probe(
                    lambda obs: self.bounds.gaps(Interval.around(obs, 0.01)).lower, runner.sample
                )

    @torch.no_grad()
    def _check_against(self, runner: Runner) -> None:
        """The policy may do more than its module shows."""
        obs = runner.sample[:1]
        for point in (obs, obs / 16, obs.round()):
            real = runner.scores(point, None)
            gaps, tolerance = real[:, :, None] - real[:, None, :], ROUNDING_MARGIN * (1 + float(real.abs().max()))
            if not all(torch.allclose(end, gaps, 0, tolerance) for end in self.bounds.gaps(Interval(point, point))):
                raise UnsupportedError(f"Bounds on {runner.name} disagree with its real output.")

    def possible(self, ball: Ball, scores: Tensor) -> Tensor:
        """[B, A]: False for each action that some other action beats everywhere in the ball.

        A bound that has overflowed proves nothing.
        """
        lead = self._batch_sizes.map(self._leads, *Interval.enclosing(ball))
        margin = ROUNDING_MARGIN * (1 + scores.abs().amax(1))
        return ~(lead.isfinite() & (lead > margin[:, None, None])).any(1)


def _least_leads(gaps: Callable[[Interval], Interval], lower: Tensor, upper: Tensor) -> Tensor:
    return gaps(Interval(lower, upper)).lower
