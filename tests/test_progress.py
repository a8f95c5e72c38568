"""The estimate of the time that a run has left."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import CPU

import robustbench_rl as rb
from robustbench_rl.evaluation import progress
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.episodes import EpisodeResult, InPlay
from robustbench_rl.play.jobs import Job


@pytest.mark.parametrize("lengths", [[2000] * 20, [100] * 2 + [2000] * 18, [500, 1000, 1500, 2000, 2500] * 4])
def test_the_estimate_holds_when_some_episodes_end_early(monkeypatch, lengths):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = Job(rb.load_model("pong-dqn"), UnderAttack(), (0,), range(20), 10_000, CPU)
    step_seconds = job.cost / (job.episodes * job.typical_steps)  # a machine that is as fast as expected
    bar, whole = progress.ProgressBar([job], workers=1, show=False), step_seconds * sum(lengths)
    for step in range(0, max(lengths), 100):
        clock.now = 1.0 + (gone := step_seconds * sum(min(step, length) for length in lengths))
        for seed in (seed for seed, length in enumerate(lengths) if length == step):
            bar.report(0, EpisodeResult(seed, length=step))
        bar.report(0, InPlay([step for length in lengths if length > step]))
        if gone > whole / 5:
            assert 1 / 1.5 < (gone + bar.seconds_left()) / whole < 1.5
            assert gone > 0.9 * whole or bar.seconds_left() > (whole - gone) / 2


def test_short_episodes_shorten_the_estimate_for_their_own_game_alone(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    first = Job(rb.load_model("pong-dqn"), UnderAttack(), (0,), range(20), 10_000, CPU)
    step_seconds = first.cost / (first.episodes * first.typical_steps)
    for model, length in (("pong-ppo", 200), ("freeway-dqn", first.typical_steps)):
        bar = progress.ProgressBar([first, replace(first, model=rb.load_model(model))], workers=1, show=False)
        bar.report(0, InPlay([0] * 20))
        clock.now += step_seconds * 20 * 200
        for seed in range(20):
            bar.report(0, EpisodeResult(seed, length=200))
        assert bar.seconds_left() == pytest.approx(step_seconds * 20 * length)


def test_an_attack_is_foretold_at_its_own_pace_and_not_at_that_of_clean_play(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    clean = Job(rb.load_model("pong-dqn"), UnderAttack(), (0,), range(20), 10_000, CPU)
    attacked = replace(clean, method=replace(clean.method, label="quick"))
    bar = progress.ProgressBar([clean, attacked, attacked], workers=1, show=False)
    for index, slowness in enumerate([3, 0.25]):
        bar.report(index, InPlay([0] * 20))
        clock.now += slowness * clean.cost
        for seed in range(20):
            bar.report(index, EpisodeResult(seed, length=clean.typical_steps))
    assert bar.seconds_left() == pytest.approx(0.25 * clean.cost, rel=0.01)


def test_a_run_is_not_shown_as_done_while_blind_play_is_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = Job(rb.load_model("catch-dqn"), UnderAttack(), (0,), range(1), 100, CPU)
    blind = BlindPlay(job.model.env, range(1), 100)
    with progress.ProgressBar([job], workers=1, show=True, baselines=[blind]) as bar:
        clock.now += 10
        bar.report(0, EpisodeResult(0, length=11))
        shown = capsys.readouterr().err
        assert " left, 1/1 episodes" in shown
        assert "100%" not in shown
        bar.finish_baseline(blind)
        bar.show_status()
    assert "100%" in capsys.readouterr().err
