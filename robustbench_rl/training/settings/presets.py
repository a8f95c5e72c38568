"""Settings that work on a laptop, for each learner and kind of game. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from robustbench_rl.envs.action_space import Box
from robustbench_rl.envs.names import family, game
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.architecture import NATURE_CONVS
from robustbench_rl.training.defences.registry import adds_to_standard_loss, known_defence, own_learner
from robustbench_rl.training.settings.hardening_presets import hardening_defaults
from robustbench_rl.training.settings.learners import LEARNER_SETTINGS, learner_name
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.zoo.cards import Training

Values = Mapping[str, Any]

NETWORKS: Mapping[str, Values] = {
    "tiny": {"convs": ((16, 4, 2), (16, 3, 2)), "hidden": (64,)},
    "narrow": {"convs": ((16, 8, 4), (16, 4, 2)), "hidden": (64,)},
    "small": {"convs": ((16, 8, 4), (32, 4, 2)), "hidden": (128,)},
    "nature": {"convs": NATURE_CONVS, "hidden": (512,)},
    "impala": {"impala": (16, 32, 32), "hidden": (256,)},
    "vae": {"convs": ((32, 4, 2), (64, 4, 2), (128, 4, 2), (256, 4, 2))},
    "mlp": {"hidden": (128, 128)},
    "gated": {"inputs": "gated", "hidden": (96, 128)},
}

_QUICK_REPLAY = {"buffer_size": 20_000, "learning_starts": 1_000, "explore_steps": 10_000, "lr": 1e-3}

# Keyed by learner, then "any", a family or "box" for box actions, or a game. Later matches win.
_BY_GAME: Mapping[str, Mapping[str, Values]] = {
    "dqn": {
        "catch": {**_QUICK_REPLAY, "network": "tiny", "steps": 25_000, "target_every": 400, "gamma": 0.9},
        "gymnasium": {**_QUICK_REPLAY, "steps": 100_000, "target_every": 500},
        "procgen": {"network": "impala"},
        "atari": {"steps": 240_000, "envs": 16, "train_every": 8, "lr": 5e-4, "lr_end": 0.05, "learning_starts": 3_000}
        | {"n_step": 5, "prioritise": 0.5, "double": False, "target_every": 1_000, "rewards": "sqrt"}
        | {"terminal_on_life_loss": True, "explore_zeta": 1.5, "explore_steps": 40_000, "explore_end": 0.02},
    },
    "ppo": {
        "any": {"lr": 5e-4, "adam_eps": 1e-5, "max_grad_norm": 0.5, "batch_size": 256, "kappa": 0.5}
        | {"ramp": "exponential", "ramp_start": 0.1, "ramp_end": 0.8},
        "catch": {"network": "tiny", "steps": 150_000, "envs": 32, "rollout_steps": 22, "batch_size": 176}
        | {"lr": 2e-3, "gamma": 0.9},
        "gymnasium": {"steps": 150_000, "lr": 1e-3},
        "box": {"steps": 1_000_000, "envs": 16, "batch_size": 128, "epochs": 10, "entropy_weight": 0, "lr_end": 0.02},
        "pushblock": {
            "network": "narrow",
            "steps": 200_000,
            "envs": 32,
            "rollout_steps": 64,
            "lr": 1e-3,
            "gamma": 0.97,
        },
        "atari": {"steps": 3_000_000, "envs": 16, "rewards": "clip"},
        "procgen": {"network": "impala", "steps": 25_000_000, "envs": 64, "rollout_steps": 256}
        | {"batch_size": 512, "gamma": 0.999, "lr_end": 1.0},
    },
    "iqn": {
        "any": {"train_quantiles": 16},
    },
    "rnd-ppo": {
        "catch": {"rnd_encoder": "pathak", "rnd_share": 0.25, "intrinsic_weight": 0.02, "intrinsic_decay": 2e-5},
        "atari": {"rnd_share": 0.25, "intrinsic_weight": 0.01, "intrinsic_decay": 2e-6},
        "pushblock": {"rnd_share": 0.25, "intrinsic_weight": 0.05, "intrinsic_decay": 5e-6},
    },
    "muzero": {
        "any": {"envs": 32, "explore_start": 0, "explore_end": 0, "lr": 1e-3, "batch_size": 128, "train_every": 16}
        | {"learning_starts": 1_000, "buffer_size": 20_000},
        "catch": {"network": "tiny", "steps": 80_000, "support": 1, "gamma": 0.9, "lr": 2e-3, "batch_size": 64}
        | {"train_every": 12, "simulations": 12, "n_step": 3, "unroll": 3},
        "gymnasium": {
            "steps": 60_000,
            "lr": 2e-3,
            "gamma": 0.98,
            "train_every": 12,
            "batch_size": 96,
            "state_size": 32,
        },
    },
    "world-model": {
        "any": {"network": "narrow", "steps": 2_000_000, "envs": 32, "batch_size": 32, "lr": 2e-3, "gamma": 1},
        "catch": {"network": "tiny", "steps": 1_000_000, "rollout_frames": 10_000, "latents": 16, "trials": 24}
        | {"vae_updates": 2_500, "memory_updates": 600, "envs": 64},
        "pushblock": {"latents": 12, "memory_size": 12, "explore_repeat": 4, "trials": 8, "rollout_frames": 20_000}
        | {"vae_updates": 2_000, "memory_updates": 400, "steps": 500_000, "envs": 64, "batch_size": 16},
    },
    "distill": {
        "any": {"steps": 200_000, "ramp": "linear", "ramp_end": 0.6, "lr": 5e-4, "lr_end": 0.02},
        "catch": {**_QUICK_REPLAY, "steps": 20_000},
    },
}

_FOR_BOX_ACTIONS = ("ppo", "rnd-ppo")
_STARTS_FROM = {"iqn": "dqn", "rnd-ppo": "ppo"}  # learners whose presets add to another's

# A trained parent should go on playing well, not start again from random actions.
_FROM_PARENT: Mapping[str, Values] = {
    "dqn": {"explore_start": 0.01, "lr": 1.25e-4},
    "distill": {"explore_start": 0.01},
}


def resolve_settings(
    agent: str, env: EnvInfo, chosen: Values, history: Sequence[Training] | None, format: int
) -> Settings:
    """The user's `chosen` values on top of the presets of a recipe format. `history` is the parent's, if any."""
    has_parent = history is not None
    chosen = {**chosen, "robust": known_defence(str(chosen.get("robust", "none")))}
    learner = learner_name(agent, chosen)
    kind = LEARNER_SETTINGS[learner]
    in_a_box = isinstance(env.action_space, Box)
    if in_a_box and learner not in _FOR_BOX_ACTIONS:
        raise UnsupportedError(f"{env.spec.id} has box actions, and {learner} needs discrete ones. Use ppo.")
    if in_a_box and chosen.get("eval_explore"):
        raise UnsupportedError("--eval-explore needs discrete actions. Leave it out.")
    kinds_of_game = ("any", "box" if in_a_box else family(env.spec.id), game(env.spec.id))
    for key in chosen.keys() - kind.model_fields.keys():
        if owners := [name for name, other in LEARNER_SETTINGS.items() if key in other.model_fields]:
            raise UsageError(f"{key} is a setting of {' and '.join(owners)}, not of {learner}. Leave it out.")
    if own_learner(chosen["robust"]) and not has_parent:
        raise UsageError("Distillation needs a teacher. Name one with --from.")
    if has_parent and (fixed := sorted(chosen.keys() & set(kind.SHAPE))):
        raise UsageError(f"A parent brings its own network, so {fixed[0]} cannot be chosen. Leave it out.")
    values: dict[str, Any] = {}
    base = _STARTS_FROM.get(learner, learner)
    for table in (_BY_GAME[base], _BY_GAME[learner]):
        for key in kinds_of_game:
            values |= table.get(key, {})
    if len(env.obs_shape) != 3:
        values["network"] = "mlp"
    if has_parent:
        values |= _FROM_PARENT.get(base, {})
    if history is not None and format > 1 and adds_to_standard_loss(chosen["robust"]):
        values |= hardening_defaults((base, learner), kind, kinds_of_game[1], history, chosen)
    settings = kind.parse(values | dict(chosen), "Training settings")
    if not has_parent and (settings.anchor or settings.guard):
        raise UsageError("The anchor and the guard need a parent. Name one with --from.")
    return settings
