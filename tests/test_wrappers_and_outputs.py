"""Whatever a game's wrappers and masks or a module's output hold is used, refused by name or asked for."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import wrappers
from support import PUSH, SHORT, balancer, pole, pole_episodes
from torch import nn

import robustbench_rl as rb
from robustbench_rl.user_code.fingerprints import fingerprint
from robustbench_rl.user_code.imports import is_installed


class Repeated(gymnasium.Wrapper):
    def step(self, action):
        obs, first, *ends, info = self.env.step(action)
        return (obs, first / 10, *ends, info) if any(ends) else self.env.step(action)


class Penalised(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 3, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        lambda game: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(game, 0, 0.1)),
        lambda game: wrappers.TransformReward(game, lambda reward: reward - 5),
        Repeated,
    ],
)
def test_the_return_is_the_games_own(wrap):
    assert set(pole_episodes(balancer(), lambda: wrap(pole()))["return"]) == {SHORT}


def test_a_wrapper_that_pays_otherwise_is_asked_about():
    def game():
        return Penalised(pole())

    with pytest.raises(rb.UsageError, match=r"Penalised.*--score game.*--score wrapped"):
        pole_episodes(balancer(), game)
    own, wrapped = (pole_episodes(balancer(), game, score=score) for score in ("game", "wrapped"))
    assert (set(own["return"]), set(wrapped["return"])) == ({SHORT}, {-2 * SHORT})
    assert own["protocol"][0] != wrapped["protocol"][0]


def test_training_learns_from_the_wrappers_rewards_and_reports_the_games():
    def weights(scale):
        def game():
            return wrappers.TransformReward(pole(), lambda reward: scale * reward)

        brief = {"steps": 400, "learning_starts": 50, "rewards": "raw", "threads": 1}
        model = rb.train(agent="dqn", env=game, out=f"run{scale}", **brief)
        assert float(Path(f"run{scale}/curve.csv").read_text().splitlines()[-1].split(",")[2]) >= 8
        return model.sha256

    assert weights(0.01) != weights(0.02)


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean = np.zeros(4)

    def observation(self, obs):
        self.running_mean = 0.99 * self.running_mean + 0.01 * obs
        return (obs - self.running_mean).astype(np.float32)


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, Centred])
def test_running_statistics_are_refused(wrapper):
    with pytest.raises(rb.UsageError, match=f"{wrapper.__name__}, whose statistics change"):
        pole_episodes(balancer(), lambda: wrapper(pole()), eps_unit="raw")


def test_frozen_statistics_are_used():
    def game():
        normalised = wrappers.NormalizeObservation(pole())
        normalised.obs_rms.var, normalised.update_running_mean = np.full(4, 9.0), False
        return normalised

    assert set(pole_episodes(balancer(), game, eps_unit="raw")["return"]) == {SHORT}


class Returning(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.layer, self.form = balancer(), form

    def forward(self, obs, state=None):
        return self.form(self.layer(obs))


FORMS = {
    "softmax": lambda z: F.softmax(z, -1),
    "by hand": lambda z: (z - z.amax(1, keepdim=True)).exp() / (z - z.amax(1, keepdim=True)).exp().sum(1, keepdim=True),
    "with no state": lambda z: (z, None),
    "after a value": lambda z: (z[:, :1], torch.softmax(z, 1)),
    "dict": lambda z: {"value": z.sum(1), "logits": z},
    "distribution": lambda z: (torch.distributions.Categorical(probs=z.softmax(1)), z[:, 0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_output_plays_and_is_attacked_as_its_logits(form):
    settings = {"attack": "fgsm", "eps": 4, "actions": "sampled"}
    expected = pole_episodes(balancer(), **settings)
    assert expected["flips"].sum() > 0
    assert pole_episodes(Returning(FORMS[form]), **settings)["trace"].tolist() == expected["trace"].tolist()


def test_a_policys_probabilities_are_read_as_logits_too():
    class Actor(rb.Policy):
        def scores(self, obs, state):
            return (obs @ torch.stack([-PUSH, PUSH], 1)).softmax(1)

    assert set(pole_episodes(Actor(), actions="sampled")["return"]) == {SHORT}


@pytest.mark.parametrize("form", [lambda z: (z, z.tanh()), lambda z: (z, {"hidden": z})])
def test_a_second_output_that_may_be_a_memory_is_refused(form):
    with pytest.raises(rb.UsageError, match="returns several things"):
        pole_episodes(Returning(form))


@pytest.mark.parametrize("module", [nn.Sequential(balancer(), nn.Softmax(1)), Returning(FORMS["after a value"])])
def test_a_final_softmax_is_certified_by_its_logits(module):
    settings = {"env": pole, "inputs": "raw", "figure": "certification-rate", "eps": 2, "episodes": 2, "workers": 1}
    rates = [rb.certify(each, **settings)["certified_rate"].max() for each in (module, balancer())]
    assert 0 < rates[0] == rates[1] < 1


def test_an_actor_that_ends_in_a_softmax_trains_and_opens_again():
    Path("actor.py").write_text(
        "from torch import nn\n"
        "def make():\n    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.Softmax(1))\n"
    )
    for steps in (64, 128):
        trained = rb.train("actor.py:make", agent="ppo", env="CartPole-v1", steps=steps, rollout_steps=8, out="run")
    obs = torch.rand(5, 4)
    scores = rb.load_model("run").policy.scores(obs, None)
    assert torch.equal(scores, trained.policy.scores(obs, None))
    assert not torch.allclose(scores.sum(1), torch.ones(5))


class Doors(gymnasium.Env):
    """The higher a door's number, the more it pays. One is locked."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.arange(3) != seed % 3
        return np.float32([1]), {"action_mask": self.open.astype(np.int8)}

    def step(self, action):
        return np.float32([1]), float(action if self.open[action] else -9), True, False, {"action_mask": np.zeros(3)}


def test_a_games_masks_are_asked_about():
    greedy = nn.Linear(1, 3, bias=False)
    greedy.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
    with pytest.raises(rb.UsageError, match=r"--masks.*--no-masks"):
        pole_episodes(greedy, Doors)
    assert pole_episodes(greedy, Doors, masks=True)["return"].tolist() == [2, 2, 1]
    assert pole_episodes(greedy, Doors, masks=False)["return"].tolist() == [2, 2, -9]


def test_a_factory_can_wrap_our_games():
    def wrapped():
        return wrappers.TransformReward(gymnasium.make("robustbench_rl/Catch-v0"), lambda reward: 10 * reward)

    module = rb.load_model("catch-ppo").policy.module
    settings = {"attack": "fgsm", "eps": 25, "inputs": "unit"}
    through_gymnasium, direct = (
        pole_episodes(module, env, **settings)[["return", "game"]] for env in (wrapped, "Catch")
    )
    assert through_gymnasium.equals(direct)


def test_a_c_extensions_object_and_a_library_in_any_folder(tmp_path, monkeypatch):
    class Nameless(type):
        @property
        def __module__(cls):
            raise AttributeError

    assert fingerprint([Nameless("Link", (), {})()])["code"]
    (tmp_path / "engine-1.0.dist-info").mkdir()
    (tmp_path / "engine-1.0.dist-info/RECORD").write_text("engine/core.py,,\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert is_installed(tmp_path / "engine/core.py")
    assert not is_installed(tmp_path / "mine.py")


def test_a_policy_that_was_trained_on_the_games_own_values_is_not_played_on_others():
    class Dividing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = rb.load_model("catch-dqn").policy.module.decision_layers()

        def forward(self, obs):
            return self.layers(obs / 255)

    for module, game, best in ((balancer(), pole, SHORT), (Dividing(), "Catch", 1)):
        with pytest.raises(rb.UsageError, match="--inputs raw or --inputs unit"):
            pole_episodes(module, game, inputs=None)
        assert set(pole_episodes(module, game)["return"]) == {best}
        assert pole_episodes(module, game, inputs="unit", episodes=10)["return"].mean() < best
