"""The exported functions that train. The commands are thin layers over the same steps."""

import logging
import os
from typing import Any

from robustbench_rl.curriculum.report import conclusion
from robustbench_rl.curriculum.request import make_plan
from robustbench_rl.curriculum.run import follow_plan
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.hardening.verdict import Verdict
from robustbench_rl.training.parents import trained_model
from robustbench_rl.training.request import prepare_run
from robustbench_rl.zoo.loading import Source
from robustbench_rl.zoo.model import Model

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def train(
    parent: Source | None = None,
    *,
    out: Location,
    robust: str | Defence | None = None,
    recipe: Location | None = None,
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a new agent, or go on from `parent`. The same call resumes in `out`.

    `settings` are the other flags of the `train` command, such as `agent`, `env`, `eps` and `steps`.
    """
    run = prepare_run(_given(settings | {"from": parent, "out": out, "robust": robust, "recipe": recipe}))
    run.run_to_completion(progress)
    if verdict := Verdict.read(run.folder):
        log.log(logging.WARNING if verdict.failures() else logging.INFO, str(verdict))
    return trained_model(run.folder, run.env, run.parent)


def run_curriculum(
    parent: Source | None = None,
    *,
    out: Location,
    robust: str | Defence | None = None,
    recipe: Location | None = None,
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Harden `parent` phase by phase, and return the best model. The same call resumes in `out`.

    `settings` are the other flags of the `curriculum` command, such as `variant`, `eps` and `workers`.
    """
    plan = make_plan(_given(settings | {"from": parent, "out": out, "robust": robust, "recipe": recipe}))
    result = follow_plan(plan, progress)
    log.log(logging.INFO if result.succeeded(plan.recipe.target) else logging.WARNING, conclusion(result, plan))
    return trained_model(plan.folder, plan.parent.env, plan.parent)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None}
