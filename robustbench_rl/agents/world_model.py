"""How a World Model acts: on the latents' means and on its memory of all that it was shown."""

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.networks.world_model import WorldModelNetwork


class WorldModelPolicy(Policy):
    deterministic = True

    def __init__(self, network: WorldModelNetwork) -> None:
        super().__init__()
        self.module = network

    def initial_state(self) -> State:
        return torch.zeros(self.module.world.memory_size)

    def _scores_and_latent(self, obs: Tensor, memory: State) -> tuple[Tensor, Tensor]:
        assert memory is not None
        latent = self.module.latent(obs)
        return self.module.controller(self.module.features(obs, latent, memory)), latent

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self._scores_and_latent(obs, state)[0]

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        assert state is not None
        return self.module.remember(self.module.latent(obs), action, state)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        assert state is not None
        scores, latent = self._scores_and_latent(obs, state)
        action = scores.argmax(1)
        return action, self.module.remember(latent, action, state)
