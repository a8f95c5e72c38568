"""Ordinary ways to write a policy give the right number, or a message that names the cause."""

import io
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from support import catch_mlp, episodes_in, frames_of
from torch import nn

import robustbench_rl as rb
from robustbench_rl.bounds.lirpa import auto_lirpa

OUTCOME = ["eps", "seed", "return", "flips", "trace"]


def rows(model, **settings):
    chosen = {"env": "Catch", "attack": "pgd:steps=3", "eps": 8, "episodes": 6, "workers": 1, "precision": "fp32"}
    return rb.evaluate(model, per_episode=True, **chosen | settings)[OUTCOME]


class Around(nn.Module):
    """catch-dqn, behind `before` and followed by `after`."""

    def __init__(self, before=lambda obs: obs, after=lambda scores: scores):
        super().__init__()
        self.agent, self.before, self.after = rb.load_model("catch-dqn").policy.module, before, after

    def forward(self, obs):
        return self.after(self.agent(self.before(obs)))


@pytest.mark.parametrize(
    ("parts", "settings"),
    [
        ({"before": lambda obs: obs.mul_(2) / 2}, {}),
        ({"after": torch.squeeze}, {"episodes": 1}),
        ({"before": lambda obs: obs / 255}, {"inputs": "raw", "attack": "random"}),
    ],
)
def test_the_same_function_gives_the_same_rows(parts, settings):
    expected = rows(Around(), **{key: value for key, value in settings.items() if key != "inputs"})
    assert_frame_equal(rows(Around(**parts), **settings), expected)


def test_a_policy_that_changes_its_input_can_be_hardened():
    settings = {"env": "Catch", "agent": "dqn", "robust": "at", "eps": 2, "steps": 96, "guard": False}
    plain, in_place = (
        rb.train(Around(before), final_attack=False, out=name, **settings).policy.module.state_dict()
        for name, before in (("plain", lambda obs: obs * 2 / 2), ("in_place", lambda obs: obs.mul_(2) / 2))
    )
    torch.testing.assert_close(in_place, plain, rtol=0, atol=0)


def test_a_policy_on_the_wrong_range_is_refused_or_else_flagged_with_a_hint(caplog):
    with pytest.raises(rb.UsageError, match="--inputs raw"):
        rb.evaluate(Around(lambda obs: obs / 255), env="Catch", attack="none", workers=1)
    table = rb.evaluate(Around(lambda obs: obs * 0), env="Catch", attack="none", workers=1)
    assert "no-better-than-blind" in table["flags"].item()
    assert "--inputs unit" in caplog.text
    assert rb.evaluate(Around(), env="Catch", attack="none", workers=1)["flags"].item() == ""


def test_the_blind_column_is_the_best_blind_player_on_the_same_seeds():
    def constant(action):
        policy = catch_mlp()
        policy[-1].bias.data[action] = 1e3
        return rb.evaluate(policy, env="Catch", attack="none", episodes=40, workers=1)["mean"].item()

    rb.evaluate("catch-dqn", attack="fgsm", eps=1, episodes=3, workers=1, out="run")
    table = rb.evaluate("catch-dqn", attack="fgsm", eps=1, episodes=40, workers=1, out="run")
    random_play = episodes_in("run")["random_return"].mean()
    assert table["blind"].tolist() == pytest.approx([max(*map(constant, range(3)), random_play)] * 3)


def leaning():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0, 0, 0], [0, 0.3, 6, 1.5]])
    return layer


@pytest.mark.parametrize("settings", [{}, {"obs_low": [-0.01], "obs_high": [0.01]}, {"eps_unit": "raw"}])
def test_raw_inputs_give_the_return_of_a_plain_loop_whatever_the_range(settings):
    env, policy, expected = gymnasium.make("CartPole-v1"), leaning(), []
    for seed in range(3):
        (obs, _), actions, over = env.reset(seed=seed), [], False
        while not over and len(actions) < 150:
            actions.append(int(policy(torch.tensor(obs)).argmax()))
            obs, _, over, _, _ = env.step(actions[-1])
        expected.append(len(actions))
    found = rows(policy, env="CartPole-v1", inputs="raw", attack="none", episodes=3, max_steps=150, **settings)
    assert found["return"].tolist() == expected == [150] * 3


def test_eps_in_the_games_units_moves_each_value_by_that_much_and_is_its_own_protocol():
    moved = []

    class Watch(rb.Attack):
        needs_gradients = False

        def perturb(self, victim, obs, eps, rng):
            moved.append(float(eps.max()))
            return obs + 1e3

    class Spy(nn.Module):
        def forward(self, obs):
            shown.append(obs.clone())
            return obs[:, :2]

    shown, settings = [], {"env": "CartPole-v1", "inputs": "raw", "episodes": 1, "max_steps": 1, "workers": 1}
    table = rb.evaluate(Spy(), attack=Watch(), eps=3, skip_certified=False, eps_unit="raw", **settings)
    first, _ = gymnasium.make("CartPole-v1").reset(seed=0)
    expected = np.minimum(first + 3, [4.8, np.inf, 0.41887903, np.inf])  # only finite bounds clip
    assert any(np.allclose(batch[0], expected) for batch in shown)
    assert moved[-1] == 3
    assert set(table["eps_unit"]) == {"raw"}
    assert table["protocol"][0] != rb.evaluate(Spy(), attack="none", **settings)["protocol"][0]


def test_one_of_our_models_plays_alike_in_another_unit():
    settings = {"attack": "none", "episodes": 3, "max_steps": 40, "search": "direct", "env": None}
    assert_frame_equal(rows("cartpole-muzero", eps_unit="raw", **settings), rows("cartpole-muzero", **settings))
    assert_frame_equal(rows("catch-dqn", eps_unit="raw"), rows("catch-dqn"))


def test_a_card_declares_its_eps():
    source = Path(rb.__file__).parents[1] / "models" / "catch-dqn.toml"
    Path("mine.safetensors").write_bytes(source.with_suffix(".safetensors").read_bytes())
    Path("mine.toml").write_text(source.read_text().replace("format = 1", "format = 2\neps = [3]"))
    assert set(rb.evaluate("mine.toml", attack="fgsm", episodes=1, workers=1)["eps"]) == {0, 3}


def test_procgen_gives_its_own_layout_to_a_raw_policy():
    class Last(nn.Module):
        def forward(self, obs):
            assert obs.shape[1:] == (64, 64, 3)
            return obs[:, 0, :15, 2]

    model = rb.load_model(Last(), env="procgen:fruitbot", inputs="raw")
    obs = frames_of(model, 1)
    torch.testing.assert_close(model.policy.scores(obs, None), 255 * obs[:, 2, 0, :15])


class Drawing(rb.Policy):
    def __init__(self, draw):
        super().__init__()
        self.inner, self.draw = Around(), draw

    def scores(self, obs, state):
        return self.inner(obs)

    def act(self, obs, state, rng):
        return torch.tensor([self.draw() for _ in obs]), state


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(3, ())), lambda: np.random.randint(3), lambda: random.randrange(3)]
)
def test_draws_from_a_global_generator_repeat_and_count_as_random(draw):
    together = rows(Drawing(draw))
    assert together["trace"].nunique() == 6
    assert_frame_equal(rows(Drawing(draw), episodes=2), together.query("seed < 2").reset_index(drop=True))
    table = rb.evaluate(Drawing(draw), env="Catch", attack="fgsm", eps=1, episodes=2, workers=1)
    assert "unaveraged" in table["flags"].iloc[-1]


def test_draws_that_cannot_be_seeded_are_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(rb.UsageError, match="acts differently on the same input"):
        rows(Drawing(lambda: int(generator.integers(3))))


def scripted():
    torch.jit.save(torch.jit.script(catch_mlp()), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def weight_normed():
    network = catch_mlp()
    nn.utils.weight_norm(network[1])
    return network


def keeping_its_output():
    network = catch_mlp()
    network.last = network(torch.zeros(1, 1, 24, 24))
    return network


def bounded():
    return auto_lirpa().BoundedModule(catch_mlp(), torch.zeros(1, 1, 24, 24))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [scripted, weight_normed, keeping_its_output, bounded])
def test_modules_that_resist_copying_play_as_the_plain_one(make):
    expected = rows(catch_mlp(), attack="fgsm")
    torch.manual_seed(0)
    assert_frame_equal(rows(make(), attack="fgsm"), expected)


def test_what_cannot_be_sent_to_workers_is_played_here(caplog):
    assert len(rows(scripted(), attack=["fgsm", "random"], workers=2)) == 18
    assert "this process does it all" in caplog.text


class Recurrent(rb.Policy):
    """It prefers, by far, the action after the one that it last took."""

    def initial_state(self):
        return torch.zeros(3)

    def scores(self, obs, state):
        return 50 * state.roll(1, 1) + 0 * obs.flatten(1)[:, :3]

    def next_state(self, obs, state, action):
        return nn.functional.one_hot(action, 3).float()


def test_a_recurrent_policy_remembers_its_sampled_actions():
    """Only its first action is left to chance."""
    assert rows(Recurrent(), attack="none", actions="sampled", episodes=30)["trace"].nunique() == 3
    assert rows(Recurrent(), attack="none", episodes=30)["trace"].nunique() == 1


def test_a_recurrent_policy_with_its_own_act_can_be_sampled(caplog):
    class Counting(Recurrent):
        next_state = rb.Policy.next_state

        def act(self, obs, state, rng):
            return self.scores(obs, state).argmax(1), state + 1

    assert rows(Counting(), attack="none", actions="sampled")["trace"].nunique() == 6
    assert "define next_state" in caplog.text


@pytest.mark.parametrize("way", ["hook", "forward", "scores"])
def test_no_certificate_for_what_the_module_does_not_show(way):
    model = rb.load_model("catch-dqn-bcl")
    network = model.policy.module
    if way == "hook":
        network.register_forward_hook(lambda module, inputs, scores: scores.flip(1))
    elif way == "forward":
        network.head[-1].forward = lambda values: -values[:, :3]
    else:
        model.policy.scores = lambda obs, state: network(obs).flip(1)
    with pytest.raises(rb.UsageError, match=r"hooks|disagree"):
        rb.certify(model, figure="certification-rate", eps="0.1/255", episodes=2, workers=1)
    assert_frame_equal(rows(model, eps=1), rows(model, eps=1, skip_certified=False))


FAILING = """import torch
import robustbench_rl as rb
def make():
    return 1 / 0
class Late(torch.nn.Module):
    def forward(self, obs):
        if (obs[:, 0, 20] == 224 / 255).any():
            raise KeyError("low ball")
        return obs.flatten(1)[:, :3]
class Blunder(rb.Attack):
    def perturb(self, victim, obs, eps, rng):
        return obs.nothing
"""


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--model mine.py:make", 2, "mine.py, line 4: ZeroDivisionError"),
        ("--model mine.py:Late --attack none", 1, "mine.py, line 8: KeyError"),
        ("--model catch-dqn --attack mine.py:Blunder", 1, "mine.py, line 12: AttributeError"),
    ],
)
def test_an_exception_is_shown_as_the_users(cli, flags, code, message):
    Path("mine.py").write_text(FAILING)
    error = cli(f"evaluate {flags} --env Catch --workers 1", code=code).err
    assert message in error
    assert "Traceback" not in error


NETWORK = """from torch import nn
def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(576, 16), nn.ReLU(), nn.Linear(16, 3))
"""


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: net,
        lambda net: {"target": catch_mlp().state_dict(), "online": net.state_dict(), "best": -np.inf},
        lambda net: {"agent": {f"module._orig_mod.{key}": value for key, value in net.state_dict().items()}},
    ],
)
def test_weights_go_into_a_factorys_module(wrap):
    Path("net.py").write_text(NETWORK)
    catch_mlp()
    torch.save(wrap(network := catch_mlp()), "saved.pt")
    obs = torch.rand(2, 1, 24, 24)
    assert torch.equal(
        rb.load_model("net.py:make", env="Catch", weights="saved.pt").policy.scores(obs, None), network(obs)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: {"a": catch_mlp().state_dict(), "b": catch_mlp().state_dict()}, "several networks"),
        (lambda: catch_mlp()[:2].state_dict(), "has no 3.weight"),
        (lambda: catch_mlp().state_dict() | {"3.bias": torch.zeros(4)}, "3.bias has the shape"),
        (lambda: catch_mlp().state_dict() | {"3.weight_sigma": torch.zeros(4)}, "also has"),
    ],
)
def test_weights_that_do_not_fit_are_named(content, cause):
    Path("net.py").write_text(NETWORK)
    torch.save(content(), "saved.pt")
    with pytest.raises(rb.UsageError, match=cause):
        rb.load_model("net.py:make", env="Catch", weights="saved.pt")


def test_a_network_on_raw_inputs_is_trained_and_opened_again(cli):
    Path("net.py").write_text(
        "from torch import nn\ndef make():\n    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))\n"
    )
    trained = rb.train("net.py:make", agent="ppo", env="CartPole-v1", inputs="raw", steps=64, out="run")
    opened, obs = rb.load_model("run"), torch.rand(3, 4)
    assert opened.env.inputs == "raw"
    assert torch.equal(opened.policy.scores(obs, None), trained.policy.scores(obs, None))
    assert "--inputs raw" in opened.history[-1].command
