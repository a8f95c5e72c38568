"""Games that are stepped elsewhere play as they do here."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support import CPU, gone, wait_until

import robustbench_rl as rb
from robustbench_rl.accel.emulator_processes import open_envs
from robustbench_rl.attacks.lookahead import Lookahead
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.evaluation.under_attack import under_attack
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job


def new_children(before):
    return set(psutil.Process().children()) - before


@pytest.mark.parametrize(
    ("spec", "processes"), [(EnvSpec(id="ALE/Pong-v5", frames=16), 2), (EnvSpec(id="procgen:fruitbot"), 0)]
)
def test_announced_steps_in_any_order_are_the_plain_steps(spec, processes):
    """Sixteen frames are more than a pipe holds."""
    before, rng = new_children(set()), np.random.default_rng(0)
    with open_envs(spec, 4, processes=0) as plain, open_envs(spec, 4, processes=2, here_too=True) as elsewhere:
        assert len(new_children(before)) == processes
        for seed, pair in enumerate(zip(plain, elsewhere, strict=True)):
            np.testing.assert_array_equal(*(env.reset(seed) for env in pair))
        for _ in range(25):
            actions = rng.integers(4, size=4).tolist()
            for env, action in zip(elsewhere, actions, strict=True):
                if env.has_snapshots:
                    env.restore(env.snapshot())
                env.step_async(action)
            for at in rng.permutation(4):
                np.testing.assert_equal(elsewhere[at].step(actions[at]), plain[at].step(actions[at]))
    assert not new_children(before)


@pytest.mark.parametrize("attack", [None, Lookahead(steps=1, horizon=6)])
def test_emulator_processes_change_no_episode(attack):
    job = Job(rb.load_model("pong-dqn"), under_attack("", attack), (2,), range(3), 30, CPU)
    alone, elsewhere = (
        {event for event in each() if isinstance(event, EpisodeResult)}
        for each in (job, replace(job, emulator_processes=2))
    )
    assert len({episode.trace for episode in alone}) > 1
    assert elsewhere == alone


def test_an_emulator_process_that_dies_is_named():
    before = new_children(set())
    with open_envs(EnvSpec(id="PongNoFrameskip-v4"), 1, processes=1) as (env,):
        new_children(before).pop().kill()
        with pytest.raises(rb.RunError, match="again to resume"):
            env.reset(0)


def test_an_emulator_process_does_not_outlive_a_killed_parent():
    script = (
        "from robustbench_rl.accel.emulator_processes import EnvSpec, open_envs\n"
        "with open_envs(EnvSpec(id='PongNoFrameskip-v4'), 1, processes=1): input()"
    )
    process = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE)
    wait_until(psutil.Process(process.pid).children, process)
    emulators = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    wait_until(lambda: all(map(gone, emulators)))
