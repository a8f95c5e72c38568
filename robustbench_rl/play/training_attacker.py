"""The play loop as training uses it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.play.loop import Attacker, draws_for
from robustbench_rl.threats.ledger import TimeStep


@dataclass
class TrainingAttacker(Attacker):
    """Where steps are rationed, it strikes at random ones, with that chance (Tessler et al., 2019).

    A planner may strike at any step. An agent that met only the steps which a quick attack picks would not be ready.
    """

    is_planned: bool = True

    def _has_strikes_left(self, obs: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        chances = obs.new_tensor([self.threat.share_of_steps(step.eps) for step in steps])
        return draws_for(steps, "strikes", obs.device).uniform(1)[:, 0] < chances
