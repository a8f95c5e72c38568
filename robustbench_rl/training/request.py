"""From a recipe and flags, or the API's arguments, to a run that is ready to start."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from robustbench_rl.devices import choose_device
from robustbench_rl.envs.base import EnvSpec, Preprocessing
from robustbench_rl.envs.names import BCL_ATARI_GAMES, family, game
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.learning.normalising import wants_normaliser
from robustbench_rl.schema import take
from robustbench_rl.specs.catalogue import LINF, adds_to_standard_loss
from robustbench_rl.specs.command_lines import command_line
from robustbench_rl.specs.defaults import resolve_settings
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.specs.presets import ATARI_FRAMES
from robustbench_rl.specs.stored import read_json, read_recipe
from robustbench_rl.specs.threats import parse_sizes
from robustbench_rl.specs.training import TrainingMachine, training_recipes
from robustbench_rl.training.defences.user import resolve_defence
from robustbench_rl.training.hardening.verdict import Baselines, warn_if_undefended, warn_of_blind_parent
from robustbench_rl.training.loop import require_tensorboard
from robustbench_rl.training.manifest import MANIFEST, as_stored
from robustbench_rl.training.parents import agent_for, with_older_frames
from robustbench_rl.training.run import TrainingRun
from robustbench_rl.training.threats import refuse_misfit, resolve_for_training
from robustbench_rl.user_code.imports import each_file_run_once
from robustbench_rl.zoo.environments import env_id_of, new_env
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model, refuse_to_smooth
from robustbench_rl.zoo.shared_box import for_a_new_network, parent_in_shared_box

log = logging.getLogger(__name__)

_NOT_SETTINGS = {"agent": str, "from": str, "out": Path}


@each_file_run_once()
def prepare_run(arguments: Mapping[str, Any], dry_run: bool = False) -> TrainingRun:
    """`arguments` are the flags of `train`, with underscores. Warns of a parent that will not do."""
    run, chosen = checked_run(arguments, dry_run)
    if run.parent is None or (run.settings.robust == "none" and run.parent.agent != "own"):
        return run
    return _with_parent_judged(run, run.parent, chosen)


def checked_run(arguments: Mapping[str, Any], dry_run: bool) -> tuple[TrainingRun, dict[str, Any]]:
    """The run before its parent has played, and the training settings among the arguments."""
    chosen, recipe = dict(arguments), arguments.get("recipe")
    if chosen.pop("recipe", None):
        values = read_recipe(str(recipe), training_recipes())
        values.pop("description", None)
        chosen = values | {key: kind(str(values[key])) for key, kind in _NOT_SETTINGS.items() if key in values} | chosen
    if "out" not in chosen and not dry_run:
        raise UsageError("Say where to keep the run with --out DIR.")
    out, source, asked = Path(chosen.pop("out", "")), chosen.pop("from", None), chosen.pop("agent", None)
    options = LoadOptions.parse(take(chosen, LoadOptions), "Settings")
    machine = TrainingMachine.parse(take(chosen, TrainingMachine), "Settings")
    if machine.tensorboard:
        require_tensorboard()
    device = choose_device(machine.device)
    parent = None if source is None else load(source, options)
    if (added_frames := chosen.pop("add_frames", None)) is not None:
        parent = with_older_frames(parent, added_frames)
    agent = agent_for(parent, asked)
    robust, robust_flag, defence = resolve_defence(chosen.get("robust", "none"))
    stored_env = (read_json("train", out / MANIFEST) or {}).get("env", {})
    if parent and robust != "none":
        parent = parent_in_shared_box(parent, options, stored_env)
    env = parent.env if parent else _env_for_new_network(options, agent, stored_env)
    if parent is None and robust != "none" and wants_normaliser(env):
        env = for_a_new_network(env, options, stored_env)
    threat = resolve_for_training(chosen.get("threat", LINF))
    chosen |= {"threat": threat.setting} if "threat" in chosen else {}
    if "eps" in chosen:
        parse_sizes([chosen["eps"]], threat.setting, env.eps_unit)
    settings = as_stored(
        out, resolve_settings(agent, env, chosen | {"robust": robust}, parent.history if parent else None), chosen
    )

    # Names in place of paths, since a card travels to other machines.
    named: dict[str, Any] = {"agent": agent, "env": env.id, "from": parent and parent.name_in_commands}
    named["add_frames"] = added_frames
    named |= options.as_flags(env.id) | {"env": env.id} | chosen
    named |= machine.model_dump(include={"threads", "precision"}, exclude_defaults=True) | {"out": out.name}
    if defence:
        named["robust"] = robust_flag
    if threat.user_threat:
        named["threat"] = threat.flag
    if settings.smooth:
        refuse_to_smooth(env)
    run = TrainingRun(
        agent, env, settings, parent, out, command_line(["train"], named), device, machine.threads,
        precision=machine.precision, defence=defence, tensorboard=machine.tensorboard,
        chosen=tuple(chosen), final_attack=machine.final_attack, user_threat=threat.user_threat,
    )  # fmt: skip
    refuse_misfit(run.threat, settings, env)
    return run, chosen


def _env_for_new_network(options: LoadOptions, agent: str, stored: Mapping[str, Any]) -> EnvSpec:
    if given := [key for key in ("inputs", "weights", "normaliser") if getattr(options, key)]:
        raise UsageError(f"--{given[0]} is for a network of your own. Name one with --from, or leave it out.")
    if (
        options.eps_unit in (None, "std", "shared")
        and options.obs_low is None
        and (raw := _box_game_on_vectors(options))
    ):
        return raw  # a running normaliser goes before the network
    if options.eps_unit == "shared":
        raise UsageError("A new network has eps in deviations only with box actions on vectors. Leave out --eps-unit.")
    env = new_env(options, stored.get("preprocessing") or _atari_preprocessing(options), "The command")
    if env.preprocessing and not (options.preprocessing or options.frames):
        frames = stored.get("frames") if stored else ATARI_FRAMES.get(agent)
        return describe(env.model_copy(update={"frames": frames})).spec
    if stored and env.channels and not (options.channels or "channels" in stored):  # it read images as bytes
        return describe(env.model_copy(update={"channels": None, "low": None, "high": None})).spec
    return env


def _atari_preprocessing(options: LoadOptions) -> Preprocessing:
    """BCL's crop suits its own games. In others it cuts off what matters, such as Breakout's paddle."""
    return "bcl" if game(env_id_of(options) or "Catch") in map(str.lower, BCL_ATARI_GAMES) else "sb3"


def _box_game_on_vectors(options: LoadOptions) -> EnvSpec | None:
    if family(env_id_of(options) or "Catch") != "gymnasium":
        return None
    with suppress(UsageError):  # which the usual reading of the options will meet too, or not at all
        env = new_env(options.model_copy(update={"inputs": "raw", "eps_unit": "raw"}), "bcl", "The command")
        if not describe(env).action_space.choices and wants_normaliser(env):
            return env
    return None


def _with_parent_judged(run: TrainingRun, parent: Model, chosen: Mapping[str, Any]) -> TrainingRun:
    run.network()  # a parent that cannot be trained is refused before it plays
    settings, baselines = run.settings, Baselines.measure(parent, run.settings, run.device)
    if settings.robust == "none":
        if baselines.parent_has_skill:
            return run
        log.info(f"{parent.name} does not beat blind play, so it is trained with the defaults for a new network.")
        for_new_network = resolve_settings(run.agent, run.env, chosen, None)
        return replace(run, settings=as_stored(run.folder, for_new_network, chosen), untrained=True)
    if not baselines.parent_has_skill:
        warn_of_blind_parent(parent.name, fmean(baselines.parent), fmean(baselines.blind))
    elif settings.eps_start and settings.threat == LINF and adds_to_standard_loss(settings.robust):
        warn_if_undefended(parent, f"Starting at eps {settings.eps_start:g}", run.device)
    return replace(run, baselines=baselines)
