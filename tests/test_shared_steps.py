"""Games that share an emulator, and each other's steps, play as they do alone."""

import numpy as np
import pytest

from robustbench_rl.accel import frame_cache as shared_steps
from robustbench_rl.accel.emulator_processes import open_envs
from robustbench_rl.envs.atari import Atari
from robustbench_rl.envs.base import EnvSpec


@pytest.mark.parametrize(("game", "preprocessing"), [("Pong", "v1"), ("Pong", "sb3"), ("Freeway", "bcl")])
def test_shared_steps_are_the_plain_steps(game, preprocessing, monkeypatch):
    """Two of the games play alike."""
    monkeypatch.setattr(shared_steps, "_REMEMBERED_STEPS", 8)
    spec, rng = EnvSpec(id=f"{game}NoFrameskip-v4", preprocessing=preprocessing), np.random.default_rng(0)
    with open_envs(spec, 3, processes=0) as alone, shared_steps.open_sharing_envs(spec, 3) as sharing:
        for seed, *pair in zip((0, 0, 1), alone, sharing, strict=True):
            np.testing.assert_array_equal(*(env.reset(seed) for env in pair))
        for one, other in rng.integers(alone[0].actions, size=(100, 2)).tolist():
            for action, plain, shared in zip((one, one, other), alone, sharing, strict=True):
                np.testing.assert_equal(step := shared.step(action), plain.step(action))
                step.obs.fill(0)


def test_games_from_different_starts_run_together(monkeypatch):
    played, step = [], Atari.step
    monkeypatch.setattr(Atari, "step", lambda env, action: played.append(action) or step(env, action))
    with shared_steps.open_sharing_envs(EnvSpec(id="PongNoFrameskip-v4"), 20) as games:
        for seed, game in enumerate(games):
            game.reset(seed)
        starts = {game.snapshot() for game in games}
        for _ in range(50):
            for game in games:
                game.step(0)
    assert len(played) < 0.4 * 50 * len(starts)
