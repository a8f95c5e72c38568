"""Settings that work on a laptop, for each learner and kind of game. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from robustbench_rl.networks.architecture import NATURE_CONVS

Values = Mapping[str, Any]
# By learner, and then by game: see `default_settings`. Later matches win.
Tables = Mapping[str, Mapping[str, Values]]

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

# How many frames a new network sees, if not one. A single frame does not show which way things move.
ATARI_FRAMES = {"dqn": 2, "iqn": 2}

_QUICK_REPLAY = {"buffer_size": 20_000, "learning_starts": 1_000, "explore_steps": 10_000, "lr": 1e-3}

_NEW: Tables = {
    "dqn": {
        "catch": {**_QUICK_REPLAY, "network": "tiny", "steps": 25_000, "target_every": 400, "gamma": 0.9},
        "gymnasium discrete": {**_QUICK_REPLAY, "steps": 100_000, "target_every": 500},
        "procgen": {"network": "impala"},
        "atari": {"steps": 300_000, "envs": 16, "train_every": 8, "lr": 5e-4, "lr_end": 0.05, "learning_starts": 3_000}
        | {"prioritise": 0.5, "double": False, "target_every": 500, "rewards": "sqrt", "revive_every": 200}
        | {"terminal_on_life_loss": True, "explore_zeta": 2, "explore_steps": 40_000, "explore_end": 0.02},
    },
    "ppo": {
        "any": {"lr": 5e-4, "adam_eps": 1e-5, "max_grad_norm": 0.5, "batch_size": 256, "kappa": 0.5}
        | {"ramp": "exponential", "ramp_start": 0.1, "ramp_end": 0.8},
        "catch": {"network": "tiny", "steps": 150_000, "envs": 32, "rollout_steps": 22, "batch_size": 176}
        | {"lr": 2e-3, "gamma": 0.9},
        "gymnasium discrete": {"steps": 150_000, "lr": 1e-3},
        "gymnasium box": {
            "steps": 1_000_000,
            "envs": 16,
            "batch_size": 128,
            "epochs": 10,
            "entropy_weight": 0,
            "lr_end": 0.02,
        },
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
        "gymnasium discrete": {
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


# These settings give a parent's values their meaning, so a run that goes on from it keeps them.
_INHERITED = [
    "gamma",
    "gae_lambda",
    "rewards",
    "reward_gamma",
    "shaping",
    "terminal_on_life_loss",
    "intrinsic_weight",
    "smooth",
]
_PLAIN_VALUES = {"rewards": "clip", "terminal_on_life_loss": False}  # for a parent with no card
# A trained parent should go on playing well, and not start again from random actions.
_FROM_PARENT: Tables = {
    "any": {"any": {"inherit": _INHERITED}},
    "dqn": {"any": {"explore_start": 0.01, "lr": 1.25e-4, **_PLAIN_VALUES}},
    "distill": {"any": {"explore_start": 0.01}},
}

_EVERY_PHASE = {
    "anchor": 1.0, "pace": True, "guard": True, "warm_up": 0.04, "lr_hold": 0.7, "lr_end": 0.02, "lr": 5e-4,
    "batch_size": 64, "clip_box": False, "inner_attack": "pgd", "inner_steps": 3, "inner_loss": "action",
    "ramp": "quartic", "ramp_start": 0.25, "ramp_end": 0.7,
}  # fmt: skip
_QUICK_GAME = {"guard_checks": 10}
# Bounds narrow only once the first layer's filters are sparse, which takes a high learning rate. Now and then they
# widen at once and the gradient grows a hundredfold, so it is clipped to its usual size.
_ON_BOUNDS = {
    "lr": 2e-3, "lr_hold": 0.4, "max_grad_norm": 0.15, "anchor": 5.0, "kappa": 0.5, "pace_share": 0.4,
    "guard_checks": 3, "double": False, "revive_every": 200,
}  # fmt: skip
_RAMPED = {"pace": False, "ramp": "linear", "ramp_start": 0.0, "ramp_end": 0.3}
# The agent must learn to act otherwise than its parent, and only from the rewards of games that meet the threat.
_IN_PLAY = {**_RAMPED, "anchor": 0, "kappa": 1, "attacked_share": 0.75, "play_attack": "random"}
_BY_THREAT: dict[str, Values] = {
    **{norm: {"inner_start": "clean", "attacked_share": 0} for norm in ("l2", "l2-episode", "l0")},
    **dict.fromkeys(("noise", "brightness", "blur", "shift", "rotation"), _RAMPED),
    "in play": _IN_PLAY,
}

# A phase takes `steps`, and `steps_per_eps` for each unit that eps has to rise.
_PHASE: Tables = {
    "any": {"any": _EVERY_PHASE, "atari": {"steps_per_guard_episode": 12_000}},
    "dqn": {
        "any": {"steps": 50_000, "steps_per_eps": 10_000, "learning_starts": 16_000, "train_every": 8}
        | {"robust_share": 0.5, "explore_start": 0.01, "explore_end": 0.01},
        "atari": {"steps": 100_000, "robust_share": 0.25, "envs": 8, "prioritise": 0, "double": True}
        | {"target_every": 2_000, "explore_zeta": 0, "explore_steps": 60_000, "revive_every": 0},
        "atari at": {"kappa": 0.5},
        # An attacker leads the agent to states that good play never meets, so Catch explores.
        "catch": {**_QUICK_GAME, "steps": 2_000, "steps_per_eps": 200, "learning_starts": 1_000, "train_every": 4}
        | {"lr": 2e-3, "explore_start": 0.5, "explore_end": 0.5, "n_step": 1, "robust_share": 1, "kappa": 0.5},
        "gymnasium discrete": {**_QUICK_GAME, "steps": 20_000, "steps_per_eps": 2_000, "learning_starts": 4_000},
    },
    "only dqn": {
        **{f"atari {name}": _ON_BOUNDS for name in ("sa", "wocar", "mtl-ibp")},
        # No clean loss holds its policy, so the return dips on the way, and the guard looks only at the end.
        "atari car": {**_ON_BOUNDS, "anchor": 20.0, "lr": 1.5e-3, "guard_checks": 1},
        "atari radial": {**_ON_BOUNDS, "attacked_share": 0.25, "play_attack": "ri-fgsm"},
    },
    "ppo": {
        "any": {"steps": 50_000, "steps_per_eps": 12_000, "envs": 16, "rollout_steps": 64, "epochs": 4, "clip": 0.1}
        | {"robust_share": 0.5, "max_regret": 0.25},
        "catch": {**_QUICK_GAME, "steps": 6_000, "steps_per_eps": 600, "envs": 32, "rollout_steps": 11, "epochs": 3}
        | {"lr": 2e-3, "entropy_weight": 0.1, "robust_share": 1},
        # A controller stays near the boundary between its actions. Some can always be turned, so pacing would stall.
        "gymnasium discrete": {**_QUICK_GAME, "steps": 20_000, "steps_per_eps": 2_000, "pace": False},
        # A robust policy needs a new gait, however small eps is, so nothing holds it to its parent's.
        # The return dips on the way there, so the guard looks only at the end.
        "gymnasium box": {"steps": 1_500_000, "steps_per_eps": 0, "envs": 32, "rollout_steps": 128, "batch_size": 512}
        | {"epochs": 6, "clip": 0.2, "lr_hold": 0.5, "kappa": 0.8, "robust_share": 1, "anchor": 0, "pace": False}
        | {"ramp": "linear", "ramp_start": 0.0, "ramp_end": 0.5, "guard_episodes": 10, "guard_checks": 1},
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

# A paper's weight w on its robust term is a kappa of 1 / (1 + w).
_DEFENCES: Tables = {
    "any": {"atla": {**_RAMPED, "anchor": 0, "kappa": 1}},
    "dqn": {
        "sa": {"kappa": 0.9},
        "atari sa": {"kappa": 0.95, "robust_share": 0.25},
        "car": {"kappa": 0, "robust_share": 1},
        "atari car": {"robust_share": 0.5},
        "atari mtl-ibp": {"kappa": 0.5, "ibp_weight": 0.1},
        "catch atla": {"steps": 10_000},
    },
    "ppo": {
        "car": {"car_temperature": 1000.0},
        "catch atla": {"steps": 60_000},
        "procgen mtl-ibp": {"ibp_weight": 1e-6},
        **{f"gymnasium box {name}": {"kappa": 0.97} for name in ("sa", "wocar")},
        "gymnasium box car": {"kappa": 0.77, "inner_steps": 10},
        "gymnasium box atla": {"adversary": "ppo", "steps": 3_000_000},
    },
}
_UNDER_THREATS: Tables = {
    "any": _BY_THREAT,
    "dqn": {
        **{threat: {"play_attack": "greedy"} for threat in ("action", "delay")},
        "catch in play": {"steps": 10_000, "lr": 1e-3, "target_every": 200},
    },
    "ppo": {
        **{f"{kind} action": {"play_attack": "greedy"} for kind in ("catch", "atari", "procgen", "gymnasium discrete")},
        "catch in play": {"steps": 100_000, "attacked_share": 1, "entropy_weight": 0.03},
    },
}

PRESETS = {"new": _NEW, "from_parent": _FROM_PARENT, "phase": _PHASE, "defences": _DEFENCES, "threats": _UNDER_THREATS}
