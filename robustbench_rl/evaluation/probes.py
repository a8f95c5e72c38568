"""Cheap trials, on frames of random play, for signs that a step attack overstates an agent's robustness."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import Attack, BuiltInAttack
from robustbench_rl.attacks.victim import input_gradient
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.play.loop import AttackedActor
from robustbench_rl.results.schema import UNAVERAGED, ZERO_GRADIENTS
from robustbench_rl.spaces.losses import log_odds_against
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.base import Norm, Threat
from robustbench_rl.threats.l2 import L2
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Linf

_FRAMES = 32
_FLAT_SHARE = 0.1
_EFFORT_FRAMES, _CLEAR_GAIN = 8, 0.25


def has_converged(actor: AttackedActor, eps: float) -> bool:
    """False if more steps change the action on a quarter more of the frames, or move a box action a quarter further."""
    stronger = isinstance(actor.attack, BuiltInAttack) and actor.attack.with_more_steps()
    if not stronger or actor.is_rationed or not isinstance(actor.threat, Norm):
        return True
    obs = to_tensor(random_frames(actor.env, _FRAMES)[:: _FRAMES // _EFFORT_FRAMES], actor.runner.device)
    steps = [TimeStep(seed, 0, eps) for seed in range(len(obs))]
    is_discrete = bool(actor.runner.action_space.choices)

    @torch.no_grad()
    def harm(attack: Attack | None, obs: Tensor, steps: list[TimeStep]) -> Tensor:
        try:
            trial = replace(actor, attack=attack, recorder=None)
            decisions, _ = trial.decide(obs, actor.runner.initial_state(len(obs)), steps)
        except torch.OutOfMemoryError:
            if len(obs) == 1:
                raise
            return torch.cat([harm(attack, row[None], [step]) for row, step in zip(obs, steps, strict=True)])
        return torch.tensor([float(each.flipped) if is_discrete else each.regret for each in decisions])

    usual = harm(actor.attack, obs, steps)
    if not is_discrete:
        return bool(harm(stronger, obs, steps).sum() <= (1 + _CLEAR_GAIN) * usual.sum())
    held, enough = (usual == 0).nonzero().squeeze(1).tolist(), _CLEAR_GAIN * len(obs)
    return len(held) < enough or bool(harm(stronger, obs[held], [steps[row] for row in held]).sum() < enough)


def gradient_flags(runner: Runner, spec: EnvSpec, threat: Threat, grid: Sequence[float]) -> dict[float, str]:
    """What may mislead a gradient attack on this policy at each eps, judged on frames of random play."""
    obs = to_tensor(random_frames(spec, _FRAMES), runner.device)
    state, rng = runner.initial_state(len(obs)), Draws.keyed([(row,) for row in range(len(obs))], runner.device)
    with torch.no_grad():
        scores, _, _ = runner.act(obs, state, rng)
    gradient = input_gradient(
        lambda x: runner.search_scores(x, state), lambda z: log_odds_against(z, scores.argmax(1)), obs
    )
    flat, certifier = ~gradient.flatten(1).any(1), None
    if flat.any() and isinstance(threat, Linf | L2):
        with suppress(UnsupportedError):
            certifier = Certifier(runner)

    @torch.no_grad()
    def flags(eps: float) -> str:
        # Where bounds prove safety, nothing is hidden.
        hidden = (
            flat & (certifier.possible(threat.ball(obs, threat.radius(eps)), scores).sum(1) > 1)
            if certifier and isinstance(threat, Norm)
            else flat
        )
        unaveraged = rng._used and not runner.policy.averaged
        raised = {ZERO_GRADIENTS: hidden.float().mean() > _FLAT_SHARE, UNAVERAGED: unaveraged}
        return " ".join(flag for flag, found in raised.items() if found)

    return {eps: flags(eps) for eps in grid}
