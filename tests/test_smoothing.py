"""Policy smoothing and its certificate, against games whose answer is known."""

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

import robustbench_rl as rb
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.smoothing import SmoothedPolicy
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.results.smoothing import certified_return
from robustbench_rl.specs.training import Settings

RAW = {"inputs": "raw", "eps_unit": "raw", "workers": 1}


class Threshold(gymnasium.Env):
    """The agent wins if it sees a positive number. The true one is 1."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {}


def sign_policy():
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])
    return layer


@pytest.mark.parametrize("episodes", [30, 1000])
def test_the_bound_holds_in_95_percent_of_trials(episodes):
    """The return is a rising function of one noisy number, so the best attack lowers that, and the bound is tight."""
    rng, ratio = np.random.default_rng(0), 0.8
    for payoff, truth in ((lambda seen: 1.0 * (seen > -1), norm.cdf(1 - ratio)), (norm.cdf, norm.cdf(-ratio / 2**0.5))):
        bounds = np.array([certified_return(payoff(rng.normal(size=episodes)), 0, ratio) for _ in range(400)])
        assert (bounds <= truth).mean() >= 0.95
        assert bounds.mean() > truth - 2.5 / episodes**0.5


def test_the_bound_starts_from_the_least_return():
    returns = np.linspace(-3, 5, 500)
    assert certified_return(returns, -10, 50) == pytest.approx(-10)
    assert certified_return(returns + 7, -3, 1) == pytest.approx(certified_return(returns, -10, 1) + 7)


def test_a_certified_return_lies_just_under_what_the_best_attack_leaves():
    played = {"env": Threshold, "smooth": 0.5, "threat": "l2-episode", "eps": [0.25, 0.5], "max_steps": 1, **RAW}
    played["out"] = "run"
    rb.certify(sign_policy(), least_return=0, episodes=3000, **played)
    table = rb.evaluate(sign_policy(), attack="pgd:steps=10", episodes=3000, **played).set_index(["attack", "eps"])
    assert table.loc[("none", 0), "mean"] == pytest.approx(norm.cdf(2), abs=0.01)
    for eps in (0.25, 0.5):
        truth, bound = norm.cdf((1 - eps) / 0.5), table.loc["certified-return", eps]
        assert truth - 0.06 < bound["mean"] == bound["lower_bound"] < truth
        assert table.loc[("pgd:steps=10", eps), "mean"] == pytest.approx(truth, abs=0.025)
    assert (
        rb.merge_results("run").query("kind == 'smoothed'")["mean"].tolist()
        == table.loc["certified-return", "mean"].tolist()
    )
    assert (rb.compare("run", "run")["verdict"] == "same").all()


def test_the_least_return_is_asked_for_and_checked():
    played = {"env": Threshold, "smooth": 2, "threat": "l2-episode", "eps": 1, "episodes": 50, **RAW}
    with pytest.raises(rb.UsageError, match="Give that with --least-return"):
        rb.certify(sign_policy(), **played)
    with pytest.raises(rb.UsageError, match=r"--least-return 0\.5 is false"):
        rb.certify(sign_policy(), least_return=0.5, **played)


def test_a_policy_without_gradients_is_certified_too():
    table = rb.certify("catch-muzero", smooth=10, threat="l2-episode", eps=5, episodes=40, workers=1)
    assert table["model"].unique().tolist() == ["catch-muzero:smooth=10"]
    assert -1 < table["lower_bound"].max() < table["mean"].max()


STACKED = describe(EnvSpec(id="CartPole-v1", frames=3, eps_unit="raw"))


def test_a_frame_gets_noise_once_and_older_frames_cannot_be_changed():
    class Spy(rb.Policy):
        def scores(self, obs, state):
            seen.append(obs)
            return obs[:, :2]

    seen, policy = [], SmoothedPolicy(Spy(), 0.2, STACKED)
    state = torch.stack([policy.initial_state()] * 500)
    for step, older in enumerate((0, 100)):
        obs = torch.cat([torch.full((500, 8), float(older)), torch.zeros(500, 4)], 1)
        _, state = policy.act(obs, state, Draws.keyed([(row, step) for row in range(500)]))
    assert torch.equal(seen[1][:, :8], seen[0][:, 4:])
    assert [float(seen[0].std()), float(seen[1][:, 8:].std())] == pytest.approx([0.2, 0.2], rel=0.05)


def test_training_adds_the_same_kind_of_noise():
    def first_steps(sigma):
        envs = VectorEnv(STACKED.spec, 200, Settings(smooth=sigma), np.random.default_rng(0))
        return envs.obs, envs.step(np.zeros(200, int)).next_obs

    noise = [noisy - true for noisy, true in zip(first_steps(0.2), first_steps(0), strict=True)]
    np.testing.assert_allclose(noise[1][:, :8], noise[0][:, 4:], atol=1e-6)
    assert [noise[0].std(), noise[1][:, 8:].std()] == pytest.approx([0.2, 0.2], rel=0.08)


def test_smoothing_stays_part_of_a_model(cli):
    cli("train --agent ppo --env CartPole-v0 --eps-unit raw --frames 2 --smooth 0.3 --steps 64 --out first")
    cli("train --from first --steps 64 --out second")
    assert rb.load_model("second").smooth == 0.3
    assert rb.load_model("second", smooth=0).name == "second:smooth=0"
    assert "smoothed in its own unit" in cli("evaluate --model second --eps-unit 255", code=2).err
