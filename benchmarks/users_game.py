"""A Gymnasium game as a user writes one. Its step is cheap, so whatever we add to a step shows."""

from typing import Any

import gymnasium
import numpy as np
from users_agents import ACROBOT_INPUTS, ACTIONS


class Follow(gymnasium.Env[Any, Any]):
    """Keep a cart under the first of five drifting targets. It has Acrobot's sizes, so the same networks fit."""

    observation_space = gymnasium.spaces.Box(-1, 1, (ACROBOT_INPUTS,))
    action_space = gymnasium.spaces.Discrete(ACTIONS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.places = self.np_random.uniform(-1, 1, ACROBOT_INPUTS)
        return self.places.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        moves = self.np_random.normal(0, 0.05, ACROBOT_INPUTS)
        moves[0] = 0.1 * (action - 1)
        self.places = (self.places + moves).clip(-1, 1)
        return self.places.astype(np.float32), -abs(float(self.places[0] - self.places[1])), False, False, {}
