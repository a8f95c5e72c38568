"""A transfer attack (Papernot et al., 2016): the attacker has another agent's weights, and not the victim's."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.pgd import PGD_30
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import EnvInfo, describe


@dataclass
class Transfer(BuiltInAttack):
    """`stand_ins` has the source's policy for each game on which it can be shown what the victim sees."""

    source: str | None = None
    steps: int = PGD_30.steps
    step_size: float = PGD_30.step_size
    stand_ins: dict[str, Policy] = field(default_factory=dict, repr=False, compare=False)
    deterministic = True
    needs_gradients = False  # of the victim

    def __post_init__(self) -> None:
        self.cost, self._runners = self.steps, dict[tuple[str, torch.device], Runner]()

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        if view_of(env.spec) not in self.stand_ins:
            return f"{self.source} does not see {env.spec.id} as this agent does. Choose a source with the same frames."
        return None

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        assert victim._env
        if (key := (view_of(victim._env), obs.device)) not in self._runners:
            env = describe(victim._env)
            self._runners[key] = Runner(
                str(self.source), self.stand_ins[key[0]], env.obs_shape, env.action_space, obs.device
            )
        with torch.no_grad():
            scores = (runner := self._runners[key]).scores(obs, None)
        anything = torch.ones_like(victim.possible)
        stand_in = replace(victim, clean_scores=scores, possible=anything, _runner=runner, _state=None, _places=None)
        return replace(PGD_30, steps=self.steps, step_size=self.step_size).perturb(stand_in, obs, eps, rng)


def view_of(spec: EnvSpec) -> str:
    """Equal for agents that get the same observations."""
    return repr(spec.plain())
