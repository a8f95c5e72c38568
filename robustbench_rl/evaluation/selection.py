"""Scores for choosing between models, on seeds that no leaderboard uses."""

import statistics

import torch

from robustbench_rl import seeds
from robustbench_rl.envs.registry import describe
from robustbench_rl.evaluation.jobs import Job, Method, UnderAttack
from robustbench_rl.evaluation.rollout import Episode
from robustbench_rl.zoo.model import Model


def selection_score(
    model: Model, episodes: int, device: torch.device, method: Method | None = None, eps: float = 0
) -> float:
    """The mean return; clean without a method, or at eps 0."""
    method = method if method and eps else UnderAttack()
    job = Job(model, method, eps, seeds.SELECTION[:episodes], describe(model.env).max_steps, device)
    return statistics.fmean(event.total for event in job() if isinstance(event, Episode))
