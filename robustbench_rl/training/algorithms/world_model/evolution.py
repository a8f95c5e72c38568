"""Finding the controller with CMA-ES."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.learning.cma_es import cma_search
from robustbench_rl.networks.world_model import WorldModelNetwork
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.spaces.observations import to_tensor

_MOST_CORRELATED = 1000  # weights; a full covariance of more is too slow to learn and to factor


class Evolution(nn.Module):
    """The search's mean is the network's controller. A checkpoint keeps the step sizes, not their correlations."""

    deviations: Tensor

    def __init__(self, controller: nn.Linear) -> None:
        super().__init__()
        self._weights = list(controller.parameters())
        size = sum(weights.numel() for weights in self._weights)
        self.register_buffer("deviations", torch.full((size,), 0.1))

    def start(self, population: int, rng: np.random.Generator) -> None:
        mean = nn.utils.parameters_to_vector(self._weights).detach().cpu().double().numpy()
        deviations = self.deviations.cpu().double().numpy()
        self._search = cma_search(mean, population, len(mean) > _MOST_CORRELATED, rng, CMA_stds=deviations)

    def ask(self) -> Tensor:
        self._candidates = self._search.ask()
        return self.deviations.new_tensor(np.array(self._candidates))

    def tell(self, returns: NDArray[np.float64]) -> None:
        self._search.tell(self._candidates, (-returns).tolist())
        self.deviations.copy_(torch.from_numpy(self._search.stds))
        mean = self.deviations.new_tensor(self._search.result.xfavorite)
        for weights, values in zip(self._weights, mean.split([w.numel() for w in self._weights]), strict=True):
            weights.data.copy_(values.view_as(weights))


def play_population(
    network: WorldModelNetwork, candidates: Tensor, seeds: Sequence[int], envs: VectorEnv
) -> tuple[NDArray[np.float64], int]:
    """Each candidate's mean return over the same seeds, and the steps taken. Every episode is played to its end."""
    actions, device = network.architecture.actions, candidates.device
    weight, bias = candidates[:, :-actions].unflatten(1, (actions, -1)), candidates[:, -actions:]
    waiting = [(candidate, seed) for seed in seeds for candidate in range(len(candidates))]
    returns, steps = np.zeros(len(candidates)), 0
    obs, owner = envs.obs.copy(), np.zeros(len(envs.obs), np.int64)
    memory = torch.zeros(len(obs), network.world.memory_size, device=device)
    free, live = list(range(len(obs))), list[int]()
    while waiting or live:
        while waiting and free:
            live.append(slot := free.pop())
            owner[slot], seed = waiting.pop()
            obs[slot], memory[slot] = envs.reset(slot, seed), 0
        rows, seen = torch.tensor(live, device=device), to_tensor(obs[live], device)
        latent, players = network.latent(seen), torch.from_numpy(owner[live]).to(device)
        features = network.features(seen, latent, memory[rows])
        action = ((weight[players] * features[:, None]).sum(2) + bias[players]).argmax(1)
        memory[rows] = network.remember(latent, action, memory[rows])
        steps += len(live)
        moves = list(zip(live, action.tolist(), strict=True))
        for move in moves:
            envs.step_async(*move)
        for slot, chosen in moves:
            obs[slot], reward, terminated, truncated, _ = envs.step_one(slot, chosen)
            returns[owner[slot]] += reward / len(seeds)
            if terminated or truncated:
                live.remove(slot)
                free.append(slot)
    return returns, steps
