"""How long a plan may take here."""

import math
import time

from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.devices import count_cores
from robustbench_rl.envs.registry import describe
from robustbench_rl.evaluation.selection import selection_episodes
from robustbench_rl.training.estimate import duration, training_seconds

_TIMED_EPISODES, _TIMED_STEPS = 8, 12


def describe_time(plan: CurriculumPlan) -> str:
    """From timing a few updates of each stage, and a few attacked steps."""
    if plan.machine.cluster:
        return "The time depends on the cluster's machines, which a dry run does not use."
    workers = plan.machine.workers or (count_cores() if plan.device.type == "cpu" else 1)
    scoring = _scoring_seconds(plan)
    per_step = {}
    for loss in {stage.loss for stage in plan.stages}:
        run = plan.training_run(plan.typical_settings(loss), plan.parent, "")
        per_step[loss] = (training_seconds(run) or 0) / run.settings.steps

    def seconds(loss: str, steps: int, runs: int) -> float:
        return math.ceil(runs / workers) * per_step[loss] * steps + runs * math.ceil(2 / workers) * scoring

    usual = plan.most(lambda stage, steps: seconds(stage.loss, steps, stage.k_min), failures=0)
    most = plan.most(lambda stage, steps: seconds(stage.loss, steps, stage.k), plan.recipe.max_failures)
    return f"Here it may take {duration(usual)} if each phase passes at once, and at most about {duration(most)}."


def _scoring_seconds(plan: CurriculumPlan) -> float:
    """Of one attacked score. Frames that are met again, or certified, make the real one quicker."""
    seeds, env = plan.seeds[:_TIMED_EPISODES], describe(plan.parent.env)

    def timed(max_steps: int) -> tuple[float, int]:
        started = time.perf_counter()
        for method in plan.methods:
            played = selection_episodes(plan.parent, seeds, plan.device, method, plan.recipe.target, max_steps)
        return time.perf_counter() - started, sum(episode.length for episode in played)

    timed(1)  # sets much up
    (fixed, first_steps), (longer, steps) = timed(1), timed(_TIMED_STEPS)
    return fixed + max(longer - fixed, 0) / max(steps - first_steps, 1) * env.typical_steps * len(plan.seeds)
