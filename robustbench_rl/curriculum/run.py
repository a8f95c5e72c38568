"""A curriculum's folder: refusing another recipe, and keeping the best model so far in it."""

import logging
from functools import partial
from pathlib import Path

import torch

from robustbench_rl.curriculum import report
from robustbench_rl.curriculum.loop import Curriculum
from robustbench_rl.curriculum.plan import Plan
from robustbench_rl.curriculum.trainer import FolderTrainer
from robustbench_rl.devices import choose_device
from robustbench_rl.errors import UsageError
from robustbench_rl.files import claim_folder, read_json, write_json
from robustbench_rl.schema import differences
from robustbench_rl.training.parents import parent_network
from robustbench_rl.workers.pool import Pool
from robustbench_rl.zoo.saving import save_model

log = logging.getLogger(__name__)

CURRICULUM_FORMAT = 1
MANIFEST = "curriculum.json"


def run_curriculum(
    plan: Plan, folder: Path, command: str, device: torch.device, pool: Pool, show_progress: bool
) -> Curriculum:
    recipe = plan.recipe
    with claim_folder(folder, MANIFEST):
        _record_request(plan, folder)
        pool.ask(partial(_check_worker, folder.absolute(), device))
        trainer = FolderTrainer(plan, folder, command, device, pool, show_progress)
        curriculum = Curriculum(plan.stages, trainer, recipe.thresholds, recipe.start, recipe.max_failures)

        def keep(name: str, where: Path) -> None:
            model = trainer.model(name)
            save_model(where / "model.toml", parent_network(model, plan.agent), plan.agent, model.env, model.history)

        def publish() -> None:
            keep(curriculum.best, folder)
            report.write_runs(folder, curriculum)
            report.write_plot(folder, curriculum, trainer.scores)

        for outcome in curriculum.run():
            log.log(logging.INFO if outcome.met else logging.WARNING, report.headline(outcome))
            if outcome.winner and outcome.winner.model:
                keep(outcome.winner.model, (folder / outcome.winner.model).parent)
            publish()
        publish()
    return curriculum


def _check_worker(folder: Path, device: torch.device) -> None:
    choose_device(str(device))
    if not (folder / MANIFEST).exists():
        raise UsageError(f"The workers cannot see {folder}. Put --out on a disk that they share, at the same path.")


def _record_request(plan: Plan, folder: Path) -> None:
    recipe = plan.recipe.plain()
    for key in (
        "format",
        "description",
        "from",
        "env",
        "agent",
    ):  # how the parent is named does not matter; what it is does
        recipe.pop(key, None)
    request = {
        "format": CURRICULUM_FORMAT,
        "parent": plan.parent.sha256,
        "agent": plan.agent,
        "env": plan.parent.env.plain(),
        **recipe,
    }
    if stored := read_json(folder / MANIFEST, CURRICULUM_FORMAT):
        if changes := differences(stored, request):
            raise UsageError(f"{folder} holds another curriculum ({'; '.join(changes)}). Choose another --out.")
    elif (folder / "model.toml").exists():
        raise UsageError(f"{folder} already holds a model, which the curriculum would replace. Choose another --out.")
    write_json(folder / MANIFEST, request)
