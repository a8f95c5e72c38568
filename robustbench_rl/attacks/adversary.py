"""Playing an adversary that someone else has trained: the optimal attack of ATLA (Zhang et al., 2021)."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.names import game
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.linf import Linf


class LearnedAdversary(EpisodeAttack):
    """Its policy maps a normalised observation x to a mean m, and the agent is shown x + eps clip(m, -1, 1)."""

    deterministic = True
    needs_gradients = False
    cost = 1.0
    threats = (Linf,)

    def __init__(self, policy: Policy, size: int, env_id: str | None) -> None:
        """`size` is that of its observations, and `env_id` its game, if that is known."""
        self._policy = copy.deepcopy(policy).double().requires_grad_(False)  # so that no row depends on its batch
        self._size, self._env_id = size, env_id

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        other_game = self._env_id and not env.spec.is_factory and game(self._env_id) != game(env.spec.id)
        if other_game or env.obs_shape != (self._size,):
            return f"It was trained on {self._env_id or 'another game'}, not on {env.spec.id}."
        return None if env.spec.eps_unit == "std" else "It works on normalised observations. Pass --eps-unit std."

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        state = None
        if (empty := self._policy.initial_state()) is not None:
            state = torch.stack([empty if each.memory is None else each.memory for each in trajectories])
        obs = torch.stack([each.obs for each in trajectories]).double()
        mean = self._policy.scores(obs, state)
        if (state := self._policy.next_state(obs, state, mean)) is not None:
            for trajectory, memory in zip(trajectories, state, strict=True):
                trajectory.memory = memory

        def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
            return obs + eps * mean.clamp(-1, 1).to(obs)

        return simulator.step(trajectories, perturb)
