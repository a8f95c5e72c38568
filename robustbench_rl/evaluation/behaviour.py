"""Probing what a model or a user's attack does, so that a folder notices when that changes."""

import hashlib
import logging
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import is_builtin
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.attacks.base import Attack
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.jobs import Job
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.user_code.fingerprints import Fingerprint, fingerprint, with_probe
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.zoo.model import Model

log = logging.getLogger(__name__)

_FRAMES = 8
_RADIUS = 0.04
_CPU = torch.device("cpu")


@torch.no_grad()
def model_fingerprint(model: Model) -> Fingerprint:
    """A fingerprint of the scores on a few frames. A user's policy adds its code, and its scores after one step."""
    ours = is_builtin(model.policy)
    found = {} if ours else fingerprint(model.policy)
    with repeatable():
        runner = Job(model, UnderAttack(), (0,), (), 1, _CPU).runner()
        frames = to_tensor(random_frames(model.env, _FRAMES))
        obs = torch.cat([frames, frames.lerp(runner.sample, 0.05)])
        state, seen = runner.initial_state(len(obs)), list[Any]()
        seen.append(runner.calls.scores(obs, state))
        if not ours and state is not None:
            _, state = runner.act_unchecked(obs, state, Draws.keyed([(row,) for row in range(len(obs))]), seen[0])
            seen.append(runner.calls.scores(obs.flip(0), state))
    return with_probe(found, torch.cat(seen).numpy())


def attack_fingerprint(job: Job) -> Fingerprint | None:
    """A fingerprint of what a user's step attack does to a few frames. It is comparable on CPUs that round alike."""
    method = job.method
    if not (isinstance(method, UnderAttack) and isinstance(method.attack, Attack) and method.threat_label == LINF):
        return None
    try:
        attack = copy_of(method.attack)
    except UsageError:  # its code is still hashed
        return None

    def change(obs: torch.Tensor, seen: torch.Tensor, _: object) -> object:
        return (seen - obs).numpy()

    probing = replace(method, attack=attack, precision="fp32", skip_certified=False, recorder=change)
    frames, generators = to_tensor(random_frames(job.model.env, _FRAMES)[-2:]), GlobalGenerators(0)
    eps = _RADIUS * describe(job.model.env).obs_range.eps_per_unit
    with repeatable(), torch.no_grad():
        actor = probing.actor(replace(job, device=_CPU))
        with generators.in_use():
            decisions, _ = actor.decide(
                frames, actor.runner.initial_state(2), [TimeStep(row, 0, eps) for row in (0, 1)]
            )
    if generators.were_drawn_from():
        log.warning(f"{method.label} draws from a global random generator, so its rows will not repeat. Draw from rng.")
    return with_probe({"rounding": _rounding()}, np.stack([decision.record for decision in decisions]))


@cache
def _rounding() -> str:
    """A hash that is equal on machines whose maths libraries round alike."""
    values = torch.rand(8, 16, 20, 20, generator=torch.Generator().manual_seed(0))
    with repeatable():
        results = torch.conv2d(values, values[..., :4, :4]), values.flatten(1) @ values.flatten(1).T, values.exp()
    return hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest()[:8]
