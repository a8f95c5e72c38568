"""From a recipe and flags, or the API's arguments, to a plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.curriculum.run import CURRICULUM_MANIFEST
from robustbench_rl.devices import choose_device, repeatable
from robustbench_rl.envs.names import game
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.selection import attack_methods, distinct_starts
from robustbench_rl.evaluation.under_bounds import UnderBounds
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.results.schema import GREEDY_WORST_CASE
from robustbench_rl.schema import take
from robustbench_rl.specs.catalogue import LINF, dedicated_learner
from robustbench_rl.specs.command_lines import command_line
from robustbench_rl.specs.curriculum import (
    BCL_LOSSES,
    CurriculumMachine,
    Recipe,
    Stage,
    bundled_recipes,
    recipe_values,
    stages_of,
)
from robustbench_rl.specs.defaults import default_settings
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.specs.presets import PRESETS
from robustbench_rl.specs.stored import read_json
from robustbench_rl.specs.threats import parse_sizes
from robustbench_rl.threats.base import Norm
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training.defences.user import resolve_defence
from robustbench_rl.training.loop import require_tensorboard
from robustbench_rl.training.manifest import resumed
from robustbench_rl.training.parents import agent_for, parent_network
from robustbench_rl.training.threats import refuse_misfit, resolve_for_training, threat_of
from robustbench_rl.user_code.imports import each_file_run_once
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.shared_box import parent_in_shared_box

Values = dict[str, Any]
_DISTILLATION_STEPS = 50_000  # of one phase


@each_file_run_once()
def make_plan(arguments: Mapping[str, Any]) -> CurriculumPlan:
    """`arguments` are the flags of `curriculum`, with underscores. They win over the recipe."""
    flags = dict(arguments)
    out, reference = (str(flags.pop(key)) if key in flags else None for key in ("out", "recipe"))
    options = LoadOptions.parse(take(flags, LoadOptions), "Settings")
    machine = CurriculumMachine.parse(take(flags, CurriculumMachine), "Settings")
    if machine.tensorboard:
        require_tensorboard()
    device = choose_device(machine.device, elsewhere=bool(machine.cluster))

    values = recipe_values(reference) if reference else {}
    source = flags.pop("from", values.get("from"))
    if source is None:
        raise UsageError("A curriculum needs a model to start from. Name one with --from.")
    env = options.env or values.get("env")
    parent = load(
        str(source) if isinstance(source, int | float | list | dict) else source,
        options.model_copy(update={"env": env if callable(env) else env and str(env)}),
    )
    folder = Path(out or "")
    stored = (read_json("curriculum", folder / CURRICULUM_MANIFEST) if out else None) or {}
    parent = parent_in_shared_box(parent, options, stored.get("env", {}))
    asked = flags.get("agent") or values.get("agent")
    agent = agent_for(parent, asked and str(asked))
    parent_network(parent, agent)

    threat = resolve_for_training(flags.get("threat", values.get("threat", LINF)))
    flags |= {"threat": threat.setting} if "threat" in flags else {}
    if not reference and threat.setting == LINF:
        values = _default_values(f"{game(parent.env.id)}-{agent}", flags)
    typed = flags.get("eps", values.get("eps", values.get("grid")))
    if typed is not None:
        parse_sizes(typed if isinstance(typed, list) else [typed], threat.setting, parent.env.eps_unit)
    if named_robust := "robust" in flags:
        flags["loss"] = flags.pop("robust")
    loss = resolve_defence(flags.get("loss", values.get("loss", "at")))
    recipe = Recipe.with_flags(
        values,
        flags | {"loss": loss.setting, "threat": threat.setting},
        f"Recipe {reference}" if reference else "Curriculum",
    )
    if named_robust and recipe.loss in BCL_LOSSES and recipe.variant != "ncl":
        raise UsageError(
            f"{recipe.variant} chooses its own losses. Choose another --variant, such as bcl-radial or ncl."
        )

    # Names in place of paths, since a card travels to other machines.
    named = {"from": parent.name_in_commands, **options.as_flags(parent.env.id), **flags}
    named |= machine.model_dump(include={"precision"}, exclude_defaults=True)
    named |= {"loss": loss.flag} if "loss" in flags else {}
    named |= {"threat": threat.flag} if "threat" in flags else {}
    command = command_line(["curriculum", *([Path(reference).name] if reference else [])], named | {"out": folder.name})
    name = reference.lower() if reference and reference.lower() in bundled_recipes() else None
    chosen = {"loss", "threat", *flags} | ({"by_loss", *recipe.model_fields_set} if reference and not name else set())
    if stored:
        recipe = Recipe.parse(
            resumed(stored["recipe"], recipe.plain(), {*chosen, *stored["chosen"]}), CURRICULUM_MANIFEST
        )
    stages = stages_of(recipe)
    seeds = stored.get("seeds") or distinct_starts(parent.env, recipe.score.episodes)
    defaults = stored.get("defaults") or _phase_defaults(
        agent, parent, stages, stored.get("presets", PRESETS), recipe.threat
    )
    methods = _methods(recipe, parent, threat_of(recipe, threat.user_threat))
    plan = CurriculumPlan(
        recipe, parent, agent, stages, methods, loss.user_defence, threat.user_threat, folder, command, machine, device,
        tuple(seeds), defaults, name, chosen,
    )  # fmt: skip
    for name in {*recipe.by_loss, *defaults}:  # so that a misspelt key is refused now, not hours later
        refuse_misfit(plan.threat, plan.typical_settings(name), parent.env)
    return plan


def _phase_defaults(
    agent: str, parent: Model, stages: list[Stage], presets: Mapping[str, Any], threat: str
) -> dict[str, Values]:
    found = {
        stage.loss: default_settings(agent, parent.env, stage.loss, parent.history, presets, threat) for stage in stages
    }
    return {
        loss: values | ({"steps": _DISTILLATION_STEPS} if dedicated_learner(loss) else {})
        for loss, values in found.items()
    }


def _default_values(name: str, flags: Values) -> Values:
    """The bundled recipe for the parent's game and agent. One that distils serves only if nothing else is asked."""
    values: Values = recipe_values(name) if name in bundled_recipes() else {}
    distils = "distill" in values.get("variant", "")
    wants_another = "distill" not in str(flags["variant"]) if "variant" in flags else "eps" in flags
    if distils and wants_another:
        return {} if "eps" in flags else {"eps": values["grid"][-1]}
    return values


def _methods(recipe: Recipe, parent: Model, threat: NamedThreat) -> list[Method]:
    names = [name for name in recipe.score.attacks if name != GREEDY_WORST_CASE]
    if not isinstance(threat.threat, Norm):  # which leaves pgd, the default, nothing to do
        names = ["standard" if name == "pgd" else name for name in names]
    methods = attack_methods(parent.env, names, threat)
    if GREEDY_WORST_CASE in recipe.score.attacks:
        if not (threat.threat.has_bounds and isinstance(threat.threat, Norm)):
            raise UsageError(
                f"Bounds do not cover the threat {threat.label}. Remove {GREEDY_WORST_CASE} from score.attacks."
            )
        methods.append(UnderBounds(GREEDY_WORST_CASE, "interval", worst=True, threat=threat.threat))
    if not methods:
        raise UsageError("score.attacks names no attack. Add one, such as pgd.")
    for method in methods:
        with repeatable():
            method.check(Job(parent, method, (recipe.target,), (0,), 1, torch.device("cpu")))
    return methods
