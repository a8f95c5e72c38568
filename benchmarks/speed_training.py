"""Contestants in training on Pong from eight games, with equal networks and settings."""

import atexit
import math
from typing import Any

from timing import Machine, Round
from torch import Tensor, nn

from robustbench_rl.devices import denormals_flushed, repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.specs.defaults import resolve_settings
from robustbench_rl.training.fresh import fresh_network
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.resources import Resources
from robustbench_rl.training.run import LEARNERS

GAME, GAMES, STEPS = "PongNoFrameskip-v4", 8, 1024
FRAMES = {"small": 1, "nature": 4}  # stacked for each network

OURS: dict[str, dict[str, Any]] = {
    "dqn": {"batch_size": 32, "train_every": 4, "buffer_size": 10_000, "learning_starts": 64, "target_every": 1000}
    | {"double": False, "dueling": False, "n_step": 1, "explore_start": 0.05, "explore_end": 0.05}
    | {"prioritise": 0, "explore_zeta": 0, "rewards": "clip"},
    "ppo": {"batch_size": 256, "rollout_steps": 128, "epochs": 4},
}
THEIRS: dict[str, dict[str, Any]] = {
    "dqn": {"batch_size": 32, "train_freq": 1, "gradient_steps": 2, "buffer_size": 10_000, "learning_starts": 64}
    | {"target_update_interval": 1000, "exploration_initial_eps": 0.05, "exploration_final_eps": 0.05},
    "ppo": {"batch_size": 256, "n_steps": 128, "n_epochs": 4},
}


def ours(agent: str, network: str, machine: Machine) -> Round:
    env = EnvSpec(id=GAME, preprocessing="sb3", frames=FRAMES[network])
    settings = resolve_settings(agent, env, {"network": network, "envs": GAMES, **OURS[agent]}, None)
    weights = fresh_network(env, settings)
    resources = Resources.best(weights, settings, env, machine.device, machine.cores)
    learner = LEARNERS[agent](weights, settings, Setup(env, machine.device, resources=resources))
    atexit.register(learner.envs.close)

    def work(steps: int = STEPS) -> tuple[float, float]:
        before = learner.steps
        with repeatable(resources.threads), denormals_flushed():
            while learner.steps < before + steps:
                learner.advance()
        return learner.steps - before, math.nan

    work(128)
    return work


def their_games(count: int, frames: int, **wrappers: bool) -> Any:
    # Imported here, so that they do not count in the others' memory.
    import ale_py
    import gymnasium
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    return VecFrameStack(make_atari_env(GAME, count, seed=0, wrapper_kwargs=wrappers), frames)


def their_learner(agent: str, network: str, games: Any, **settings: Any) -> Any:
    import stable_baselines3
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Small(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 128)
            convs = nn.Conv2d(space.shape[0], 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.layers = nn.Sequential(*convs, nn.Flatten(), nn.Linear(32 * 9 * 9, 128), nn.ReLU())

        def forward(self, obs: Tensor) -> Tensor:
            return self.layers(obs)

    shape = {"features_extractor_class": Small, "net_arch": []} if network == "small" else {}
    return getattr(stable_baselines3, agent.upper())("CnnPolicy", games, policy_kwargs=shape, **settings)


def stable_baselines(agent: str, network: str, machine: Machine) -> Round:
    learner = their_learner(agent, network, their_games(GAMES, FRAMES[network]), device=machine.device, **THEIRS[agent])

    def work(steps: int = STEPS) -> tuple[float, float]:
        before = learner.num_timesteps
        with denormals_flushed():
            learner.learn(steps, reset_num_timesteps=False)
        return learner.num_timesteps - before, math.nan

    work(128)
    return work
