"""How far an attacker could possibly move a box action."""

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.certifier import ROUNDING_MARGIN, bounds_on
from robustbench_rl.bounds.interval import Interval
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.threat_model import Ball


class ActionRange:
    """Raises UnsupportedError if the backend cannot bound the runner's policy."""

    @torch.no_grad()
    def __init__(self, runner: Runner, backend: str) -> None:
        self.bounds, self._space = bounds_on(runner, backend), runner.action_space
        obs = torch.cat([runner.sample, -runner.sample])[4:12]
        real = runner.scores(obs, None)[:, None]
        if not torch.allclose(self._ends(obs, obs), real, 0, ROUNDING_MARGIN * (1 + float(real.abs().max()))):
            raise UnsupportedError(f"Bounds on {runner.name} disagree with its real output.")
        self._batch_sizes = FixedBatchSizes((len(obs),))

    def _ends(self, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.stack(self.bounds.scores(Interval(lower, upper)), 1)

    def farthest(self, ball: Ball, action: Tensor) -> Tensor:
        """[B, A]: in each entry, the end of the possible range that lies farther from `action`."""
        lower, upper = self._batch_sizes.map(self._ends, *Interval.enclosing(ball)).unbind(1)
        proved = lower.isfinite() & upper.isfinite()  # a bound that has overflowed proves nothing
        lower, upper = lower.where(proved, -torch.inf), upper.where(proved, torch.inf)
        margin = ROUNDING_MARGIN * (1 + action.abs())
        lower, upper = self._space.greedy(lower - margin), self._space.greedy(upper + margin)
        return lower.where(action - lower > upper - action, upper)
