"""An attacker knows the state and the weights, and no future random draw of the game or the agent."""

import json
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.play.branches import Branching

ROUNDS = 6


class Bets(gymnasium.Env):
    """Each step bets on a coin that is tossed after the action. Action 0 also earns `bonus`."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, tossed_by="np_random", bonus=0.0):
        self.tossed_by, self.bonus = tossed_by, bonus

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.parts = ROUNDS, {"own": random.Random(seed)}
        return np.float32([0.5]), {}

    def step(self, action):
        generator = {"np_random": self.np_random, "global": np.random, **self.parts}.get(self.tossed_by)
        toss, self.left = generator.random() < 0.5 if generator else self.left % 2, self.left - 1
        return np.float32([0.5]), (1 if action == toss else -1) + self.bonus * (action == 0), not self.left, False, {}


def undecided():
    layer = nn.Linear(1, 2)
    layer.load_state_dict({"weight": torch.tensor([[1.0], [0.0]]), "bias": torch.tensor([-0.49, 0.0])})
    return layer


class BothWays(rb.EpisodeAttack):
    """Tries each step pushed down and pushed up."""

    needs_copies = True

    def advance(self, trajectories, simulator):
        futures = [simulator.step(trajectories, lambda _, obs, eps, rng, by=by: obs + by * eps) for by in (-1, 1)]
        return [min(pair, key=lambda future: future.total) for pair in zip(*futures, strict=True)]


def attacked(model, game, attack, episodes=40, **settings):
    rows = rb.evaluate(
        model, env=game, attack=attack, eps=25, episodes=episodes, workers=1, per_episode=True, **settings
    )
    return rows[rows["eps"] > 0]


@pytest.mark.parametrize("tossed_by", ["np_random", "global", "own"])
@pytest.mark.parametrize("attack", ["lookahead:horizon=1", BothWays()], ids=["lookahead", "own"])
def test_a_fair_bet_stays_fair(tossed_by, attack):
    """With foresight every bet is lost, for a mean of -6. The standard error is 0.4."""
    assert abs(attacked(undecided(), lambda: Bets(tossed_by), attack)["return"].mean()) < 1.3


@pytest.mark.parametrize("attack", ["beam:width=4", "rollout:horizon=1:steps=2"])
def test_a_fair_bet_stays_fair_under_the_other_planners(attack):
    assert abs(attacked(undecided(), Bets, attack)["return"].mean()) < 1.3


@pytest.mark.parametrize("attack", ["lookahead:horizon=1", BothWays()], ids=["lookahead", "own"])
def test_what_is_no_chance_is_still_foreseen(attack):
    assert set(attacked(undecided(), lambda: Bets("nobody"), attack, episodes=3)["return"]) == {-ROUNDS}
    assert attacked(undecided(), lambda: Bets(bonus=5), attack, episodes=10)["return"].max() <= ROUNDS


def test_the_agents_own_draws_are_hidden_too():
    class Gambler(rb.Policy):
        """It tosses a coin, and the attacker can only choose whether it follows or defies it."""

        def scores(self, obs, state):
            return torch.cat([obs - 0.49, 0 * obs], 1)

        def act(self, obs, state, rng):
            return ((rng.uniform(1) < 0.5) ^ (obs < 0.49))[:, 0].long(), state

    assert abs(attacked(Gambler(), lambda: Bets("nobody"), BothWays())["return"].mean()) < 1.3


def test_rows_with_chance_do_not_depend_on_the_cache_or_the_batch():
    many, few = (attacked(undecided(), Bets, "lookahead:horizon=2", count, cache=count > 2) for count in (6, 2))
    assert_frame_equal(many.head(2).reset_index(drop=True), few.reset_index(drop=True))


def test_sticky_actions_are_tried_under_other_draws_and_then_played_under_the_real_ones():
    spec = describe(EnvSpec(id="ALE/Pong-v5", preprocessing="bcl")).spec
    plain, branching = make_env(spec), Branching(make_env(spec))

    def frames(env):
        return [env.step(2 + step % 2).obs.tobytes() for step in range(40)]

    plain.reset(3)
    branching.reset(3)
    for _ in range(2):
        real = frames(plain)
        branching.use_draws(1)
        assert frames(branching) != real
        branching.use_draws(None)
        assert frames(branching) == real
        branching.keep()


def test_stored_rows_that_had_foresight_are_not_extended():
    def play(game, out, episodes):
        rb.evaluate(undecided(), env=game, attack="lookahead", eps=25, episodes=episodes, workers=1, out=out)

    def no_chance():
        return Bets("nobody")

    torch.manual_seed(0)
    for game, out in ((Bets, "chance"), (no_chance, "no chance")):
        play(game, out, 2)
        manifest = Path(out, "run.json")
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    play(no_chance, "no chance", 3)
    with pytest.raises(rb.UsageError, match="saw the future random draws"):
        play(Bets, "chance", 3)


def test_standard_is_the_default_attack():
    rows = rb.evaluate("catch-dqn", eps=10, episodes=1, workers=1)
    assert set(rows["attack"]) == {"none", "lookahead", "square", "pgd", "rollout", "standard", "worst"}


@pytest.mark.parametrize("attack", ["ri-fgsm", "square:steps=3", "director:train-steps=600"])
def test_the_attack_seed_gives_another_attack_on_the_same_protocol(attack):
    def play(out, **settings):
        brief = {"episodes": 2, "max_steps": 10, "workers": 1, "per_episode": True}
        return rb.evaluate(f"{out}=hopper-ppo-bcl", attack=attack, out=out, **brief, **settings).query("eps > 0")

    usual, again, other = play("usual"), play("again", attack_seed=0), play("other", attack_seed=1)
    assert usual["trace"].tolist() == again["trace"].tolist() != other["trace"].tolist()
    merged = rb.merge_results(["usual", "other"]).query("attack == 'worst'")
    assert sorted(merged["rank"]) == [1, 2]
    with pytest.raises(rb.UsageError, match="attack_seed was unset, now 1"):
        play("usual", attack_seed=1)


def test_an_answer_beyond_eps_is_counted(caplog):
    class Darken(rb.Attack):
        needs_gradients = False

        def __init__(self, factor):
            self.factor = factor

        def perturb(self, victim, obs, eps, rng):
            return obs - self.factor * eps

    rows = rb.evaluate("catch-dqn", attack=[Darken(1), Darken(2)], eps=50, episodes=2, workers=1).set_index("attack")
    assert rows.loc[["Darken:factor=1", "Darken:factor=2"], "clipped_rate"].tolist() == [0, 1]
    assert "factor=1 went" not in caplog.text
    assert "factor=2 went beyond eps 50 at 100% of catch-dqn's steps" in caplog.text
    assert "--threat" in caplog.text
