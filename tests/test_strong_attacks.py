"""APGD, Square, steering and lookahead."""

import itertools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from PIL import Image
from support import flip_rate, frames_of, perturb, runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl.attacks import apgd as losses
from robustbench_rl.attacks.apgd import checkpoints
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.attacks.steering import Steer
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.catch import Catch
from robustbench_rl.envs.random_play import effects_of
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.play.branches import Branching
from robustbench_rl.specs.attacks import suites

WHITE_BOX = ["apgd-ce", "apgd-margin", "apgd-t", "minbest", "minq", "effect"]


@pytest.mark.parametrize("attack", WHITE_BOX)
def test_the_closed_form_optimum_on_a_linear_policy(attack):
    policy, obs = nn.Linear(30, 2), torch.rand(9, 30)
    action = policy(obs).argmax(1)
    best = (obs + 0.1 * (policy.weight[1 - action] - policy.weight[action]).sign()).clamp(0, 1)
    torch.testing.assert_close(perturb(attack, runner_for(policy, obs), obs, 25.5), best)


def test_square_finds_the_flips_of_a_small_linear_policy_without_gradients():
    policy, obs = nn.Linear(6, 2).requires_grad_(False), torch.rand(60, 6)
    policy.bias -= policy(obs).mean(0)
    runner = runner_for(policy, obs)
    optimum = flip_rate(runner, obs, perturb("fgsm", runner, obs, 20))
    runner.search = None
    assert 0.2 < flip_rate(runner, obs, perturb("square", runner, obs, 20)) == optimum < 0.9


def test_apgd_shrinks_its_step_onto_an_optimum_inside_the_box():
    class Bowl(nn.Module):
        def forward(self, obs):
            return torch.stack([1 + (obs - 0.53).square().sum(1), 0 * obs[:, 0]], 1)

    obs = torch.full((4, 5), 0.5)
    assert (perturb("apgd-ce:steps=100", runner_for(Bowl(), obs), obs, 51) - 0.53).abs().max() < 0.004
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_the_losses_on_a_worked_example():
    scores, best = torch.tensor([[4.0, 2, 0, -2]]), torch.tensor([0])
    assert losses.logit_ratio(scores, best).item() == -0.5
    assert losses.logit_ratio(7 * scores + 3, best).item() == -0.5
    assert losses.targeted_logit_ratio(scores, torch.tensor([3])).item() == pytest.approx(-6 / 5)
    assert losses.expected_regret(torch.zeros(1, 4), scores).item() == 3


def test_the_targeted_attack_reaches_the_lowest_scored_action_that_can_win():
    policy, obs = nn.Linear(3, 3), torch.full((1, 3), 0.5)
    policy.weight.data, policy.bias.data = torch.eye(3), torch.tensor([0.3, 0.25, 0.0])
    for eps, expected in ((5, 0), (25, 1), (51, 2)):
        assert policy(perturb("apgd-t", runner_for(policy, obs), obs, eps)).argmax() == expected


@given(attack=st.sampled_from([*WHITE_BOX, "square"]), eps=st.floats(0.01, 255), seed=st.integers(0, 1000))
def test_attacks_stay_inside_the_box(attack, eps, seed):
    torch.manual_seed(seed)
    policy = nn.Sequential(nn.Flatten(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 5))
    obs = torch.rand(5, 2, 3, 4).mul(1.5).sub(0.25).clamp(0, 1)
    seen = perturb(f"{attack}:steps=4", runner_for(policy, obs), obs, eps)
    assert (seen - obs).abs().max() <= eps / 255 + 1e-6
    assert 0 <= seen.min() <= seen.max() <= 1


@pytest.mark.parametrize("attack", ["apgd-t:steps=6", "minq:steps=6", "square:steps=20", Steer(6), Steer(6, 0)])
def test_a_row_does_not_depend_on_its_batch(attack):
    model = rb.load_model("catch-dqn")
    obs = frames_of(model, 21)
    runner = runner_for(model.policy, obs)
    together = perturb(attack, runner, obs, 10)
    for rows in (1, 13):
        assert torch.equal(perturb(attack, runner, obs[:rows], 10), together[:rows])


def test_equivalent_actions_are_found_or_declared():
    assert effects_of(EnvSpec(id="procgen:fruitbot")) == (0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 1, 1, 1, 1, 1)
    assert effects_of(EnvSpec(id="Catch")) == (0, 1, 2)
    assert effects_of(EnvSpec(id="Catch", effects=(7, 4, 7))) == (0, 1, 0)
    with pytest.raises(rb.UsageError, match="must list 3"):
        describe(EnvSpec(id="Catch", effects=(0, 1)))


def test_the_effect_attack_passes_over_a_flip_that_changes_nothing():
    policy, obs = nn.Linear(3, 3), torch.full((1, 3), 0.5)
    policy.weight.data, policy.bias.data = torch.eye(3), torch.tensor([0.3, 0.29, 0.0])
    runner, scores = runner_for(policy, obs), policy(obs).detach()
    victim = rb.Victim(scores, scores > -1, runner, None, EnvSpec(id="Catch", effects=(0, 0, 1)))
    assert policy(perturb("pgd", runner, obs, 51)).argmax() == 1
    assert policy(Steer().perturb(victim, obs, torch.full((1, 1), 0.2), None)).argmax() == 2


@pytest.mark.parametrize("game", ["PushBlock", "ALE/Pong-v5", "procgen:fruitbot"])
def test_trying_branches_leaves_the_game_as_it_would_be(game):
    tree, plain, rng = Branching(make_env(EnvSpec(id=game))), make_env(EnvSpec(id=game)), np.random.default_rng(0)
    assert np.array_equal(tree.reset(3), plain.reset(3))
    played = []
    for kept in (0, 2, 1, 2):
        paths, seen = rng.integers(plain.actions, size=(3, 7)).tolist(), []
        for path in paths:
            tree.go_back_to(played)
            seen.append([tree.step(action) for action in path])
        played += paths[kept][:5]
        tree.go_back_to(played)
        tree.keep()
        for action, step in zip(paths[kept][:5], seen[kept], strict=False):
            np.testing.assert_equal(tuple(plain.step(action)), tuple(step))


def rows(model="catch-dqn-bcl", **settings):
    return rb.evaluate(
        model, per_episode=True, **{"attack": "lookahead", "eps": 35, "workers": 1, "episodes": 10} | settings
    )


def test_lookahead_is_below_pgd_and_the_same_however_it_is_run(monkeypatch):
    expected = rows(attack="lookahead:horizon=4", cache=False, skip_certified=False)
    assert_frame_equal(rows(attack="lookahead:horizon=4"), expected)
    monkeypatch.setattr(Catch, "has_snapshots", False)
    assert_frame_equal(
        rows(attack="lookahead:horizon=4", episodes=4), expected.query("episode < 4").reset_index(drop=True)
    )
    assert expected.query("eps > 0")["return"].mean() < rows(attack="pgd").query("eps > 0")["return"].mean() - 0.5


def test_lookahead_changes_nothing_that_it_cannot_force():
    found = rows(eps="0.01/255", episodes=4)
    assert found.query("eps > 0")["trace"].tolist() == found.query("eps == 0")["trace"].tolist()


class Unseeded(gymnasium.Env):
    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 1, (2,))
    clock = itertools.count()

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return np.full(2, next(self.clock) % 997 / 997, np.float32), 0.0, False, False, {}


def test_lookahead_refuses_a_game_that_ignores_its_seed():
    gymnasium.register("Unseeded-v0", Unseeded, max_episode_steps=40)
    with pytest.raises(rb.UsageError, match="does not repeat from its seed"):
        rows(nn.Linear(2, 2), env="Unseeded-v0", eps=255, episodes=1)


def test_whole_pixels():
    class Recording(rb.Policy):
        deterministic = True

        def scores(self, obs, state):
            return obs.flatten(1)[:, :3]

        def act(self, obs, state, rng):
            in_the_game = obs.flatten(1).median(1).values < 0.2  # the check before the run shows noise
            shown.extend((obs[in_the_game, 0, 0, 0] * 255).tolist())
            return torch.zeros(len(obs), dtype=torch.long), state

    shown = []
    whole = rows(Recording(), env="Catch", attack="random", eps=2.9, whole_pixels=True, episodes=4, seed=1)
    assert {value for value in np.round(shown, 3) if value < 100} == {30, 31, 32, 33, 34}
    assert whole["protocol"][0] != rows(attack="none", episodes=1, seed=1)["protocol"][0]
    with pytest.raises(rb.UsageError, match="whole pixel values even when clean"):
        rows("cartpole-muzero", whole_pixels=True)


@pytest.mark.parametrize("name", suites())
def test_suites_name_their_attacks_as_result_files_do(name):
    for space in ("discrete", "box"):
        labels = {named.label for named in resolve_attacks([name]) if space in {game.space for game in named.games}}
        assert labels == set(suites(space)[name])


@pytest.mark.parametrize("attack", ["pgd", "lookahead:horizon=3"])
def test_watch_shows_the_episode_that_evaluate_scores(attack, cli):
    said = cli(f"watch --model catch-dqn-bcl --attack {attack} --eps 35 --seed 2 --out a.gif").out
    assert (
        f"11 steps, with a return of {rows(attack=attack, seed=2, episodes=1).query('eps > 0')['return'].item():g}."
        in said
    )
    with Image.open("a.gif") as gif:
        assert gif.n_frames == 11
        true, attacked = (np.asarray(gif.convert("L"), int)[20:188, left : left + 168] for left in (6, 180))
    assert np.unique(true).tolist() == pytest.approx([32, 224], abs=2)  # a GIF has only 256 colours
    assert np.abs(true - attacked).max() == pytest.approx(35, abs=3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--attack bcl", "one attack"), ("--out no/a.gif", "folder that exists")],
)
def test_mistakes_in_watch(flags, cause, cli):
    assert cause in cli(f"watch --model catch-dqn {flags}", code=2).err
    assert not list(Path().glob("*.gif"))
