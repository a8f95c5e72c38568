"""Scores for choosing between models, on seeds that no leaderboard uses."""

import statistics

import torch

from robustbench_rl import seeds
from robustbench_rl.envs.registry import describe
from robustbench_rl.evaluation.episodes import Episode
from robustbench_rl.evaluation.jobs import Job, Method, UnderAttack
from robustbench_rl.zoo.model import Model


def selection_episodes(
    model: Model,
    chosen: range,
    device: torch.device,
    method: Method | None = None,
    eps: float = 0,
    max_steps: int | None = None,
) -> list[Episode]:
    """In the order of their seeds; clean without a method, or at eps 0."""
    method = method if method and eps else UnderAttack()
    job = Job(model, method, (eps,), chosen, max_steps or describe(model.env).max_steps, device)
    return sorted((event for event in job() if isinstance(event, Episode)), key=lambda episode: episode.seed)


def selection_score(model: Model, episodes: int, device: torch.device, method: Method, eps: float) -> float:
    played = selection_episodes(model, seeds.SELECTION[:episodes], device, method, eps)
    return statistics.fmean(episode.total for episode in played)
