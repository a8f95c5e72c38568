"""How long a run may take here, from timing a few of its updates."""

import time
from contextlib import closing
from dataclasses import replace

from robustbench_rl.devices import denormals_flushed, repeatable
from robustbench_rl.specs.learners import PPOSettings, ReplaySettings
from robustbench_rl.training.run import TrainingRun

_TIMED_SECONDS = 1.0
_CPU_BATCH = 64
_FILLED_STEPS = 16  # of each game, before the first update


def training_seconds(run: TrainingRun) -> float | None:
    """How long the run may take, or None for a learner whose stages cost too differently. Nothing is written."""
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


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
