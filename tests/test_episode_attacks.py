"""Episode attacks as a user writes them: one file outside the package, with only public names."""

from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from support import episodes_in

import robustbench_rl as rb

LEARNER = '''
from pathlib import Path

import torch

import robustbench_rl as rb


class BestOf(rb.EpisodeAttack):
    """Learns which step attack hurts most."""

    names = ("random", "pgd:steps=5", "fgsm:step-size=0.01")

    def train(self, simulator):
        returns = simulator.learned.get("returns", torch.zeros(0))
        for name in self.names[len(returns) :]:
            if len(returns) == 2 and Path("stop").exists():
                raise rb.RunError("stopped")
            with open("tried.txt", "a") as log:
                print(name, file=log)
            played = simulator.play(simulator.start(range(12)), name, 100)
            returns = torch.cat([returns, torch.tensor([sum(each.total for each in played)])])
            yield {"returns": returns}

    def advance(self, trajectories, simulator):
        return simulator.play(trajectories, self.names[simulator.learned["returns"].argmin()], 100)
'''


def rows(attack, model="catch-dqn", **settings):
    chosen = {"eps": [12, 30], "episodes": 6, "workers": 1, "per_episode": True} | settings
    return outcomes(rb.evaluate(model, attack=attack, **chosen))


def outcomes(table):
    return table.query("eps > 0")[["eps", "seed", "return", "flips", "trace"]].reset_index(drop=True)


def episode_attack(advance, **attributes):
    return type("Mine", (rb.EpisodeAttack,), {"advance": staticmethod(advance), **attributes})()


@pytest.mark.parametrize("needs_copies", [False, True])
@pytest.mark.parametrize("model", ["catch-dqn", "catch-world-model"])
def test_playing_one_step_attack_in_stretches_gives_its_rows(model, needs_copies):
    stretches = episode_attack(lambda now, simulator: simulator.play(now, "ri-fgsm", 4), needs_copies=needs_copies)
    assert_frame_equal(rows(stretches, model), rows("ri-fgsm", model))


def test_each_episode_has_a_memory_of_its_own():
    """It shows the agent the frame before, as far as eps allows."""

    def delayed(now, simulator):
        before = torch.stack([each.obs if each.memory is None else each.memory for each in now])
        later = simulator.step(now, lambda victim, obs, eps, rng: before)
        for each, earlier in zip(later, now, strict=True):
            each.memory = earlier.obs
        return later

    attack = episode_attack(delayed)
    together = rows(attack, eps=255, episodes=12)
    assert together["flips"].sum() > 0
    assert_frame_equal(rows(attack, eps=255, episodes=1, seed=7), together.query("seed == 7").reset_index(drop=True))


def test_what_an_episode_attack_shows_is_held_to_the_threat_model():
    white = episode_attack(lambda now, simulator: simulator.step(now, lambda victim, obs, eps, rng: obs + 9))
    assert rows(white, eps="0.01/255")["flips"].sum() == 0
    assert rows(white, eps=255)["flips"].sum() > 0


def test_a_future_that_is_not_kept_leaves_no_mark():
    def tries_first(now, simulator):
        simulator.play(now, "pgd:steps=3", 5)
        assert all(totals[-1] == 1 and len(totals) == 12 for totals in simulator.clean_totals(now))
        return simulator.play(now, "fgsm", 3)

    assert_frame_equal(rows(episode_attack(tries_first, needs_copies=True)), rows("fgsm"))


def test_a_step_attack_that_is_changed_between_calls_gets_no_stale_outcome():
    class Shift(rb.Attack):
        deterministic, by = True, 0

        def perturb(self, victim, obs, eps, rng):
            return obs + self.by

    def changes(now, simulator):
        shift = Shift()
        simulator.play(now, shift, 99)
        shift.by = 1
        return simulator.play(now, shift, 99)

    assert rows(episode_attack(changes, needs_copies=True), eps=255)["flips"].sum() > 0


def test_training_is_stored_and_resumed(cli):
    Path("best.py").write_text(LEARNER)
    line = "evaluate --model catch-dqn --attack best.py:BestOf --eps 20 --workers 1 --out run"
    Path("stop").touch()
    cli(f"{line} --episodes 3", code=1)
    Path("stop").unlink()
    cli(f"{line} --episodes 3")
    cli(f"{line} --episodes 6")
    assert Path("tried.txt").read_text().split() == ["random", "pgd:steps=5", "fgsm:step-size=0.01"]
    assert_frame_equal(outcomes(episodes_in("run")), rows("pgd:steps=5", eps=20))


def test_an_attack_that_trains_can_be_watched(cli):
    Path("best.py").write_text(LEARNER)
    assert "11 steps" in cli("watch --model catch-dqn --attack best.py:BestOf --eps 20 --out a.gif").out


def test_training_plays_seeds_that_evaluation_refuses(monkeypatch):
    from robustbench_rl.envs.catch import Catch

    seen, reset = [], Catch.reset

    def train(self, simulator):
        with monkeypatch.context() as patch:
            patch.setattr(Catch, "reset", lambda game, seed: seen.append(seed) or reset(game, seed))
            simulator.start([0, 0, -1, 10**12])
        yield {}

    rows(episode_attack(lambda now, simulator: simulator.play(now, None, 99), train=train), eps=1, episodes=1)
    assert len(seen) == 4
    assert seen[0] == seen[1] != seen[2]
    for seed in seen:
        with pytest.raises(rb.UsageError, match="kept for training"):
            rows("none", seed=seed)


@pytest.mark.parametrize(
    ("advance", "message"),
    [
        (lambda now, simulator: now, "longer trajectory"),
        (lambda now, simulator: None, "longer trajectory"),
        (lambda now, simulator: simulator.play(now, None, 1)[::-1], "in order"),
        (lambda now, simulator: simulator.play(now, None, 1) and simulator.play(now, None, 1), "needs_copies"),
        (lambda now, simulator: simulator.clean_totals(now), "needs_copies"),
        (lambda now, simulator: simulator.play([now[0], now[0]], None, 1), "each once"),
        (lambda now, simulator: simulator.start([0]), "only in train"),
        (lambda now, simulator: simulator.play(now, "lookahead", 1), "whole episodes"),
        (lambda now, simulator: simulator.step(simulator.play(now, None, 99), None), "has ended"),
    ],
)
def test_mistakes_are_named(advance, message):
    with pytest.raises(rb.UsageError, match=message):
        rows(episode_attack(advance))
