"""A recipe checked against its parent: all that is known before any training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from robustbench_rl import seeds
from robustbench_rl.agents.copies import copy_of
from robustbench_rl.curriculum.loop import Phase
from robustbench_rl.curriculum.recipe import CurriculumMachine, Recipe
from robustbench_rl.curriculum.variants import Stage
from robustbench_rl.evaluation.jobs import Method
from robustbench_rl.evaluation.selection import distinct_starts
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.defences.networks import DefenceNetworks
from robustbench_rl.training.defences.registry import own_learner
from robustbench_rl.training.manifest import as_stored
from robustbench_rl.training.run import TrainingRun, settings_for
from robustbench_rl.training.settings.learners import LEARNER_SETTINGS
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.zoo.model import Model

_FIXED_PHASE_STEPS = 50_000  # of distillation, and of every phase in format 1


@dataclass(frozen=True)
class CurriculumPlan:
    recipe: Recipe
    parent: Model
    agent: str
    stages: list[Stage]
    methods: list[Method]  # by which runs are scored
    defence: Defence | None  # the user's own
    folder: Path
    command: str  # for the cards
    machine: CurriculumMachine
    device: torch.device

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        """On which runs are scored."""
        count = self.recipe.score.episodes
        return tuple(seeds.SELECTION[:count]) if self.recipe.format == 1 else distinct_starts(self.parent.env, count)

    def settings(self, phase: Phase, run: int) -> Settings:
        recipe = self.recipe
        chosen: dict[str, Any] = {}
        learner = own_learner(phase.loss)
        if recipe.format == 1 and (self.agent, phase.loss) == ("dqn", "at") and recipe.variant in ("at", "ncl"):
            chosen |= {"kappa": 1.0, "kappa_end": 0.5}
        if recipe.format == 1 or learner:
            chosen |= {"steps": _FIXED_PHASE_STEPS}
        shared = recipe.train
        if learner:  # the agent's settings mean nothing to it
            foreign = LEARNER_SETTINGS[self.agent].model_fields.keys() - LEARNER_SETTINGS[learner].model_fields.keys()
            shared = {key: value for key, value in shared.items() if key not in {*foreign, "anchor", "pace", "guard"}}
        chosen |= shared
        chosen |= {"steps": recipe.phase_steps} if recipe.phase_steps else {}
        chosen |= getattr(recipe, phase.loss, {})
        seed = seeds.derive(recipe.seed, phase.number, run) % 2**31
        chosen |= {"robust": phase.loss, "eps_start": phase.eps_before, "eps": phase.eps, "seed": seed}
        return settings_for(self.agent, self.parent.env, self.parent, chosen, recipe.format)

    def typical_settings(self, loss: str) -> Settings:
        return self.settings(Phase(1, loss, self.recipe.start, self.recipe.target, ""), 1)

    def training_run(self, settings: Settings, parent: Model, name: str) -> TrainingRun:
        # Each run starts from the networks that the defence came with, whichever process it is in.
        learns = self.defence and DefenceNetworks(self.defence).learnt_parameters()
        return TrainingRun(
            self.agent,
            parent.env,
            as_stored(self.folder / name, settings, ()),
            parent,
            (self.folder / name).absolute(),
            self.command,
            self.device,
            defence=copy_of(self.defence) if learns else self.defence,
            tensorboard=self.machine.tensorboard,
            format=self.recipe.format,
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
        """Of one run in each phase."""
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
