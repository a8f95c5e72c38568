"""From a recipe and flags, or the API's arguments, to a plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from robustbench_rl.command_lines import command_line
from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.curriculum.recipe import RECIPE_FORMAT, CurriculumMachine, Recipe, bundled_recipes, recipe_values
from robustbench_rl.curriculum.run import MANIFEST
from robustbench_rl.curriculum.variants import stages_of
from robustbench_rl.devices import choose_device, repeatable
from robustbench_rl.envs.names import game
from robustbench_rl.eps import parse_grid
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.jobs import Job, Method
from robustbench_rl.evaluation.selection import attack_methods
from robustbench_rl.evaluation.under_bounds import UnderBounds
from robustbench_rl.files import read_json
from robustbench_rl.leaderboard.columns import GREEDY_WORST_CASE
from robustbench_rl.schema import take
from robustbench_rl.training.curves import require_tensorboard
from robustbench_rl.training.defences.own import resolve_defence
from robustbench_rl.training.defences.registry import DEFENCES, adds_to_standard_loss
from robustbench_rl.training.parents import agent_for, parent_network
from robustbench_rl.user_code import each_file_run_once
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.options import LoadOptions

Values = dict[str, Any]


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
    asked = flags.get("agent") or values.get("agent")
    agent = agent_for(parent, asked and str(asked))
    parent_network(parent, agent)

    if not reference:
        values = _default_values(f"{game(parent.env.id)}-{agent}", flags)
    typed = flags.get("eps", values.get("eps", values.get("grid")))
    if typed is not None:
        parse_grid(typed if isinstance(typed, list) else [typed], parent.env.eps_unit)
    values |= {"format": RECIPE_FORMAT}
    if out:
        values = _as_stored(Path(out), values, is_ours=not reference or reference.lower() in bundled_recipes())
    if named_robust := "robust" in flags:
        flags["loss"] = flags.pop("robust")
    loss = resolve_defence(flags.get("loss", values.get("loss", "at")))
    recipe = Recipe.with_flags(
        values, flags | {"loss": loss.setting}, f"Recipe {reference}" if reference else "Curriculum"
    )
    if named_robust and not loss.own and recipe.variant != "ncl":
        raise UsageError(
            f"{recipe.variant} chooses its own losses. Choose another --variant, such as bcl-radial or ncl."
        )

    # Names in place of paths, since a card travels to other machines.
    named = {"from": parent.name_in_commands, **options.as_flags(parent.env.id), **flags}
    named |= {"loss": loss.flag} if "loss" in flags else {}
    folder = Path(out or "")
    command = command_line(["curriculum", *([Path(reference).name] if reference else [])], named | {"out": folder.name})
    plan = CurriculumPlan(
        recipe, parent, agent, stages_of(recipe), _methods(recipe, parent), loss.own, folder, command, machine, device
    )
    for name in DEFENCES:  # so that a misspelt key is refused now, not hours later
        if getattr(recipe, name, None) or adds_to_standard_loss(name) or any(s.loss == name for s in plan.stages):
            plan.typical_settings(name)
    return plan


def _default_values(name: str, flags: Values) -> Values:
    """The bundled recipe for the parent's game and agent. One that distils serves only if nothing else is asked."""
    values: Values = recipe_values(name) if name in bundled_recipes() else {}
    distils = "distill" in values.get("variant", "")
    wants_another = "distill" not in str(flags["variant"]) if "variant" in flags else "eps" in flags
    if distils and wants_another:
        return {} if "eps" in flags else {"eps": values["grid"][-1]}
    return values


def _as_stored(folder: Path, values: Values, is_ours: bool) -> Values:
    """A folder in an older format keeps that format's defaults. Our own recipes have changed, so it keeps its own."""
    stored = read_json(folder / MANIFEST, RECIPE_FORMAT)
    if stored is None or stored["format"] == RECIPE_FORMAT:
        return values
    if not is_ours:
        return {"increment": 1} | values | {"format": stored["format"]}
    return {key: value for key, value in stored.items() if key not in ("parent", "env", "fingerprints")}


def _methods(recipe: Recipe, parent: Model) -> list[Method]:
    names = [name for name in recipe.score.attacks if name != GREEDY_WORST_CASE]
    methods = attack_methods(parent.env, names)
    if GREEDY_WORST_CASE in recipe.score.attacks:
        methods.append(UnderBounds(GREEDY_WORST_CASE, "interval", worst=True))
    if not methods:
        raise UsageError("score.attacks names no attack. Add one, such as pgd.")
    for method in methods:
        with repeatable():
            method.check(Job(parent, method, (recipe.target,), (0,), 1, torch.device("cpu")))
    return methods
