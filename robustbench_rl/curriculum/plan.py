"""A recipe checked against its parent: all that is known before any training, and how long it may take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from robustbench_rl import seeds
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.curriculum.loop import Phase
from robustbench_rl.devices import count_cores
from robustbench_rl.play.jobs import Method
from robustbench_rl.specs.catalogue import dedicated_learner
from robustbench_rl.specs.curriculum import CurriculumMachine, Recipe, Stage
from robustbench_rl.specs.defaults import resolve_settings
from robustbench_rl.specs.learners import LEARNER_SETTINGS
from robustbench_rl.specs.training import OF_HARDENING, Settings
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.defences.user import DefenceNetworks
from robustbench_rl.training.estimate import attacked_seconds, duration, starts_seconds, training_seconds
from robustbench_rl.training.manifest import as_stored
from robustbench_rl.training.run import TrainingRun
from robustbench_rl.training.threats import threat_of
from robustbench_rl.zoo.model import Model


@dataclass(frozen=True)
class CurriculumPlan:
    recipe: Recipe
    parent: Model
    agent: str
    stages: list[Stage]
    methods: list[Method]  # by which runs are scored
    defence: Defence | None  # the user's own
    user_threat: NamedThreat | None
    folder: Path
    command: str  # for the cards
    machine: CurriculumMachine
    device: torch.device
    seeds: tuple[int, ...]  # on which runs are scored
    defaults: dict[str, dict[str, Any]]  # of the training settings, for each loss
    name: str | None  # of the recipe, if it is a bundled one
    chosen: set[str]  # the keys of the recipe that the user gave

    @property
    def threat(self) -> NamedThreat:
        return threat_of(self.recipe, self.user_threat)

    def settings(self, phase: Phase, run: int) -> Settings:
        recipe, chosen = self.recipe, dict(self.recipe.train)
        if learner := dedicated_learner(phase.loss):  # the agent's settings mean nothing to it
            foreign = LEARNER_SETTINGS[self.agent].model_fields.keys() - LEARNER_SETTINGS[learner].model_fields.keys()
            chosen = {key: chosen[key] for key in chosen if key not in {*foreign, *OF_HARDENING}}
        chosen |= {"steps": recipe.phase_steps} if recipe.phase_steps else {}
        chosen |= recipe.by_loss.get(phase.loss, {})
        seed = seeds.derive(recipe.seed, phase.number, run) % 2**31
        chosen |= {"robust": phase.loss, "eps_start": phase.eps_before, "eps": phase.eps, "seed": seed}
        chosen |= {"threat": recipe.threat, "step_share": recipe.step_share}
        return resolve_settings(self.agent, self.parent.env, chosen, self.parent.history, self.defaults.get(phase.loss))

    def typical_settings(self, loss: str) -> Settings:
        return self.settings(Phase(1, loss, self.recipe.start, self.recipe.target, ""), 1)

    def training_run(self, settings: Settings, parent: Model, name: str) -> TrainingRun:
        # Each run starts from the networks that the defence came with, whichever process it is in.
        learns = self.defence and (DefenceNetworks(self.defence).learnt_parameters() or self.defence.watches_play)
        return TrainingRun(
            self.agent,
            parent.env,
            as_stored(self.folder / name, settings, ()),
            parent,
            (self.folder / name).absolute(),
            self.command,
            self.device,
            defence=copy_of(self.defence) if learns else self.defence,
            user_threat=self.user_threat,
            precision=self.machine.precision,
            tensorboard=self.machine.tensorboard,
        )

    def describe(self) -> str:
        recipe, thresholds = self.recipe, self.recipe.thresholds
        unit = " of the parent's clean return" if thresholds.relative else ""
        attacks = ", ".join(method.label for method in self.methods)
        lines = [
            f"{recipe.variant} from {self.parent.name} ({self.agent} on {self.parent.env.id}) to eps {recipe.target:g}",
            f"A run must beat blind play, and reach {thresholds.clean:g} clean and {thresholds.attacked:g} "
            f"attacked{unit}, under {attacks} over {len(self.seeds)} episodes.",
        ]
        for number, stage in enumerate(self.stages, start=1):
            steps = max(self._steps(stage, stage.grid, recipe.start), default=0)
            grid = ", ".join(f"{eps:g}" for eps in stage.grid) or "none"
            lines.append(
                f"Stage {number}: {stage.loss}, {stage.k_min} to {stage.k} runs of up to {steps:,} steps a phase, "
                f"{'skipping' if stage.skip else 'no skipping'}; eps {grid}"
            )
        most = self.most(lambda stage, steps: stage.k * steps, recipe.max_failures)
        return "\n".join([*lines, f"At most {most:,.0f} training steps."])

    def _steps(self, stage: Stage, grid: tuple[float, ...], start: float) -> list[int]:
        """The steps of one run in each phase of the stage."""
        rises = zip((start, *grid), grid, strict=False)
        return [self.settings(Phase(1, stage.loss, before, eps, ""), 1).steps for before, eps in rises]

    def most(self, cost: Callable[[Stage, int], float], failures: int) -> float:
        """The highest total `cost` of a stage's phase of so many steps.

        A second stage takes over after the first's last success, and repeats the `failures` that ended it.
        """
        first, second, start = self.stages[0], self.stages[-1], self.recipe.start
        costs = [cost(first, steps) for steps in self._steps(first, first.grid, start)]
        if first is second:
            return sum(costs)
        later = [cost(second, steps) for steps in self._steps(second, second.grid, start)]
        passes = range(len(costs) + 1) if failures else [len(costs)]
        return max(sum(costs[: passed + failures]) + sum(later[0 if second.direct else passed :]) for passed in passes)


def describe_time(plan: CurriculumPlan) -> str:
    """A sentence on how long the plan may take, from timing a few updates of each stage and a few attacked steps."""
    if plan.machine.cluster:
        return "The time depends on the cluster's machines, which a dry run does not use."
    workers = plan.machine.workers or (count_cores() if plan.device.type == "cpu" else 1)
    usual, most = expected_seconds(plan, workers)
    return f"Here it may take {duration(usual)} if each phase passes at once, and at most about {duration(most)}."


def expected_seconds(plan: CurriculumPlan, workers: int) -> tuple[float, float]:
    """If each phase passes at once, and at most."""
    parent, eps = plan.parent, plan.recipe.target
    scoring = sum(attacked_seconds(parent, method, eps, len(plan.seeds), plan.device) for method in plan.methods)
    per_step, before_steps = {}, {}
    for loss in {stage.loss for stage in plan.stages}:
        run = plan.training_run(plan.typical_settings(loss), parent, "")
        per_step[loss], before_steps[loss] = (training_seconds(run) or 0) / run.settings.steps, starts_seconds(run)

    def seconds(loss: str, steps: int, runs: int) -> float:
        one_run = before_steps[loss] + per_step[loss] * steps
        return math.ceil(runs / workers) * one_run + runs * math.ceil(2 / workers) * scoring

    usual = plan.most(lambda stage, steps: seconds(stage.loss, steps, stage.k_min), failures=0)
    most = plan.most(lambda stage, steps: seconds(stage.loss, steps, stage.k), plan.recipe.max_failures)
    return usual, most
