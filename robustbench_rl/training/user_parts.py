"""Fingerprints of the parts of a run that may be the user's code, so that a resume notices a change in any."""

import torch

from robustbench_rl.agents.copies import copy_of
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.policy import is_all_ours
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_frames import random_frames
from robustbench_rl.evaluation.behaviour import model_fingerprint
from robustbench_rl.fingerprints import Fingerprint, fingerprint, with_probe
from robustbench_rl.global_generators import GlobalGenerators
from robustbench_rl.training.algorithms.intrinsic import own_reward
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.defences.networks import DefenceNetworks
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.user_code import user_code
from robustbench_rl.zoo.model import Model


def fingerprints(
    env: EnvSpec, settings: Settings, parent: Model | None, defence: Defence | None
) -> dict[str, Fingerprint]:
    found = {}
    if env.source:
        found["the game"] = env.source.fingerprint
    if parent and not is_all_ours(parent.policy):
        found["the parent"] = model_fingerprint(parent)
    if defence and DefenceNetworks(defence).learnt_parameters():
        found["the defence, apart from its weights"] = fingerprint(_without_weights(defence))
    elif defence:
        found["the defence"] = fingerprint(defence)
    if reference := getattr(settings, "intrinsic", None):
        found["the intrinsic reward"] = _of_intrinsic_reward(reference, env)
    return found


def _without_weights(defence: Defence) -> Defence:
    """A checkpoint restores them, so it does not matter how they were drawn or what they have learnt."""
    blank = copy_of(defence)
    for value in DefenceNetworks(blank).state_dict().values():
        value.zero_()
    return blank


def _of_intrinsic_reward(reference: str, env: EnvSpec) -> Fingerprint:
    reward = own_reward(reference)
    found, frames = fingerprint(reward), to_tensor(random_frames(env, 8))
    with user_code(f"The intrinsic reward {type(reward).__name__}"), GlobalGenerators(0).in_use(), torch.no_grad():
        values = reward.compute(frames[:-1].clone(), torch.zeros(7, dtype=torch.long), frames[1:].clone())
    return with_probe(found, values.detach().numpy() if isinstance(values, torch.Tensor) else None)
