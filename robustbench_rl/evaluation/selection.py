"""Scores for choosing between models, on seeds that no leaderboard uses."""

import statistics
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress

import numpy as np
import torch

from robustbench_rl import seeds
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.evaluation.under_attack import UnderAttack, under_attack
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.threats.registry import NamedThreat, resolve_threat
from robustbench_rl.zoo.model import Model

_SEEDS_TRIED = 20  # for each start that is wanted


def distinct_starts(spec: EnvSpec, count: int) -> tuple[int, ...]:
    """The first selection seeds that each start another game. Pong has only 30, and Catch 120."""
    by_start: dict[Hashable, int] = {}
    with closing(make_env(spec)) as env:
        for seed in seeds.SELECTION[: _SEEDS_TRIED * count]:
            by_start.setdefault(env.start_key(seed), seed)
    return tuple(by_start.values())[:count]


def selection_episodes(
    model: Model,
    chosen: Sequence[int],
    device: torch.device,
    method: Method | None = None,
    eps: float = 0,
    max_steps: int | None = None,
) -> list[EpisodeResult]:
    """In the order of their seeds; clean without a method, or at eps 0.

    Training plays clean again and again with new weights, and each time would capture its CUDA graphs anew.
    """
    method = method if method and eps else UnderAttack()
    job = Job(model, method, (eps,), chosen, max_steps or describe(model.env).max_steps, device, graphs=bool(eps))
    return sorted((event for event in job() if isinstance(event, EpisodeResult)), key=lambda episode: episode.seed)


def selection_score(model: Model, chosen: Sequence[int], device: torch.device, method: Method, eps: float) -> float:
    played = selection_episodes(model, chosen, device, method, eps)
    return statistics.fmean(episode.total for episode in played)


def attack_methods(spec: EnvSpec, names: Sequence[str], threat: NamedThreat | None = None) -> list[Method]:
    """The methods for these attacks and suites, without those for another kind of game."""
    label, within, _ = threat or resolve_threat()
    attacks = [named for named in resolve_attacks(names, threat=within) if named.is_for(describe(spec))]
    return [under_attack(named.label, named.attack, threat=within, threat_label=label) for named in attacks]


def standard_score(
    model: Model,
    chosen: Sequence[int],
    device: torch.device,
    eps: float,
    threat: NamedThreat,
    max_steps: int | None = None,
) -> float:
    """`standard`'s figure, under those of its attacks that the model can meet."""
    played = []
    for method in attack_methods(model.env, ["standard"], threat):
        with suppress(UnsupportedError):
            with repeatable():
                method.check(Job(model, method, (eps,), chosen, 1, device))
            played.append(selection_episodes(model, chosen, device, method, eps, max_steps))
    returns = np.array([[episode.total for episode in episodes] for episodes in played])
    meets_chance = any(episode.chance for episodes in played for episode in episodes)
    return float(returns.mean(1).min() if meets_chance else returns.min(0).mean())
