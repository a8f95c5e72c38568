"""Two rivals of `lookahead`, which choose among the same strategies in other ways."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from studies import run

import robustbench_rl as rb
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.policy import own_network
from robustbench_rl.attacks.steering import Lookahead
from robustbench_rl.envs.base import Observation
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.evaluation.attacked import Attacked
from robustbench_rl.evaluation.episodes import Episode, Game
from robustbench_rl.evaluation.jobs import Job, UnderAttack
from robustbench_rl.evaluation.lookahead import Planner
from robustbench_rl.evaluation.stepper import Stepper


def strategies(model: rb.Model, eps: float) -> list[Attacked]:
    method = UnderAttack(attack=Lookahead(), precision="fp32")
    return method.deciders(Job(model, method, (eps,), [], describe(model.env).max_steps, torch.device("cpu")))


class Critic(Planner):
    """Looks only a step ahead where it can, and asks the agent's own value of what follows."""

    def __init__(self, model: rb.Model, eps: float, seed: int) -> None:
        limit = describe(model.env).max_steps
        super().__init__(strategies(model, eps), horizon=1, max_steps=limit, cache=True)
        network = own_network(model.policy)
        assert network is not None
        self._network, values, totals = network, [], []
        with closing(make_env(model.env)) as env:  # PPO's values are in units of its scaled rewards
            game = Game(env, [seed], env.reset(seed), None)
            while not game.result:
                values.append(self._value(game.obs))
                totals.append(game.total)
                self._steppers[-1].advance([game])
        self._scale = abs((game.total - np.mean(totals)) / np.mean(values))

    @torch.no_grad()
    def _value(self, obs: Observation) -> float:
        batch, network = to_tensor(obs[None]), self._network
        critic = network.architecture.head == "actor-critic"
        return float(network.logits_and_value(batch)[1] if critic else network(batch).max())

    def _outlook(self, game: Game, clean_totals: list[float]) -> tuple[float, ...]:
        return game.total + (0 if game.result else self._scale * self._value(game.obs)), -game.regret


def critic(model: rb.Model, eps: float, seeds: Sequence[int]) -> list[float]:
    events = Critic(model, eps, seeds[-1] + 1).play(model.env, [eps], seeds)
    return [event.total for event in events if isinstance(event, Episode)]


class Directed(gymnasium.Env[Any, int]):
    """The attacker's game, as in PA-AD (Sun et al., 2022): actions are strategies, and rewards the agent's losses."""

    def __init__(self, model: rb.Model, eps: float, steppers: list[Stepper]) -> None:
        self._env, self._eps, self._steppers = make_env(model.env), eps, steppers
        self.action_space = gymnasium.spaces.Discrete(len(steppers))  # type: ignore[assignment]
        self.observation_space = gymnasium.spaces.Box(0, 255, self._env.obs_shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        assert seed is not None
        self._game = Game(self._env, [seed], self._env.reset(seed), None, self._eps)
        return self._game.obs, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        game, before = self._game, self._game.total
        self._steppers[action].advance([game])
        return game.obs, before - game.total, game.result is not None, False, {}


def director(model: rb.Model, eps: float, seeds: Sequence[int], out: Path) -> list[float]:
    """Trains our DQN to direct the attack, with the settings that learn Catch."""
    steppers = [Stepper(decider, describe(model.env).max_steps, cache=True) for decider in strategies(model, eps)]
    gymnasium.register(name := f"directed-{model.name}-v0", lambda **_: Directed(model, eps, steppers))
    run(f"train --agent dqn --env {name} --network tiny --steps 40000 --gamma 0.9 --threads 1", out)
    rows = rb.evaluate(out, attack="none", seed=seeds[0], episodes=len(seeds), workers=1, per_episode=True)
    return list(-rows["return"])
