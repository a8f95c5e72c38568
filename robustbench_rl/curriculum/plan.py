"""A recipe checked against its parent: all that is known before any training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from robustbench_rl import seeds
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.curriculum.loop import Phase
from robustbench_rl.curriculum.recipe import Recipe, bundled_recipes, recipe_values
from robustbench_rl.curriculum.variants import Stage, stages_of
from robustbench_rl.envs.names import game
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.jobs import Method, UnderAttack, UnderBounds
from robustbench_rl.leaderboard.columns import GREEDY_WORST_CASE
from robustbench_rl.training.agent_settings import LEARNER_SETTINGS
from robustbench_rl.training.parents import agent_for, parent_network
from robustbench_rl.training.run import settings_for
from robustbench_rl.training.settings import Settings
from robustbench_rl.zoo.loading import Source, load
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.options import LoadOptions

DEFAULT_PHASE_STEPS = 50_000


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    parent: Model
    agent: str
    stages: list[Stage]
    methods: list[Method]  # by which runs are scored

    def settings(self, phase: Phase, run: int) -> Settings:
        recipe = self.recipe
        chosen: dict[str, Any] = {}
        if (self.agent, phase.loss) == ("dqn", "at") and recipe.variant in ("at", "ncl"):
            chosen |= {"kappa": 1.0, "kappa_end": 0.5}  # as in the paper
        shared = recipe.train
        if phase.loss == "distill":  # a learner of its own, to which the agent's settings mean nothing
            foreign = LEARNER_SETTINGS[self.agent].model_fields.keys() - LEARNER_SETTINGS["distill"].model_fields.keys()
            shared = {key: value for key, value in shared.items() if key not in foreign}
        chosen |= {"steps": DEFAULT_PHASE_STEPS} | shared
        chosen |= {"steps": recipe.phase_steps} if recipe.phase_steps else {}
        chosen |= getattr(recipe, phase.loss)
        seed = seeds.derive(recipe.seed, phase.number, run) % 2**31
        chosen |= {"robust": phase.loss, "eps_start": phase.eps_before, "eps": phase.eps, "seed": seed}
        return settings_for(self.agent, self.parent.env, self.parent, chosen)

    def typical_settings(self, loss: str) -> Settings:
        return self.settings(Phase(1, loss, self.recipe.start, self.recipe.target, ""), 1)

    def describe(self) -> str:
        recipe, thresholds = self.recipe, self.recipe.thresholds
        unit = " of the parent's clean return" if thresholds.relative else ""
        lines = [
            f"{recipe.variant} from {self.parent.name} ({self.agent} on {self.parent.env.id}) to eps {recipe.target:g}",
            f"A run must reach {thresholds.clean:g} clean and {thresholds.attacked:g} attacked{unit}, under "
            f"{', '.join(method.label for method in self.methods)} over {recipe.score.episodes} episodes.",
        ]
        costs = []
        for number, stage in enumerate(self.stages, start=1):
            steps = self.typical_settings(stage.loss).steps
            costs.append(stage.k * steps)
            grid = ", ".join(f"{eps:g}" for eps in stage.grid) or "none"
            lines.append(
                f"Stage {number}: {stage.loss}, {stage.k_min} to {stage.k} runs of {steps:,} steps a phase, "
                f"{'skipping' if stage.skip else 'no skipping'}; eps {grid}"
            )
        return "\n".join([*lines, f"At most {self._most_steps(costs):,} training steps."])

    def _most_steps(self, costs: list[int]) -> int:
        """A second stage takes over after the first's last success, and repeats the phases that failed."""
        first, second = self.stages[0], self.stages[-1]
        if first is second:
            return len(first.grid) * costs[0]
        return max(
            min(passed + self.recipe.max_failures, len(first.grid)) * costs[0]
            + (1 if second.direct else len(second.grid) - passed) * costs[1]
            for passed in range(len(first.grid) + 1)
        )


def make_plan(reference: str | None, source: Source | None, flags: Mapping[str, Any], options: LoadOptions) -> Plan:
    """Flags win over the recipe. Without a recipe, the bundled one for the parent's game and agent serves."""
    values = recipe_values(reference) if reference else {}
    source = source if source is not None else values.get("from")
    if source is None:
        raise UsageError("A curriculum needs a model to start from. Name one with --from.")
    env = options.env or values.get("env")
    parent = load(
        str(source) if isinstance(source, int | float | list | dict) else source,
        options.model_copy(update={"env": env and str(env)}),
    )
    asked = flags.get("agent") or values.get("agent")
    agent = agent_for(parent, asked and str(asked))
    parent_network(parent, agent)
    if not reference and (default := f"{game(parent.env.id)}-{agent}") in bundled_recipes():
        values = recipe_values(default)
    recipe = Recipe.parse(values | dict(flags), f"Recipe {reference}" if reference else "Curriculum")
    if "phase_steps" in flags:  # for every kind of phase, whatever the recipe gives each
        tables = {name: _without(getattr(recipe, name), "steps") for name in ("at", "radial", "distill")}
        recipe = recipe.model_copy(update=tables)
    plan = Plan(recipe, parent, agent, stages_of(recipe), _methods(recipe))
    for loss in ("at", "radial", "distill"):  # so that a misspelt key is refused now, not hours later
        plan.typical_settings(loss)
    return plan


def _without(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != key}


def _methods(recipe: Recipe) -> list[Method]:
    names = [name for name in recipe.score.attacks if name != GREEDY_WORST_CASE]
    methods: list[Method] = [UnderAttack(named.label, named.attack) for named in resolve_attacks(names)]
    if GREEDY_WORST_CASE in recipe.score.attacks:
        methods.append(UnderBounds(GREEDY_WORST_CASE, "interval", worst=True))
    if not methods:
        raise UsageError("score.attacks names no attack. Add one, such as pgd.")
    return methods
