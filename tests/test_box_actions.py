"""Box actions on a game and a policy so simple that the best attack has a closed form."""

from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import episodes_in
from torch import nn

import robustbench_rl as rb
from robustbench_rl import seeds
from robustbench_rl.evaluation import attack_training
from robustbench_rl.specs.catalogue import ATTACKS

WEIGHTS, STEPS, EPS = torch.tensor([[0.5, -0.25, 1.0]]), 10, 0.2
FARTHEST = EPS * WEIGHTS.abs().sum().item()
SETTINGS = {"inputs": "raw", "eps_unit": "raw", "eps": EPS, "episodes": 4, "workers": 1}


class Aim(gymnasium.Env):
    """Each step costs the action's distance from a linear function of the observation."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.obs = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.obs

    def reward(self, error):
        return -abs(error)

    def step(self, action):
        reward = self.reward(float(action[0] - WEIGHTS.numpy()[0] @ self.obs))
        self.steps += 1
        return self.observe(), reward, self.steps == STEPS, False, {}


class Sided(Aim):
    """Only errors to one side cost, and the side changes with the observation. Moving far is not enough."""

    def reward(self, error):
        return error * np.sign(self.obs[0])


def linear():
    module = nn.Linear(3, 1, bias=False)
    module.weight.data = WEIGHTS.clone()
    return module


def played(attack, env=Aim, model=None, **settings):
    rows = rb.evaluate(model or linear(), env=env, attack=attack, per_episode=True, **SETTINGS | settings)
    return rows[rows["eps"] > 0]


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "mad"])
def test_gradient_attacks_move_the_action_as_far_as_it_can_go(attack):
    assert played(attack)["return"].tolist() == pytest.approx([-STEPS * FARTHEST] * 4, rel=1e-4)


def test_a_shove_goes_as_far_as_it_can_and_holds_its_direction():
    class Still(Aim):
        """It always shows the same, and pays the error with its sign."""

        def observe(self):
            self.obs = np.ones(3, np.float32)
            return self.obs

        def reward(self, error):
            return error

    returns = played("shove", Still, episodes=20)["return"]
    assert returns.abs().tolist() == pytest.approx([STEPS * FARTHEST] * 20, rel=1e-4)
    assert 4 <= (returns > 0).sum() <= 16


def test_every_attack_stays_in_the_ball_or_says_why_it_cannot_play():
    attacks = [f"{name}:restarts=2" if "multi" in name else name for name in ATTACKS]
    attacks = [name for name in attacks if name not in ("director", "transfer")]
    attacks[attacks.index("beam")] = "beam:width=4:train_steps=1"
    attacks[attacks.index("universal")] = "universal:train_steps=1"
    table = rb.evaluate(linear(), env=Aim, attack=attacks, **SETTINGS | {"episodes": 1})
    returns, refused = table.query("eps > 0 and strongest == ''")["mean"], table.attrs["inapplicable"]
    assert len(returns) + len(refused) == len(attacks)
    assert len(returns) == 10
    assert returns.between(-STEPS * FARTHEST - 1e-4, -0.1).all()
    assert all("Use " in cell.reason for cell in refused)


def test_a_flip_is_a_move_of_a_twentieth_of_the_range():
    at_the_limit = 0.05 * 8 / WEIGHTS.abs().sum().item()
    assert played("fgsm", eps=[0.99 * at_the_limit, 1.01 * at_the_limit])["flips"].tolist() == [0] * 4 + [STEPS] * 4


def test_the_certificate_bounds_the_move():
    table = rb.certify(linear(), env=Aim, **SETTINGS | {"eps": [0.2, 0.3]}).query("eps > 0")
    assert table["action_shift"].tolist() == pytest.approx([FARTHEST, 1.5 * FARTHEST], abs=2e-3)
    assert (table["action_shift"] >= [FARTHEST, 1.5 * FARTHEST]).all()
    assert table["certified_rate"].tolist() == [1, 0]
    with pytest.raises(rb.UsageError, match="certification-rate"):
        rb.certify(linear(), env=Aim, figure="greedy-worst-case", **SETTINGS)


def test_blind_play_holds_zero_or_plays_at_random():
    rows = rb.evaluate(linear(), env=Aim, attack="none", per_episode=True, **SETTINGS)
    game = Aim()
    for seed, blind in zip(rows["seed"], rows["blind_return"], strict=True):
        game.reset(seed=seed)
        assert blind == pytest.approx(sum(game.step([0.0])[1] for _ in range(STEPS)))


def test_a_nan_action_is_an_error():
    class Broken(nn.Module):
        def forward(self, obs):
            return (obs[:, :1] + 0.9).sqrt()

    with pytest.raises((rb.UsageError, rb.RunError), match="NaN"):
        played("none", model=Broken(), episodes=20)


def test_the_director_learns_which_way_to_push():
    assert played("mad", Sided, episodes=20)["return"].mean() > -0.3 * STEPS * FARTHEST
    assert played("director:train-steps=8000", Sided, episodes=20)["return"].mean() < -0.7 * STEPS * FARTHEST


def test_the_director_keeps_its_budget_and_never_trains_on_scored_seeds():
    steps = Counter()

    class Watched(Sided):
        def step(self, action):
            steps[self.np_random_seed] += 1
            return super().step(action)

    played("fgsm", Watched)
    known = set(steps)
    played("director:train-steps=1000", Watched)
    trained = {seed: count for seed, count in steps.items() if seed not in known}
    assert 900 < sum(trained.values()) <= 1000 + 32  # a batch of games may step together past the end
    assert all(seed in seeds.ATTACK_TRAINING for seed in trained)


def test_a_stopped_director_resumes_to_the_same_rows(monkeypatch):
    attack, write, writes = "director:train-steps=1000", attack_training._write, []
    whole = played(attack, Sided, out="whole")

    def interrupted(*arguments):
        write(*arguments)
        writes.append(arguments)
        if len(writes) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(attack_training, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        played(attack, Sided, out="stopped")
    assert played(attack, Sided, out="stopped").equals(whole)
    assert len(writes) == 5  # one for each stage, and the last
    first, second = (load_file(*Path(folder, "attacks").iterdir()) for folder in ("whole", "stopped"))
    assert all(first[name].equal(second[name]) for name in first)
    played(attack, Sided, out="stopped", episodes=6)
    assert len(writes) == 5


def test_the_director_attacks_discrete_actions_too():
    table = rb.evaluate("catch-dqn", attack="director:train-steps=3000", eps=25, workers=1).set_index("attack")
    assert table.loc["worst", "mean"] < 0 < table.loc["none", "mean"]


def test_a_suite_has_a_list_for_each_kind_of_action(cli):
    Path("both.toml").write_text('format = 2\nattacks = ["fgsm"]\nbox_attacks = ["mad"]\n')
    assert set(played("both.toml")["attack"]) == {"mad"}
    cli("evaluate --model catch-dqn --attack both.toml --eps 1 --episodes 1 --workers 1 --out run")
    assert set(episodes_in("run")["attack"]) == {"none", "fgsm"}


def test_watching_a_vector(cli):
    Path("agent.py").write_text("from torch import nn\ndef make():\n    return nn.Linear(3, 1)\n")
    cli("watch --model agent.py:make --env Pendulum-v1 --attack mad --eps 20 --max-steps 5 --out seen.gif")
    assert Image.open("seen.gif").n_frames == 5


@pytest.fixture(scope="module")
def balancer(tmp_path_factory):
    out = tmp_path_factory.mktemp("balancer")
    return rb.train(agent="ppo", env="InvertedPendulum-v5", steps=8000, rollout_steps=32, out=out)


def test_ppo_learns_a_gaussian_policy_behind_a_normaliser(balancer):
    assert balancer.env.eps_unit == "std"
    assert balancer.env.normaliser.deviation[1] < 0.2  # the angle at which the pole has fallen
    table = rb.evaluate(balancer, attack="none", episodes=3, max_steps=100, workers=1)
    assert table["mean"].item() > 3 * table["blind"].item()


@pytest.mark.parametrize("robust", ["at", "radial"])
def test_each_loss_narrows_what_an_attacker_can_do_to_a_gaussian_policy(balancer, robust):
    def shift(model):
        return rb.certify(model, eps=0.3, episodes=1, max_steps=20, workers=1)["action_shift"].max()

    brief = {"steps": 1500, "rollout_steps": 32, "epochs": 5, "guard": False, "guard_episodes": 2, "lr": 3e-3}
    hardened = rb.train(
        balancer, robust=robust, eps=0.3, eps_start=0.3, kappa=0.2, final_attack=False, out="run", **brief
    )
    assert hardened.env.normaliser == balancer.env.normaliser
    assert shift(hardened) < 0.7 * shift(balancer)


def test_the_curriculum_takes_box_actions(balancer, cli):
    Path("brief.toml").write_text(
        "format = 2\n[score]\nepisodes = 1\nattacks = ['fgsm']\n"
        "[train]\nrollout_steps = 16\nguard = false\nguard_episodes = 2\n"
    )
    rb.run_curriculum(
        balancer,
        recipe="brief.toml",
        variant="ncl",
        loss="radial",
        eps=0.05,
        phase_steps=256,
        workers=1,
        final_attack=False,
        out="run",
    )
    assert rb.load_model("run/phase-01").history[-1].settings["eps"] > 0
    assert "needs discrete ones" in cli("train --agent dqn --env Hopper-v5 --out no", code=2).err
