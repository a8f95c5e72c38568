"""The flags, on made-up rows and on policies built to mislead attacks."""

import numpy as np
import pytest
import torch
from support import episodes
from torch import nn

import robustbench_rl as rb
from robustbench_rl.results.summary import summarise

BASE = np.arange(20.0)
NOISE = np.array([3, -2.5] * 10)


def flags(rows):
    return {(row.attack, row.eps): row.flags for row in summarise(rows).itertuples() if row.flags}


def test_sound_rows_and_noise_raise_nothing():
    cells = [("none", 0, BASE), ("pgd", 1, BASE + NOISE), ("pgd", 2, BASE - 5), ("square", 2, BASE - 5 - NOISE)]
    assert not flags(episodes(*(("m", *cell) for cell in cells)))


def test_a_black_box_attack_must_beat_every_gradient_attack():
    cells = [("m", "fgsm", 1, BASE), ("m", "square:steps=5", 1, BASE - 2)]
    assert flags(episodes(*cells)) == {(name, 1): "black-box-wins" for name in ("fgsm", "square:steps=5", "worst")}
    assert not flags(episodes(*cells, ("m", "pgd", 1, BASE - 3)))


def test_a_return_that_rises_with_eps():
    cells = [
        ("none", 0, 0),
        ("fgsm", 1, -5),
        ("fgsm", 2, -4),
        ("fgsm", 3, -4.5),
        ("pgd", 1, 1),
        ("pgd", 2, -9),
        ("pgd", 3, -9),
    ]
    found = flags(episodes(*(("m", attack, eps, BASE + shift) for attack, eps, shift in cells)))
    assert found == dict.fromkeys([("fgsm", 2), ("fgsm", 3), ("pgd", 1)], "rises-with-eps")


def test_one_episode_below_a_finished_search():
    dip = BASE - (BASE == 7)
    rows = episodes(("m", "absolute-worst-case", 2, BASE), ("m", "pgd", 1, dip), ("m", "pgd", 3, dip))
    with pytest.raises(rb.UsageError, match=r"on seed 7.*at least 7.*pgd at eps 1"):
        flags(rows.assign(complete=True))
    assert not flags(rows.assign(complete=rows["seed"] != 7))


def test_few_games_and_cut_off_episodes():
    assert flags(episodes(("m", "none", 0, BASE % 9))) == {("none", 0): "few-games"}
    assert flags(episodes(("m", "none", 0, BASE)).assign(truncated=BASE < 6)) == {("none", 0): "cut-off"}
    assert not flags(episodes(("m", "none", 0, BASE % 10)).assign(truncated=BASE < 5))


class Hiding(nn.Module):
    def __init__(self, before=None, after=None):
        super().__init__()
        self.net, self.before, self.after = rb.load_model("catch-ppo").policy.module, before, after

    def forward(self, obs):
        scores = self.net(self.before(obs) if self.before else obs)
        return self.after(scores) if self.after else scores


def attacked(policy, attack, eps=60):
    return rb.evaluate(policy, env="Catch", attack=attack, eps=eps, episodes=12, workers=1).set_index("attack")


@pytest.mark.parametrize(
    "trick",
    [{"before": lambda obs: (obs * 255).round() / 255}, {"after": lambda scores: 2 * (1e5 * scores).softmax(1)}],
)
def test_standard_breaks_policies_that_hide_their_gradients(trick):
    table = attacked(Hiding(**trick), ["pgd", "standard"])
    assert table.loc[["none", "pgd"], "mean"].tolist() == [1, 1]
    assert table.loc["standard", "mean"] <= -0.8
    assert all("zero-gradients" in table.loc[name, "flags"] for name in ("pgd", "standard"))


def test_without_any_gradient_the_black_box_attack_goes_on():
    table = attacked(Hiding(before=lambda obs: (obs * 255).byte() / 255), ["pgd", "square"])
    assert [cell.attack for cell in table.attrs["inapplicable"]] == ["pgd"]
    assert table.loc["square", "mean"] < 0


def test_misleading_gradients_lose_to_the_black_box_attack():
    table = attacked(Hiding(before=lambda obs: 2 * obs.detach() - obs), ["fgsm", "square"])
    assert "black-box-wins" in table.loc["fgsm", "flags"]
    assert "zero-gradients" not in table.loc["fgsm", "flags"]


class Jittery(rb.Policy):
    def __init__(self, averaged):
        super().__init__()
        self.net, self.averaged = Hiding(), averaged

    def scores(self, obs, state):
        return self.net(obs)

    def act(self, obs, state, rng):
        return self.net(obs + 0.01 * rng.uniform(*obs.shape[1:])).argmax(1), state


@pytest.mark.parametrize("averaged", [False, True])
def test_a_random_policy_must_average_its_scores(averaged):
    assert ("unaveraged" in attacked(Jittery(averaged), "fgsm").loc["fgsm", "flags"]) != averaged


def test_gradients_that_are_zero_where_bounds_prove_safety_raise_nothing():
    constant = nn.Sequential(nn.Flatten(), nn.Linear(576, 3))
    with torch.no_grad():
        constant[1].weight.zero_()
    assert "zero-gradients" not in attacked(constant, "fgsm").loc["fgsm", "flags"]
