"""Short side runs that look for signs that an attack is misled."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.losses import input_gradient, log_odds_against
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_frames import random_frames
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.leaderboard.columns import UNAVERAGED, ZERO_GRADIENTS

_FRAMES = 32
_FLAT_SHARE = 0.1


def gradient_flags(runner: Runner, spec: EnvSpec, grid: Sequence[float]) -> dict[float, str]:
    """What may mislead a gradient attack on this policy at each eps, judged on frames of random play."""
    obs, threat = to_tensor(random_frames(spec, _FRAMES), runner.device), describe(spec).threat
    state, rng = runner.initial_state(len(obs)), Draws.keyed([(row,) for row in range(len(obs))], runner.device)
    with torch.no_grad():
        scores, _, _ = runner.act(obs, state, rng)
    gradient = input_gradient(
        lambda x: runner.search_scores(x, state), lambda z: log_odds_against(z, scores.argmax(1)), obs
    )
    flat, certifier = ~gradient.flatten(1).any(1), None
    if flat.any():
        with suppress(UnsupportedError):
            certifier = Certifier(runner)

    @torch.no_grad()
    def flags(eps: float) -> str:
        # Where bounds prove safety, nothing is hidden.
        hidden = (
            flat & (certifier.possible(threat.ball(obs, threat.radius(eps)), scores).sum(1) > 1) if certifier else flat
        )
        unaveraged = rng._used and not runner.policy.averaged
        raised = {ZERO_GRADIENTS: hidden.float().mean() > _FLAT_SHARE, UNAVERAGED: unaveraged}
        return " ".join(flag for flag, found in raised.items() if found)

    return {eps: flags(eps) for eps in grid}
