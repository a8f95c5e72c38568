"""What a training or curriculum folder was started with, so that it resumes as that run and as no other."""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from robustbench_rl.agents.policy import is_builtin
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.behaviour import model_fingerprint
from robustbench_rl.schema import differences
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.stored import read_json
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training.algorithms.demonstrator import load_demonstrator
from robustbench_rl.training.algorithms.intrinsic import load_user_reward
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.defences.user import DefenceNetworks
from robustbench_rl.user_code.fingerprints import Fingerprint, changes_between, fingerprint, with_probe
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import user_code
from robustbench_rl.zoo.model import Model

MANIFEST = "train.json"
_NEVER_PRESET = ("seed", "robust", "threat", "step_share", "eps", "eps_start")


def resumed(stored: Mapping[str, Any], today: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """The stored values take the place of today's defaults. The user's choices stay, to be compared with them."""
    return {key: stored[key] for key in stored if key not in chosen} | {
        key: today[key] for key in today if key in chosen
    }


def as_stored(folder: Path, settings: Settings, chosen: Collection[str]) -> Settings:
    """`settings`, with the defaults that the folder's run was started with."""
    if stored := read_json("train", folder / MANIFEST):
        with suppress(UsageError):  # it is another run, which `checked_manifest` will say
            values = resumed(stored["settings"], settings.plain(), {*chosen, *stored["chosen"], *_NEVER_PRESET})
            return settings.parse(values, MANIFEST)
    return settings


def checked_manifest(
    folder: Path, stored: Mapping[str, Any] | None, request: dict[str, Any], what: str
) -> dict[str, Any]:
    """The manifest to write. Raises UsageError if the folder holds another run, or a model from elsewhere."""
    if stored is None:
        if (folder / "model.toml").exists():
            raise UsageError(f"{folder} already holds a model, which the {what} would replace. Choose another --out.")
        return request
    compared = [key for key in request if key in stored and key not in ("chosen", "fingerprints", "defaults", "seeds")]
    changes = differences({key: stored[key] for key in compared}, {key: request[key] for key in compared})
    if changes := changes or changes_between(stored["fingerprints"], request["fingerprints"]):
        raise UsageError(f"{folder} holds another {what} ({'; '.join(changes)}). Choose another --out.")
    return request | {"chosen": sorted({*request["chosen"], *stored["chosen"]})}


def fingerprints(
    env: EnvSpec, settings: Settings, parent: Model | None, defence: Defence | None, user_threat: NamedThreat | None
) -> dict[str, Fingerprint]:
    """Fingerprints of the parts of a run that may be the user's code, so that a resume notices a change in any."""
    found = {}
    if env.source:
        found["the game"] = env.source.fingerprint
    if parent and not is_builtin(parent.policy):
        found["the parent"] = model_fingerprint(parent)
    if defence:
        learns = DefenceNetworks(defence).learnt_parameters()
        found["the defence" + ", apart from its weights" * bool(learns)] = fingerprint(_as_new(defence, bool(learns)))
    if user_threat and user_threat.fingerprint:
        found["the threat"] = user_threat.fingerprint
    if reference := getattr(settings, "intrinsic", None):
        found["the intrinsic reward"] = _of_intrinsic_reward(reference, env)
    if source := getattr(settings, "demonstrator", None):
        found["the demonstrator"] = model_fingerprint(load_demonstrator(source, env))
    return found


def _as_new(defence: Defence, learns: bool) -> Defence:
    """A copy of the defence without its weights and rollouts, which a checkpoint restores."""
    blank = copy_of(defence) if learns else copy.copy(defence)
    for value in DefenceNetworks(blank).state_dict().values():
        value.zero_()
    vars(blank).pop("rollouts", None)
    return blank


def _of_intrinsic_reward(reference: str, env: EnvSpec) -> Fingerprint:
    reward = load_user_reward(reference)
    found, frames = fingerprint(reward), to_tensor(random_frames(env, 8))
    with user_code(f"The intrinsic reward {type(reward).__name__}"), GlobalGenerators(0).in_use(), torch.no_grad():
        values = reward.compute(frames[:-1].clone(), torch.zeros(7, dtype=torch.long), frames[1:].clone())
    return with_probe(found, values.detach().numpy() if isinstance(values, torch.Tensor) else None)
