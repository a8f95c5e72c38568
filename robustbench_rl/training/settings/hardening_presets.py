"""The defaults of a robust phase that starts from a parent. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from robustbench_rl.eps import parse_eps
from robustbench_rl.training.defences.registry import own_learner
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.zoo.cards import Training

Values = Mapping[str, Any]

_SHARED = {
    "anchor": 1.0, "pace": True, "guard": True, "warm_up": 0.04, "lr_hold": 0.7, "lr_end": 0.02, "lr": 5e-4,
    "batch_size": 64, "clip_box": False, "inner_attack": "pgd", "inner_steps": 3, "inner_loss": "action",
    "ramp": "quartic", "ramp_start": 0.25, "ramp_end": 0.7,
}  # fmt: skip
_QUICK_GAME = {"guard_checks": 10}

# Keyed by learner, then "any", a family or "box", and that with a loss. Later matches win. A phase takes `steps`, and
# `steps_per_eps` for each unit that eps has to rise.
_BY_GAME: Mapping[str, Mapping[str, Values]] = {
    "dqn": {
        "any": {"steps": 50_000, "steps_per_eps": 10_000, "learning_starts": 16_000, "train_every": 8}
        | {"robust_share": 0.5, "explore_start": 0.01, "explore_end": 0.01},
        "atari": {"steps": 100_000, "robust_share": 0.25, "envs": 8, "n_step": 3, "prioritise": 0, "double": True}
        | {"target_every": 2_000, "explore_zeta": 0, "explore_steps": 60_000},
        "atari at": {"kappa": 0.5},
        "atari radial": {"robust_share": 0.125, "guard_checks": 3},
        # An attacker leads the agent to states that good play never meets, so Catch explores.
        "catch": {**_QUICK_GAME, "steps": 2_000, "steps_per_eps": 200, "learning_starts": 1_000, "train_every": 4}
        | {"lr": 2e-3, "explore_start": 0.5, "explore_end": 0.5, "n_step": 1, "robust_share": 1, "kappa": 0.5},
        "gymnasium": {**_QUICK_GAME, "steps": 20_000, "steps_per_eps": 2_000, "learning_starts": 4_000},
    },
    "ppo": {
        "any": {"steps": 50_000, "steps_per_eps": 12_000, "envs": 16, "rollout_steps": 64, "epochs": 4, "clip": 0.1}
        | {"robust_share": 0.5, "max_regret": 0.25},
        "catch": {**_QUICK_GAME, "steps": 6_000, "steps_per_eps": 600, "envs": 32, "rollout_steps": 11, "epochs": 3}
        | {"lr": 2e-3, "entropy_weight": 0.1, "robust_share": 1},
        "gymnasium": {**_QUICK_GAME, "steps": 20_000, "steps_per_eps": 2_000},
        # A robust policy needs a new gait, however small eps is, so nothing holds it to its parent's.
        "box": {"steps": 1_500_000, "steps_per_eps": 0, "envs": 32, "rollout_steps": 128, "batch_size": 512}
        | {"epochs": 6, "clip": 0.2, "lr_hold": 0.5, "kappa": 0.8, "robust_share": 1, "anchor": 0, "pace": False}
        | {"ramp": "linear", "ramp_start": 0.0, "ramp_end": 0.5, "guard_episodes": 10},
        "procgen": {"steps": 100_000, "steps_per_eps": 20_000, "envs": 64, "rollout_steps": 32, "epochs": 1}
        | {"batch_size": 32, "lr": 3e-4, "robust_share": 1, "reward_gamma": 0.99, "guard_episodes": 32},
    },
    # One head gives both a state's value and the small gaps between its actions, which the noise of training drowns.
    # Its standard loss is a sum over quantiles, so it needs less weight.
    "iqn": {
        "atari": {"gap_scale": 4.0, "anchor": 2.0, "kappa": 0.1, "lr": 4e-4, "lr_hold": 0.4}
        | {"guard_checks": 3, "robust_share": 0.5},
        "atari radial": {"robust_share": 0.25, "anchor": 12.0},  # bounds cost a network more skill than attacks do
    },
}
_STEPS_FOR_EACH_GUARD_EPISODE = 12_000  # on Atari, where one costs as much as a few hundred steps of training

# These give the parent's values their meaning, so a phase keeps them.
_INHERITED = ("gamma", "gae_lambda", "rewards", "reward_gamma", "shaping", "terminal_on_life_loss")


def hardening_defaults(
    learners: Sequence[str], kind: type[Settings], family: str, history: Sequence[Training], chosen: Values
) -> dict[str, Any]:
    """`learners` are the one to be trained, after any whose presets it adds to."""
    values: dict[str, Any] = dict(_SHARED)
    for learner in learners:
        for key in ("any", family, f"{family} {chosen.get('robust')}"):
            values |= _BY_GAME.get(learner, {}).get(key, {})
    rise = parse_eps(chosen.get("eps", 0)) - parse_eps(chosen.get("eps_start", 0))
    values["steps"] += round(values.pop("steps_per_eps") * max(rise, 0))
    if family == "atari":
        values["guard_episodes"] = min(max(values["steps"] // _STEPS_FOR_EACH_GUARD_EPISODE, 5), 30)
    if any(entry.settings.get("gap_scale") for entry in history):  # its gaps have been widened already
        values.pop("gap_scale", None)
    if chosen.keys() & {"ramp", "ramp_start", "ramp_end", "ramp_foldings"}:
        values["pace"] = False
    return values | _inherited(kind, history)


def _inherited(kind: type[Settings], history: Sequence[Training]) -> dict[str, Any]:
    last = next((entry for entry in reversed(history) if not own_learner(entry.settings.get("robust"))), None)
    if last is None:
        return {}
    fields = kind.model_fields
    values = {key: last.settings.get(key, fields[key].default) for key in _INHERITED if key in fields}
    if "intrinsic_weight" in last.settings and "intrinsic_weight" in fields:  # go on from where it had decayed to
        decay = (1 - last.settings.get("intrinsic_decay", 0)) ** last.steps
        values["intrinsic_weight"] = last.settings["intrinsic_weight"] * decay
    return values
