"""A policy's code cannot show which inputs it was trained on. A few episodes on each kind often can."""

from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import torch

from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.evaluation.blind import blind_returns
from robustbench_rl.evaluation.selection import distinct_starts, selection_episodes
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.jobs import Job
from robustbench_rl.results.noise import beats
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.zoo.model import Model

_CPU = torch.device("cpu")
_MOST_STEPS, _TOTAL_STEPS = 500, 2000  # of one episode; and of all of them, roughly
_FRAMES = 32


def with_inputs_checked(model: Model, max_steps: int | None) -> Model:
    """Raises UsageError if the model gets inputs in [0, 1] by default, and plays far better on the game's own."""
    make_raw, model = model.with_raw_inputs, replace(model, with_raw_inputs=None)
    env = describe(model.env)
    if make_raw is None or (len(env.obs_shape) > 1 and _tells_frames_apart(model)):
        return model
    steps = min(max_steps or env.max_steps, _MOST_STEPS)
    seeds = distinct_starts(model.env, min(max(_TOTAL_STEPS // min(env.typical_steps, steps), 4), 12))

    def returns(played: Model) -> list[float]:
        return [episode.total for episode in selection_episodes(played, seeds, _CPU, max_steps=steps)]

    raw: list[float] = []
    with suppress(UsageError, RunError):  # then it was not trained on those
        raw = returns(make_raw())
    if raw and beats(raw, unit := returns(model)):
        blind = blind_returns(model.env, seeds, steps)
        if beats(raw, blind) and fmean(raw) - fmean(blind) > 2 * (fmean(unit) - fmean(blind)):
            raise UsageError(
                f"In a short trial, {model.name} scores {fmean(raw):.2f} on the game's own values and "
                f"{fmean(unit):.2f} on values in [0, 1]. Say which it was trained on: --inputs raw or --inputs unit."
            )
    return model


@torch.no_grad()
def _tells_frames_apart(model: Model) -> bool:
    """A network that expects pixels up to 255 sees only darkness in [0, 1], and holds one action."""
    runner = Job(model, UnderAttack(), (0,), (), 1, _CPU).runner()
    scores = runner.calls.scores(to_tensor(random_frames(model.env, _FRAMES)), runner.initial_state(_FRAMES))
    actions = runner.action_space.mode(scores)
    return bool(runner.action_space.differ(actions, actions[:1]).any())
