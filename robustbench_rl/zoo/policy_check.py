"""Trying a user's policy on a few real steps, for the faults that would make its results wrong."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.inputs import read_as
from robustbench_rl.agents.outputs import reading_of
from robustbench_rl.agents.policy import SeededPolicy, acts_greedily
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.names import family
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import describe_exception
from robustbench_rl.zoo.environments import with_actions
from robustbench_rl.zoo.model import Model, check_fit

log = logging.getLogger(__name__)

_REAL_FRAMES = 8
_REPEATED_ACTS = 4
_DRAW_FROM_RNG = "Subclass robustbench_rl.Policy, keep memory in its state, and draw from the rng that act() is given."


class MisfitError(UsageError):
    """The policy cannot take observations of this shape."""


def _runner_and_frames(model: Model) -> tuple[Runner, Tensor]:
    env = describe(model.env)
    runner = Runner(model.name, model.policy, env.obs_shape, env.action_space, torch.device("cpu"))
    return runner, torch.cat([to_tensor(random_frames(model.env, _REAL_FRAMES)), runner.sample[:3]])


@torch.no_grad()
def with_plain_scores(model: Model) -> Model:
    """The model with a policy that gives one tensor of scores: logits, if it gave probabilities."""
    env, (runner, obs) = describe(model.env), _runner_and_frames(model)
    discrete = bool(env.action_space.choices)
    with GlobalGenerators(0).in_use():
        reading = reading_of(lambda: _output(model, runner, obs), len(obs), env.actions, discrete, model.name)
    return replace(model, policy=read_as(reading, model.policy))


def checked_policy(model: Model) -> Model:
    """The model, mended where that is possible. Otherwise an error names the fault."""
    env, (runner, obs) = describe(model.env), _runner_and_frames(model)
    with torch.no_grad():
        with GlobalGenerators(0).in_use():
            scores = _checked_scores(model, runner, obs)
        model = replace(model, env=with_actions(model.env, scores.shape[1], model.name))
        check_fit(model.name, env.obs_shape, scores.shape[1], model.env)
        return model if acts_greedily(model.policy) else _with_repeatable_acts(model, runner, obs)


def _output(model: Model, runner: Runner, batch: Tensor) -> Tensor:
    try:
        return runner.calls.scores(batch, runner.initial_state(len(batch)))
    except RunError as error:
        hints = {"atari": " Does it need another --preprocessing?", "gymnasium": " See --inputs and --channels."}
        raise MisfitError(
            f"{model.name} fails on observations of shape {tuple(batch.shape)} from {model.env.id}"
            f"{describe_exception(error.__cause__ or error)}.{hints.get(family(model.env.id), '')}"
        ) from error


def _checked_scores(model: Model, runner: Runner, obs: Tensor) -> Tensor:
    name, scores = model.name, partial(_output, model, runner)
    first = scores(obs)
    if not isinstance(first, Tensor) or first.ndim != 2 or len(first) != len(obs) or first.dtype != torch.float32:
        raise MisfitError(f"{name} must return one float32 tensor of scores, of shape [batch, actions].")
    runner.refuse_nan(first[0].isnan().any(), "scores")
    if not torch.allclose(first, scores(obs), rtol=0, atol=0, equal_nan=True):
        raise UsageError(f"{name} gives different scores for the same input. {_DRAW_FROM_RNG}")
    size = float(first.nan_to_num(neginf=0).abs().max())
    for rows in (slice(0, 1), slice(1, 3), slice(-2, None)):
        if not torch.allclose(first[rows], scores(obs[rows]), rtol=1e-3, atol=1e-3 * size, equal_nan=True):
            raise UsageError(f"The scores of {name} depend on the other rows of the batch. Treat each row on its own.")
    return first


def _with_repeatable_acts(model: Model, runner: Runner, obs: Tensor) -> Model:
    """The model with an `act` that repeats from its seed. Global generators are seeded; other randomness is refused."""

    def act(generators: GlobalGenerators) -> tuple[list[Tensor], bool]:
        rng = Draws.keyed([(row,) for row in range(len(obs))])
        with generators.in_use():
            action, state = runner.calls.act(obs, runner.initial_state(len(obs)), rng)
        return [each for each in (action, state) if each is not None], rng._used

    first, used_rng = act(generators := GlobalGenerators(0))
    for _ in range(_REPEATED_ACTS):
        with suppress(TypeError):  # what is no tensor is named at the first step
            if not all(
                torch.allclose(a, b, 0, 0, True) for a, b in zip(first, act(GlobalGenerators(0))[0], strict=True)
            ):
                raise UsageError(
                    f"{model.name} acts differently on the same input and random numbers. {_DRAW_FROM_RNG}"
                )
    if generators.were_drawn_from():
        log.warning(
            f"{model.name} draws from a global random generator, so it acts on one row at a time, seeded for each."
        )
        return replace(model, policy=SeededPolicy(model.policy))
    if used_rng and model.policy.deterministic:
        raise UsageError(
            f"{model.name} is declared deterministic, but its act() draws from rng. Remove the declaration."
        )
    return model
