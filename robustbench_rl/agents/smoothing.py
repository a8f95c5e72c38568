"""Policy smoothing (Kumar, Levine and Feizi, 2022): Gaussian noise is added once to each new observation.

At an episode's first step the whole observation is new, and after that only its newest frame.
"""

import math

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy, State, acts_greedily
from robustbench_rl.envs.registry import EnvInfo

_PAIRS = 2  # of opposite draws, over which an attack sees the scores averaged


class SmoothedPolicy(Policy):
    """It keeps the older frames of a stack as it saw them, so that nothing reaches it without noise on top.

    Its state is the policy's own, flattened, then those frames, and last a 1 once the episode has begun.
    """

    averaged = True
    offsets: Tensor

    def __init__(self, policy: Policy, sigma: float, env: EnvInfo) -> None:
        super().__init__()
        self.policy, self._deviation, self._space = policy, sigma / env.obs_range.eps_per_unit, env.action_space
        size, own = math.prod(env.obs_shape), policy.initial_state()
        self._frame, self._older = size // env.stacked, size - size // env.stacked
        self._own_start = own
        draws = torch.randn(_PAIRS, 1, *env.obs_shape, generator=torch.Generator().manual_seed(0))
        self.register_buffer("offsets", self._deviation * torch.cat([draws, -draws]), persistent=False)

    def initial_state(self) -> State:
        parts = [] if self._own_start is None else [self._own_start.flatten().float()]
        parts += [torch.zeros(self._older + 1)] if self._older else []
        return torch.cat([part.cpu() for part in parts]) if parts else None

    def scores(self, obs: Tensor, state: State) -> Tensor:
        seen, own = self._with_older_frames((obs + self.offsets).flatten(0, 1), _repeated(state, len(self.offsets)))
        return self.policy.scores(seen, own).unflatten(0, (len(self.offsets), -1)).mean(0)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        seen, own = self._with_older_frames(obs + self._deviation * rng.normal(*obs.shape[1:]), state)
        if acts_greedily(self.policy):
            action = self._space.greedy(self.policy.scores(seen.clone(), own))
            own = self.policy.next_state(seen.clone(), own, action)
        else:
            action, own = self.policy.act(seen.clone(), own, rng)
        parts = [own.reshape(len(obs), -1).float()] if own is not None else []
        parts += [seen.flatten(1)[:, self._frame :], obs.new_ones(len(obs), 1)] if self._older else []
        return action, torch.cat(parts, 1) if parts else None

    def _with_older_frames(self, noisy: Tensor, state: State) -> tuple[Tensor, State]:
        """What the policy sees, and its own state."""
        if state is None:
            return noisy, None
        own = None
        if (start := self._own_start) is not None:
            own = state[:, : start.numel()].reshape(len(state), *start.shape).to(start.dtype)
        if self._older:
            older, newest = noisy.flatten(1).split([self._older, self._frame], 1)
            older = state[:, -self._older - 1 : -1].where(state[:, -1:] > 0, older)
            noisy = torch.cat([older, newest], 1).view_as(noisy)
        return noisy, own


def _repeated(state: State, times: int) -> State:
    return None if state is None else state.repeat(times, 1)
