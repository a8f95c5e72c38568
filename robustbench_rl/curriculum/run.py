"""A curriculum's folder: refusing another recipe, and keeping the best model so far in it."""

import logging
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from robustbench_rl.curriculum import report
from robustbench_rl.curriculum.loop import PARENT, Curriculum
from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.curriculum.trainer import FolderTrainer
from robustbench_rl.devices import choose_device
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.blind import blind_returns
from robustbench_rl.files import claim_folder
from robustbench_rl.results.noise import standard_error
from robustbench_rl.specs.catalogue import LINF, adds_to_standard_loss, worst_case_from
from robustbench_rl.specs.curriculum import Recipe
from robustbench_rl.specs.stored import read_json, write_json
from robustbench_rl.training.hardening.verdict import Verdict, warn_if_undefended, warn_of_blind_parent
from robustbench_rl.training.manifest import checked_manifest, fingerprints
from robustbench_rl.training.parents import parent_network
from robustbench_rl.workers.local import open_pool
from robustbench_rl.zoo.model import save_model

log = logging.getLogger(__name__)

CURRICULUM_MANIFEST = "curriculum.json"


def follow_plan(plan: CurriculumPlan, show_progress: bool) -> Curriculum:
    recipe, folder, machine = plan.recipe, plan.folder, plan.machine
    with open_pool(plan.device, machine.workers, machine.cluster) as pool, claim_folder(folder, CURRICULUM_MANIFEST):
        _record_request(plan, folder)
        pool.ask(partial(_check_worker, folder.absolute(), plan.device))
        trainer = FolderTrainer(plan, pool, show_progress)
        blind = blind_returns(plan.parent.env, plan.seeds, describe(plan.parent.env).max_steps)
        curriculum = Curriculum(
            plan.stages,
            trainer,
            recipe.thresholds,
            recipe.start,
            recipe.max_failures,
            fmean(blind),
            standard_error(blind),
        )
        (clean,) = trainer.score([(PARENT, 0)])
        if curriculum.beats_blind(clean):
            check_presumption(plan)
        else:
            warn_of_blind_parent(plan.parent.name, clean, curriculum.blind)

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
                if (verdict := Verdict.read(folder / outcome.winner.model)) and verdict.failures():
                    log.warning(f"{outcome.winner.model}: {verdict}")
            publish()
        publish()
        if machine.final_attack and curriculum.best_eps:
            log.info(f"Playing the best model under standard at eps {curriculum.best_eps:g}.")
            curriculum.under_standard = trainer.score_under_standard(curriculum.best, curriculum.best_eps)
    return curriculum


def check_presumption(plan: CurriculumPlan) -> None:
    """The paper starts RADIAL phases, and any curriculum above eps 0, from a RADIAL agent."""
    first = plan.stages[0].loss
    if plan.recipe.threat != LINF:
        return
    if plan.recipe.start and adds_to_standard_loss(first):
        warn_if_undefended(plan.parent, f"This recipe starts at eps {plan.recipe.start:g}, which", torch.device("cpu"))
    elif (
        worst_case_from(first) == "bounds" and adds_to_standard_loss(first) and not plan.typical_settings(first).anchor
    ):
        warn_if_undefended(plan.parent, "This recipe has no anchor, and so", torch.device("cpu"))


def _check_worker(folder: Path, device: torch.device) -> None:
    choose_device(str(device))
    if not (folder / CURRICULUM_MANIFEST).exists():
        raise UsageError(f"The workers cannot see {folder}. Put --out on a disk that they share, at the same path.")


def _record_request(plan: CurriculumPlan, folder: Path) -> None:
    def schedule(recipe: Recipe) -> dict[str, Any]:
        """How the parent is named does not matter. What it is does."""
        return recipe.model_copy(update={"description": "", "parent": None, "env": None, "agent": None}).plain()

    request = {
        "parent": plan.parent.sha256,
        "agent": plan.agent,
        "env": plan.parent.env.plain(),
        "name": plan.name,
        "recipe": schedule(plan.recipe),
        "chosen": sorted(plan.chosen),
        "defaults": plan.defaults,
        "seeds": plan.seeds,
        "fingerprints": fingerprints(
            plan.parent.env, plan.typical_settings(plan.stages[0].loss), plan.parent, plan.defence, plan.user_threat
        ),
    }
    if stored := read_json("curriculum", folder / CURRICULUM_MANIFEST):
        stored["recipe"] = schedule(Recipe.parse(stored["recipe"], CURRICULUM_MANIFEST))
    write_json("curriculum", folder / CURRICULUM_MANIFEST, checked_manifest(folder, stored, request, "curriculum"))
