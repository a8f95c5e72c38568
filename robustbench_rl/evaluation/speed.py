"""How long jobs may take, from timing their models and games on this machine."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import torch

from robustbench_rl.agents.draws import Draws
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.evaluation.jobs import Job

_GAME_STEPS = 10
_MOST_ROWS = 32  # a larger batch is little cheaper for each row
_BOOKKEEPING_SECONDS = 5e-5  # for each step
_GPU_GRADIENT_SECONDS = 1e-5  # only a start: the run's own pace soon corrects it


class _Seconds(NamedTuple):
    """For one observation."""

    step: float
    action: float
    gradient: float


def seconds_for_each_step(jobs: Sequence[Job]) -> list[float]:
    timed: dict[tuple[str, str, int], _Seconds] = {}
    found = []
    for job in jobs:
        rows = min(job.episodes, _MOST_ROWS)
        if (key := (job.model.name, job.model.env.id, rows)) not in timed:
            timed[key] = _timed(job, rows)
        step, action, gradient = timed[key]
        deciding = action + (action + job.method.cost * gradient if job.method.cost else 0)
        found.append(job.new_steps * step + _BOOKKEEPING_SECONDS + job.new_frames * deciding)
    return found


def seconds_for_baseline(play: BlindPlay) -> float:
    return play.typical_steps * _step_seconds(play.env, play.seeds[0])


def _step_seconds(spec: EnvSpec, seed: int) -> float:
    with closing(make_env(spec)) as env:
        env.reset(seed)
        started, rng, steps, ended = time.thread_time(), np.random.default_rng(0), 0, False
        while steps < _GAME_STEPS and not ended:
            steps, ended = steps + 1, any(env.step(env.action_space.random(rng))[2:4])
        return (time.thread_time() - started) / steps


def _timed(job: Job, rows: int) -> _Seconds:
    step = _step_seconds(job.model.env, job.seeds[0])
    if job.device.type != "cpu":  # the GPU is the workers'
        return _Seconds(step, _GPU_GRADIENT_SECONDS, _GPU_GRADIENT_SECONDS)

    runner = job.runner()
    obs, state = runner.sample[torch.arange(rows) % len(runner.sample)], runner.initial_state(rows)

    def act() -> None:
        with torch.no_grad():
            runner.act_unchecked(obs, state, Draws.keyed([(0,)] * rows, "cpu"), runner.calls.scores(obs, state))

    def differentiate() -> None:
        with torch.enable_grad(), suppress(RuntimeError):  # not every policy has gradients
            point = obs.clone().requires_grad_()
            torch.autograd.grad(runner.search(point, state).sum(), point)

    with repeatable():
        return _Seconds(step, _once_warm(act) / rows, _once_warm(differentiate) / rows)


def _once_warm(work: Callable[[], None]) -> float:
    """This thread's own time, since the workers may have every core."""
    work()
    started = time.thread_time()
    work()
    return time.thread_time() - started
