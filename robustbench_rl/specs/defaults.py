"""Resolving a training run's settings: the user's choices on top of the presets for its learner, game and parent."""

from collections.abc import Collection, Sequence
from itertools import product
from typing import Any

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import family, game
from robustbench_rl.envs.registry import EnvInfo, describe
from robustbench_rl.eps import parse_eps
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.specs.cards import Training
from robustbench_rl.specs.catalogue import (
    LINF,
    NO_DEFENCE,
    THREATS,
    adds_to_standard_loss,
    dedicated_learner,
    known_defence,
)
from robustbench_rl.specs.learners import AGENTS, LEARNER_SETTINGS, learner_name
from robustbench_rl.specs.presets import PRESETS, Values
from robustbench_rl.specs.threats import known_threat
from robustbench_rl.specs.training import Settings

_STARTS_FROM = {"iqn": "dqn", "rnd-ppo": "ppo"}  # their presets add to another's, save those that are "only" for it
_USUAL_RISE = 10  # a phase under another threat is as long as one in which L-infinity's eps rises by this much


def default_settings(
    agent: str,
    env: EnvSpec,
    robust: str,
    history: Sequence[Training] | None,
    presets: Values = PRESETS,
    threat: str = LINF,
) -> dict[str, Any]:
    """A value for every setting, and the rules for a phase's length. `history` is the parent's, if there is one."""
    learner, info = learner_name(agent, robust), describe(env)
    fields = LEARNER_SETTINGS[learner].model_fields
    learners = ["any", _STARTS_FROM.get(learner, learner), learner, f"only {learner}"]
    kind = family(env.id)
    games = ["any", kind, f"{kind} {info.action_space.name}", game(env.id), robust, f"{kind} {robust}"]
    games.append(f"{kind} {info.action_space.name} {robust}")
    if threat in THREATS and threat != LINF:
        names = ["in play", threat] if THREATS[threat].in_play else [threat]
        games += [
            f"{prefix}{name}" for name in names for prefix in ("", f"{kind} ", f"{kind} {info.action_space.name} ")
        ]
    values = {name: field.default for name, field in fields.items()}
    for name in ("any", learner):
        values |= presets.get("settings", {}).get(name, {})
    has_parent = history is not None
    sections = ["new", "from_parent", "phase"][: 1 + has_parent + (has_parent and adds_to_standard_loss(robust))]
    for section in [*sections, "defences", "threats"]:
        for name, key in product(learners, games):
            values |= presets.get(section, {}).get(name, {}).get(key, {})
    if len(info.obs_shape) != 3:
        values["network"] = "mlp"
    if any(entry.settings["gap_scale"] > 1 for entry in history or ()):  # its gaps have been widened already
        values["gap_scale"] = 1
    inherited = _inherited(fields.keys() & values.pop("inherit", ()), history or ())
    return values | inherited | {"robust": robust}


def _inherited(keys: Collection[str], history: Sequence[Training]) -> dict[str, Any]:
    last = next((entry for entry in reversed(history) if not dedicated_learner(entry.settings["robust"])), None)
    if last is None:
        return {}
    values = {key: last.settings.get(key) for key in keys}
    if (weight := values.pop("intrinsic_weight", None)) is not None and last.settings.keys() & {"rnd_lr", "intrinsic"}:
        values["intrinsic_weight"] = weight * (1 - last.settings["intrinsic_decay"]) ** last.steps
    return values


def resolve_settings(
    agent: str, env: EnvSpec, chosen: Values, history: Sequence[Training] | None, defaults: Values | None = None
) -> Settings:
    """The user's `chosen` values on top of today's defaults, or on top of `defaults` if those are given."""
    robust = known_defence(str(chosen.get("robust", NO_DEFENCE)))
    learner = learner_name(agent, robust)
    _refuse_misfits(learner, describe(env), chosen, has_parent=history is not None)
    threat = known_threat(str(chosen.get("threat", LINF)))
    values = dict(defaults or default_settings(agent, env, robust, history, threat=threat))
    rise = parse_eps(chosen.get("eps", 0)) - parse_eps(chosen.get("eps_start", 0))
    rise = rise if threat == LINF else _USUAL_RISE
    values["steps"] += round(values.pop("steps_per_eps", 0) * max(rise, 0))
    if spacing := values.pop("steps_per_guard_episode", None):
        values["guard_episodes"] = min(max(values["steps"] // spacing, 5), 30)
    if chosen.keys() & {"ramp", "ramp_start", "ramp_end", "ramp_foldings"}:
        values["pace"] = False
    settings = LEARNER_SETTINGS[learner].parse(values | dict(chosen) | {"robust": robust}, "Training settings")
    if history is None and (settings.anchor or settings.guard or settings.start_share):
        raise UsageError("The anchor, the guard and --start-share need a parent. Name one with --from.")
    return settings


def _refuse_misfits(learner: str, env: EnvInfo, chosen: Values, has_parent: bool) -> None:
    kind, space = LEARNER_SETTINGS[learner], env.action_space
    if space.name not in kind.SPACES:
        raise UnsupportedError(f"{env.spec.id} has {space.name} actions, and {learner} needs discrete ones. Use ppo.")
    if chosen.get("eval_explore") and not space.choices:
        raise UnsupportedError("--eval-explore needs discrete actions. Leave it out.")
    for key in chosen.keys() - kind.model_fields.keys():
        if owners := [name for name, other in LEARNER_SETTINGS.items() if key in other.model_fields]:
            raise UsageError(f"{key} is a setting of {' and '.join(owners)}, not of {learner}. Leave it out.")
    if learner not in AGENTS and not has_parent:
        raise UsageError("Distillation needs a teacher. Name one with --from.")
    if has_parent and (fixed := sorted(chosen.keys() & set(kind.SHAPE))):
        raise UsageError(f"A parent brings its own network, so {fixed[0]} cannot be chosen. Leave it out.")
