"""Phases whose episodes start from the states that an attack has led the parent to."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from safetensors.torch import load_file

import robustbench_rl as rb
from robustbench_rl.envs.registry import make_env
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.training.attacked_starts import attacked_starts
from robustbench_rl.training.request import checked_run

PHASE = {"robust": "radial", "start_attack": "pgd", "guard": False, "final_attack": False}


def starts_of(parent, **settings):
    run, _ = checked_run({"from": parent, "start_share": 0.5, **PHASE, **settings}, dry_run=True)
    return run, attacked_starts(run.parent, run.settings, run.threat, run.device)


def test_the_states_are_those_that_the_attack_leads_to():
    """At this eps the robot falls, which its clean play never does. So the last states lean far or lie low."""
    run, starts = starts_of("hopper-ppo-bcl", eps=0.6, start_attack="fgsm", max_steps=400)
    lasts = [start for start, later in pairwise(starts) if later.length <= start.length]
    fell = []
    with closing(make_env(run.env)) as env:
        for start in lasts:
            env.reset(0)
            env.restore(start.snapshot)
            fell.append(any(env.step((0.0, 0.0, 0.0)).terminated for _ in range(5)))
    assert len(lasts) >= 10
    assert np.mean(fell) > 0.5


def test_that_share_of_the_episodes_starts_there_and_is_left_out_of_the_return():
    run, starts = starts_of("catch-ppo", eps=20)
    halfway = {start.obs.tobytes() for start in starts}
    with closing(VectorEnv(run.env, 400, run.settings, np.random.default_rng(0), starts=starts)) as envs:
        midway = np.array([obs.tobytes() in halfway for obs in envs.obs])
        assert 0.4 < midway.mean() < 0.6
        ended = np.zeros(400, bool)
        while not ended[midway].all():
            ended |= envs.step(np.zeros(400, int)).ended
        assert not ended[~midway].any()
        assert envs.episodes == 0


@pytest.mark.parametrize("parent", ["catch-ppo", "catch-dqn"])
def test_they_change_what_a_phase_learns(parent, tmp_path):
    for share in (0, 0.5):
        rb.train(parent, eps=20, steps=1500, start_share=share, out=tmp_path / str(share), **PHASE)
    plain, started = (load_file(tmp_path / share / "model.safetensors") for share in ("0", "0.5"))
    assert any(not plain[key].equal(started[key]) for key in plain)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"from": "catch-ppo", "start_attack": "standard"}, "must be one attack"),
        ({"from": "catch-ppo", "robust": "none", "eps": 0}, "need a robust loss"),
        ({"env": "Catch", "agent": "ppo"}, "need a parent"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_play(settings, message):
    def dry_run():
        run, _ = checked_run({"eps": 5, "start_share": 0.5, **PHASE, **settings}, dry_run=True)
        run.learner(network := run.network(), 0, run.resources(network))

    with pytest.raises(rb.UsageError, match=message):
        dry_run()
