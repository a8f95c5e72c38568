"""How long a run may take here, from timing a few of its updates and attacked steps."""

import time
from contextlib import closing
from dataclasses import replace

import torch

from robustbench_rl import seeds
from robustbench_rl.devices import denormals_flushed, repeatable
from robustbench_rl.envs.registry import describe
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.specs.learners import PPOSettings, ReplaySettings
from robustbench_rl.training.attacked_starts import START_EPISODES, start_method
from robustbench_rl.training.run import TrainingRun
from robustbench_rl.zoo.model import Model

_TIMED_SECONDS = 1.0
_TIMED_EPISODES, _TIMED_STEPS = 8, 12
_CPU_BATCH = 64
_FILLED_STEPS = 16  # of each game, before the first update


def training_seconds(run: TrainingRun) -> float | None:
    """How long its steps may take, or None for a learner whose stages cost too differently. Nothing is written."""
    settings = run.settings
    if isinstance(settings, ReplaySettings):
        filled = _FILLED_STEPS * settings.envs
        brief = {"learning_starts": filled, "buffer_size": 100 * settings.envs}
    elif isinstance(settings, PPOSettings):
        # On a CPU a sample costs about the same in a smaller batch.
        filled, batch = 0, min(settings.batch_size, _CPU_BATCH) if run.device.type == "cpu" else settings.batch_size
        brief = {"batch_size": batch, "rollout_steps": min(-(-batch // settings.envs), settings.rollout_steps)}
    else:
        return None
    # A rate so low that nothing is learnt or can diverge.
    run = replace(
        run, settings=settings.model_copy(update=brief | {"steps": 2**40, "eps_start": settings.eps, "lr": 1e-12})
    )
    network = run.network()
    resources = run.resources(network)
    with repeatable(resources.threads), denormals_flushed():
        learner = run.learner(network, 0, resources)
        with closing(learner.envs):
            while learner.steps <= filled or not learner.losses:  # the first update sets much up
                learner.advance()
            started, before, updates = time.perf_counter(), learner.steps, len(learner.losses)
            while time.perf_counter() - started < _TIMED_SECONDS or len(learner.losses) == updates:
                learner.advance()
            return (time.perf_counter() - started) / (learner.steps - before) * settings.steps


def starts_seconds(run: TrainingRun) -> float:
    """How long a phase may take to find the states that an attack leads to."""
    if not (run.parent and run.settings.start_share):
        return 0
    method = start_method(run.parent, run.settings, run.threat, run.device)
    return attacked_seconds(run.parent, method, run.settings.eps, START_EPISODES, run.device)


def attacked_seconds(model: Model, method: Method, eps: float, episodes: int, device: torch.device) -> float:
    """How long so many episodes may take. Cached and certified frames make the real time shorter."""
    env = describe(model.env)
    job = Job(model, method, (eps,), seeds.SELECTION[: min(episodes, _TIMED_EPISODES)], env.max_steps, device)
    started = time.perf_counter()
    with repeatable():
        job = job.trained()  # in full: what it learns from short episodes would make it search more widely
    learning = time.perf_counter() - started

    def timed(max_steps: int) -> tuple[float, int]:
        started = time.perf_counter()
        played = [event for event in replace(job, max_steps=max_steps)() if isinstance(event, EpisodeResult)]
        return time.perf_counter() - started, sum(episode.length for episode in played)

    timed(1)  # sets much up
    (fixed, first_steps), (longer, steps) = timed(1), timed(_TIMED_STEPS)
    per_step = max(longer - fixed, 0) / max(steps - first_steps, 1)
    return learning + fixed + per_step * env.typical_steps * episodes


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
