"""Two rivals of `lookahead`, which choose among the same strategies in other ways."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from studies import run

import robustbench_rl as rb
from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.agents.policy import builtin_network
from robustbench_rl.attacks.lookahead import Lookahead
from robustbench_rl.envs.base import Observation
from robustbench_rl.envs.random_play import effects_of
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.episodes import Decision, ScoredEpisode
from robustbench_rl.play.jobs import Job
from robustbench_rl.play.rollout import Stepper
from robustbench_rl.spaces.observations import to_tensor

_CACHE = FrameCache[Decision]()


class Critic(rb.EpisodeAttack):
    """Looks only a step ahead where it can, and asks the agent's own value of what follows."""

    deterministic = needs_copies = True

    def __init__(self, model: rb.Model, seed: int) -> None:
        network = builtin_network(model.policy)
        assert network is not None
        self._network, values, totals, total, ended = network, [], [], 0.0, False
        with closing(make_env(model.env)) as env:  # PPO's values are in units of its scaled rewards
            obs = env.reset(seed)
            while not ended:
                values.append(self._value(frame := to_tensor(obs)))
                totals.append(total)
                obs, reward, terminated, truncated, _ = env.step(int(network(frame[None]).argmax()))
                total, ended = total + reward, terminated or truncated
        self._scale = abs((total - np.mean(totals)) / np.mean(values))

    @torch.no_grad()
    def _value(self, obs: torch.Tensor) -> float:
        critic = self._network.architecture.head == "actor-critic"
        return float(self._network.logits_and_value(obs[None])[1] if critic else self._network(obs[None]).max())

    def _outlook(self, future: rb.Trajectory) -> tuple[float, ...]:
        return future.total + (0 if future.ended else self._scale * self._value(future.obs)), -future.regret

    def advance(self, trajectories: Sequence[rb.Trajectory], simulator: rb.Simulator) -> list[rb.Trajectory]:
        stretch, candidates = 1 if simulator.has_snapshots else max(1, trajectories[0].length // 16), []
        for strategy in Lookahead().strategies(simulator.effects):
            steered = simulator.play(trajectories, strategy, stretch)
            candidates.append(zip(map(self._outlook, simulator.play(steered, None, 1)), steered, strict=True))
        return [min(options, key=lambda option: option[0])[1] for options in zip(*candidates, strict=True)]


class Directed(gymnasium.Env[Any, int]):
    """The attacker's game, as in PA-AD (Sun et al., 2022): actions are strategies, and rewards the agent's losses."""

    def __init__(self, model: rb.Model, eps: float) -> None:
        self._env, method = make_env(model.env), UnderAttack(attack=Lookahead(), precision="fp32")
        self._job = Job(model, method, (eps,), [], describe(model.env).max_steps, torch.device("cpu"))
        self._actor, strategies = method.actor(self._job), Lookahead().strategies(effects_of(model.env))
        self._steppers = [
            Stepper(replace(self._actor, attack=each), _CACHE, (model.name, eps, repr(each))) for each in strategies
        ]
        self.action_space = gymnasium.spaces.Discrete(len(strategies))  # type: ignore[assignment]
        self.observation_space = gymnasium.spaces.Box(0, 255, self._env.obs_shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        assert seed is not None
        self._episode = ScoredEpisode.start(self._env, [seed], self._actor.runner, self._job.eps, self._job.max_steps)
        return self._episode.obs, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        episode, before = self._episode, self._episode.total
        self._steppers[action].step([episode])
        return episode.obs, before - episode.total, episode.ended, False, {}


def director(model: rb.Model, eps: float, seeds: Sequence[int], out: Path) -> list[float]:
    """Trains our DQN to direct the attack, with the settings that learn Catch."""
    gymnasium.register(name := f"directed-{model.name}-v0", lambda **_: Directed(model, eps))
    run(f"train --agent dqn --env {name} --network tiny --steps 40000 --gamma 0.9 --threads 1", out)
    rows = rb.evaluate(out, attack="none", seed=seeds[0], episodes=len(seeds), workers=1, per_episode=True)
    return list(-rows["return"])
