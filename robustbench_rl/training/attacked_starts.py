"""The states that an attack leads the parent to, for a phase to start episodes from. This is ours, and in no paper."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import Env
from robustbench_rl.envs.registry import can_be_copied, make_env
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.selection import attack_methods, selection_episodes
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job
from robustbench_rl.play.training_games import Start, draw_seed
from robustbench_rl.seeds import derive
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.zoo.model import Model

START_EPISODES = 16
_STARTS_PER_EPISODE = 100  # at most


def start_method(parent: Model, settings: Settings, threat: NamedThreat, device: torch.device) -> UnderAttack:
    """It refuses what cannot be done, and plays nothing."""
    if not can_be_copied(parent.env):
        raise UnsupportedError(f"--start-share needs copies of the game, and {parent.env.id} cannot be copied.")
    match attack_methods(parent.env, [settings.start_attack], threat):
        case [UnderAttack() as method]:
            with repeatable():
                method.check(Job(parent, method, (settings.eps,), (0,), 1, device))
            return replace(method, recorder=lambda *_: True)  # any record keeps the actions
    raise UsageError(f"--start-attack must be one attack that is for {parent.env.id}, and not {settings.start_attack}.")


def attacked_starts(parent: Model, settings: Settings, threat: NamedThreat, device: torch.device) -> list[Start]:
    method = start_method(parent, settings, threat, device)
    rng = np.random.default_rng(derive(settings.seed, "starts"))
    seeds = sorted({draw_seed(parent.env, settings, rng) for _ in range(START_EPISODES)})
    played = selection_episodes(parent, seeds, device, method, settings.eps, settings.max_steps)
    with closing(make_env(parent.env)) as env:
        return [start for episode in played for start in _along(episode, env)]


def _along(episode: EpisodeResult, env: Env) -> Iterator[Start]:
    """Plays the episode again. Its first half is left out, since an attack needs time to lead anywhere."""
    obs, spacing = episode.start_again(env), episode.length // (2 * _STARTS_PER_EPISODE) + 1
    for step, (decision, _) in enumerate(episode.recording):
        if step >= episode.length // 2 and step % spacing == 0:
            yield Start(env.snapshot(), obs.copy(), step)
        obs = env.step(decision.action).obs
