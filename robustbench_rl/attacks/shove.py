"""Random pushes that last. They are what `beam` chooses among, and cheap enough to train against."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.beam.search import WITH_FEEDBACK
from robustbench_rl.attacks.director.practice import pushing
from robustbench_rl.attacks.victim import Victim

_HOLD = 32  # steps


@dataclass
class Shove(BuiltInAttack):
    """For a while, one gradient step moves the action along a random affine map of the observation."""

    cost = 1.0
    spaces = ("box",)
    aims = False

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        rng, entries = rng._held(_HOLD), obs.flatten(1)
        maps = rng.normal(victim.clean_scores.shape[1], entries.shape[1] + 1)
        feedback = (maps[:, :, 1:] * entries[:, None]).sum(2) * 2 / entries.shape[1] ** 0.5
        direction = maps[:, :, 0] + feedback * (rng.uniform(1) < WITH_FEEDBACK)
        return pushing(lambda inputs: direction, None)(victim, obs, eps, rng)
