"""The evaluations during a run, which choose its `best` weights."""

import statistics
from dataclasses import replace

import torch

from robustbench_rl import seeds
from robustbench_rl.agents.policy import ExploringPolicy
from robustbench_rl.evaluation.selection import selection_episodes
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.zoo.model import Model


def periodic_score(model: Model, settings: Settings, device: torch.device) -> float:
    """The mean true return on the selection seeds.

    With `eval_steps`, as PFRL does it: episodes follow each other, and the one that overruns the budget
    is dropped unless it is the first. They are played in batches, but counted in the order of their seeds.
    """
    if settings.eval_explore:
        model = replace(model, policy=ExploringPolicy(model.policy, settings.eval_explore))
    returns, left = list[float](), settings.eval_steps or 0
    while batch := seeds.SELECTION[len(returns) : len(returns) + settings.eval_episodes]:
        for episode in selection_episodes(model, batch, device, max_steps=settings.max_steps):
            left -= episode.length
            if settings.eval_steps and left < 0:
                return statistics.fmean(returns or [episode.total])
            returns.append(episode.total)
        if not settings.eval_steps:
            break
    return statistics.fmean(returns)
