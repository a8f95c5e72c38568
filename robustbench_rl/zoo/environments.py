"""The game that a model plays: from the options, or its own in the variant that they ask for."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from robustbench_rl.envs.base import EnvSpec, Preprocessing
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.names import OLD_ROBOTS, canonical, family, game
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UnboundedError, UsageError
from robustbench_rl.specs.loading import LoadOptions

log = logging.getLogger(__name__)

FULL_ACTION_SET = 18
_BEYOND_PREPROCESSING = (
    "actions", "unclipped_actions", "score", "masks", "time_feature", "contact_forces", "eps_unit", "eps_scale",
)  # fmt: skip


def env_id_of(options: LoadOptions) -> str | None:
    if callable(options.env):
        from robustbench_rl.envs.gym_sources import name_of

        return name_of(options.env)
    return canonical(options.env) if options.env else None


def with_source(spec: EnvSpec, options: LoadOptions) -> EnvSpec:
    """A Gymnasium game is looked at anew, since its code may have changed."""
    if family(spec.id) != "gymnasium":
        return spec
    from robustbench_rl.envs.gym_sources import find_source

    live = options.env if callable(options.env) else None
    if spec.source and not options.env:
        live = spec.source.make
    return spec.model_copy(update={"source": find_source(spec.id, live)})


def new_env(
    options: LoadOptions, atari_default: Preprocessing | None, who: str, normaliser: Normaliser | None = None
) -> EnvSpec:
    """The game that the options describe, for a network that is yet to be trained on it."""
    return next(possible_envs(options, atari_default, who, normaliser, is_trained=False))


def named_game(options: LoadOptions, who: str) -> EnvSpec:
    """The game that the options name, with only its id and its source filled in."""
    if not (env_id := env_id_of(options)):
        raise UsageError(f"{who} does not say which game it plays. Name one with --env.")
    return with_source(EnvSpec(id=env_id), options)


def possible_envs(
    options: LoadOptions,
    atari_default: Preprocessing | None,
    who: str,
    normaliser: Normaliser | None = None,
    known: EnvSpec | None = None,
    is_trained: bool = True,
) -> Iterator[EnvSpec]:
    """The usual reading of the options first. Then the other layouts of an image, for a policy that fails on it.

    `known` is the named game, with whatever the agent's file adds to it.
    """
    known = known or named_game(options, who)
    env_id = known.id
    if options.eps_unit == "std" and normaliser is None:
        raise UsageError(f"--eps-unit std needs the agent's normaliser, and {who} has none. Name it with --normaliser.")
    asked = EnvSpec(
        id=env_id,
        preprocessing=options.preprocessing or (atari_default if family(env_id) == "atari" else None),
        frames=options.frames,
        low=options.obs_low,
        high=options.obs_high,
        channels=options.channels,
        inputs="raw" if options.inputs == "raw" or normaliser else None,
        normaliser=normaliser,
        eps_unit=_unit_at_loading(options, normaliser),
        score=options.score,
        masks=True if options.masks else known.masks,
        time_feature=known.time_feature,
        contact_forces=False if options.contact_forces is False else known.contact_forces,
        source=known.source,
    )
    if asked.contact_forces is False and not (known.source and known.source.is_old_ant):
        raise UsageError(f"--no-contact-forces is for Ant-v2 and Ant-v3, not for {env_id}. Leave it out.")
    if normaliser and asked.source and not (options.eps_unit or options.obs_low) and _is_unbounded(asked):
        log.info(f"{env_id} has no range to measure eps by, so it is in standard deviations.")
        asked = asked.model_copy(update={"eps_unit": "std"})
    for channels in [options.channels] if options.channels or not asked.source else _layouts(asked, is_trained):
        yield describe(asked.model_copy(update={"channels": channels})).spec


def _unit_at_loading(options: LoadOptions, normaliser: Normaliser | None) -> Any:
    """The shared deviations depend on a command's other models, so `shared_box` brings them later."""
    if options.eps_unit == "shared":
        return "std" if normaliser else "raw"
    return None if options.eps_unit == "255" else options.eps_unit


def _is_unbounded(spec: EnvSpec) -> bool:
    try:
        describe(spec)
    except UnboundedError:
        return True
    return False


def _layouts(spec: EnvSpec, is_trained: bool) -> list[Any]:
    """Values for `channels`. None stands for bytes from 0 to 255 with the shorter end as channels, or for a vector."""
    assert spec.source
    space = spec.source.observation_space
    shape = list(space.shape or ())
    if type(space).__name__ != "Box" or len(shape) not in (2, 3):
        return [None]
    usual, other = ("last", "first") if len(shape) == 2 or shape[2] <= shape[0] else ("first", "last")
    others = [other] * (len(shape) == 3)
    if space.dtype != np.uint8:
        return [None, usual, *others]
    square = "last" if shape[0] == shape[1] else "first" if shape[-1] == shape[1] else usual
    if others and spec.inputs is None and (square != usual or shape[0] == shape[2]):
        doubt = f"{spec.id} shows images of shape {space.shape}, whose channel axis is in doubt."
        if is_trained:  # it would play on either reading, and badly on the wrong one
            raise UsageError(f"{doubt} Settle it with --channels first or --channels last.")
        log.warning(f"{doubt} Settle it with --channels.")
    in_bytes = (space.low == 0).all() and (space.high == 255).all()
    return [None if in_bytes else usual, *others]


def with_actions(spec: EnvSpec, actions: int, name: str) -> EnvSpec:
    """An Atari game with every joystick action, or with all that it uses, if the model has that many."""
    if family(spec.id) != "atari" or actions == describe(spec).actions:
        return spec
    with closing(make_env(spec)) as env:
        if actions not in (FULL_ACTION_SET, len(env.action_names)):
            return spec
    log.warning(
        f"{name} has {actions} actions, so {spec.id} is played with that many. Check that it is the right game."
    )
    return describe(spec.model_copy(update={"actions": actions})).spec


def warn_of_other_physics(name: str, trained_on: str, played_on: str) -> None:
    if game(trained_on) == game(played_on) and (trained_on in OLD_ROBOTS) != (played_on in OLD_ROBOTS):
        log.warning(
            f"{name} was trained on {trained_on}, and {played_on} has other masses. Its returns there can be far "
            "from those on its own physics, clean and attacked."
        )


def refuse_other_physics(name: str, trained_on: str, factory: EnvSpec) -> None:
    """The rows of a factory's game do not show which physics they are for, as those of an id do."""
    if trained_on in OLD_ROBOTS and not (factory.source and factory.source.has_old_physics):
        raise UsageError(
            f"{name} was trained on {trained_on}, and {factory.id} makes a robot with other masses. "
            f"Have it call gymnasium.make('{trained_on}'), which works here."
        )


def requested_variant(name: str, own: EnvSpec, options: LoadOptions) -> EnvSpec:
    """The model's own game, in the variant that the user asks for: with sticky actions, say, or another unit of eps."""
    env_id = env_id_of(options) or own.id
    variant = with_source(own.model_copy(update={"id": canonical(env_id) if not options.env else env_id}), options)
    # A factory may wrap the model's game, and its name does not tell.
    if game(env_id) != game(own.id) and not (variant.is_factory and family(own.id) == "gymnasium"):
        raise UsageError(f"{name} was trained on {own.id}, not on {env_id}. Leave out --env, or pass that game.")
    warn_of_other_physics(name, own.id, env_id)
    if variant.is_factory:
        refuse_other_physics(name, own.id, variant)
    if options.masks not in (None, bool(own.masks)) or options.contact_forces not in (None, own.contact_forces is None):
        raise UsageError(f"{name} brings its own way to play. Leave out --masks and --contact-forces.")
    variant = variant.model_copy(update={"score": options.score or own.score})
    spec = describe(variant).spec
    if options.preprocessing or options.frames or options.obs_low or options.obs_high or options.channels:
        same = options.model_copy(update={"env": options.env or env_id, "inputs": own.inputs, "eps_unit": own.eps_unit})
        asked = new_env(same, own.preprocessing, name, own.normaliser)
        no_options = dict.fromkeys(_BEYOND_PREPROCESSING)
        if asked.plain() | no_options != spec.plain() | no_options:
            raise UsageError(f"{name} has its own preprocessing. Leave out the options that set it.")
    if options.inputs not in (None, own.inputs or "unit"):
        raise UsageError(f"{name} brings its own range of inputs. Leave out --inputs.")
    if options.eps_unit in (None, spec.eps_unit):
        return spec
    if options.eps_unit == "std" and spec.normaliser is None:
        raise UsageError(f"--eps-unit std needs the agent's normaliser, and {name} has none.")
    unit = {"eps_unit": _unit_at_loading(options, spec.normaliser), "eps_scale": None}
    return describe(spec.model_copy(update=unit)).spec
