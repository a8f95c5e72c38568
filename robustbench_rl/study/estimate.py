"""How long a study may take here, from timing a few updates and attacked steps on its stand-ins."""

import time

from robustbench_rl.curriculum.plan import CurriculumPlan, expected_seconds
from robustbench_rl.devices import count_cores
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.evaluation.selection import attack_methods, selection_episodes
from robustbench_rl.play.jobs import GAME_STEP_COST
from robustbench_rl.specs.evaluation import Hardware
from robustbench_rl.study.plan import StudyPlan, Trial
from robustbench_rl.training.estimate import duration, starts_seconds, training_seconds

_TIMED_EPISODES, _TIMED_STEPS = 16, 8


def describe_study(plan: StudyPlan, machine: Hardware) -> str:
    study, runs = plan.study, [*plan.parents, *(cell.run for cell in plan.cells)]
    left, seconds = [run for run in runs if not run.is_done], dict[int, float]()
    trials = [trial for run in left for trial in plan.trials[run.folder]]
    for trial in trials:
        if id(trial) not in seconds:
            seconds[id(trial)] = _seconds(trial)
    total, workers = sum(seconds[id(trial)] for trial in trials), min(machine.workers or count_cores(), len(left) or 1)
    size = f"{len(study.methods)} methods from {len(study.training_seeds)} seeds on {len(study.envs)} games"
    where = "on one core like this machine's" if machine.cluster else f"here, with {workers} workers"
    return (
        f"{size}. {len(left)} of its {len(runs)} runs are left, counting the parents. "
        f"That may take {duration(total / (1 if machine.cluster else workers))} {where}."
    )


def _seconds(trial: Trial) -> float:
    try:
        if isinstance(trial, EvaluationPlan):
            return _evaluation_seconds(trial)
        if isinstance(trial, CurriculumPlan):
            return expected_seconds(trial, workers=1)[0]
        return starts_seconds(trial) + (training_seconds(trial) or 0)
    except (RunError, UsageError):  # the run will fail as soon
        return 0


def _evaluation_seconds(plan: EvaluationPlan) -> float:
    """Attacks cost what they say they do, in gradients. pgd shows what one of those costs."""
    model = (jobs := list(plan.cells.values()))[0].model
    (pgd,), eps = attack_methods(model.env, ["pgd"]), max(job.eps for job in jobs)
    selection_episodes(model, range(1), plan.device, pgd, eps, 1)  # sets much up
    started = time.perf_counter()
    steps = sum(
        each.length for each in selection_episodes(model, range(_TIMED_EPISODES), plan.device, pgd, eps, _TIMED_STEPS)
    )
    return (time.perf_counter() - started) / steps / (pgd.cost + GAME_STEP_COST) * sum(job.cost for job in jobs)
