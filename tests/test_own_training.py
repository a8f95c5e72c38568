"""Training and certifying a user's own network, and training with a user's own defence."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import box
from torch import nn

import robustbench_rl as rb
from robustbench_rl.bounds.backends import builtin_bounds, interval_bounds
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.errors import UnsupportedError

NETS = """
import torch
from torch import nn


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Conv2d(8, 8, 3, padding=1)
        self.hidden, self.out = nn.Linear(8 * 12 * 12, 32), nn.Linear(32, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + torch.tanh(self.block(x))
        return self.out(self.hidden(x.view(x.size(0), -1)).relu())


class Odd(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(576, 8), nn.Hardshrink(0.01), nn.Linear(8, 3))


def plain():
    return nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3))
"""
BRIEF = "--env Catch --steps 200 --out run"


@pytest.fixture(autouse=True)
def _nets(_isolated):
    Path("nets.py").write_text(NETS)


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_an_own_network_is_trained_hardened_certified_and_reopened(cli, agent):
    first = cli(f"train --from nets.py:Padded --agent {agent} {BRIEF}")
    assert "defaults for a new network" in first.err
    model = rb.load_model("run")
    assert model.history[-1].settings["lr"] >= 1e-3
    assert model.policy.module.module.stem[1].running_var.max() < 0.5  # Catch's, not the initial 1
    Path("brief.toml").write_text("format = 2\n[score]\nepisodes = 5\n[train]\nguard_checks = 1\nguard_episodes = 10\n")
    flags = "brief.toml --variant ncl --loss radial --eps 1 --phase-steps 200 --workers 1"
    assert "Running nets.py:Padded" in cli(f"curriculum --from run {flags} --out hard").err
    hardened = rb.load_model("hard/phase-01")
    assert hardened.policy.module.architecture.own.factory == "nets.py:Padded"
    assert (
        rb.certify(hardened, figure="certification-rate", eps="1e-4/255", episodes=2, workers=1)["certified_rate"].max()
        > 0
    )


def test_an_own_network_learns(cli):
    cli("train --from nets.py:Padded --agent dqn --env Catch --steps 6000 --explore-steps 2500 --batch-size 32 --out a")
    assert rb.evaluate("a", attack="none", episodes=100, workers=1)["mean"].item() > 0.5


def test_adversarial_training_needs_only_gradients_and_bounds_name_the_layer(cli):
    line = f"train --from nets.py:Odd --agent dqn --eps 1 {BRIEF}"
    assert "the layer Hardshrink" in cli(f"{line} --robust radial", code=2).err
    cli(f"{line} --robust at --no-guard --no-final-attack")
    assert "the layer Hardshrink" in cli("certify --model run --eps 1", code=2).err


def test_a_network_that_a_card_can_describe_needs_no_code(cli):
    cli(f"train --from nets.py:plain --agent ppo {BRIEF}")
    Path("nets.py").unlink()
    assert rb.load_model("run").agent == "ppo"


def test_a_card_runs_only_the_users_own_code(cli):
    cli(f"train --from nets.py:Odd --agent dqn {BRIEF}")
    card = Path("run/model.toml")
    text = card.read_text()
    Path("run/came_along.py").write_text("open('ran', 'w')")
    for factory in (
        "run/came_along.py:Odd",
        "run.came_along:Odd",
        "os:getcwd",
        "torch.nn:Flatten",
        f"{shutil.__file__}:f",
    ):
        card.write_text(text.replace("nets.py:Odd", factory))
        assert "it was not run" in cli("evaluate --model run", code=2).err
    assert not Path("ran").exists()
    card.write_text(text)
    Path("nets.py").write_text(NETS.replace("576, 8", "576, 9").replace("Linear(8, 3)", "Linear(9, 3)"))
    assert "Has its code changed" in cli("evaluate --model run", code=2).err
    Path("nets.py").unlink()
    assert "from the folder it was trained in" in cli("evaluate --model run", code=2).err


def test_a_live_module_is_trained_as_a_copy():
    module = nn.Sequential(nn.Flatten(), nn.Linear(576, 8), nn.Tanh(), nn.Linear(8, 3))
    before = module[1].weight.clone()
    model = rb.train(module, agent="dqn", env="Catch", steps=200, out="run")
    assert torch.equal(module[1].weight, before)
    assert not torch.equal(model.policy.module.module[1].weight, before)
    assert rb.run_curriculum(model, variant="at", eps=1, phase_steps=100, workers=1, out="hard").agent == "dqn"
    with pytest.raises(rb.UsageError, match="names no file"):
        rb.load_model("run")


class Wired(nn.Module):
    """Most of what people write in a forward method."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same"), nn.LeakyReLU(inplace=True), nn.Dropout())
        self.value, self.advantage = nn.Linear(20, 1), nn.Linear(20, 3)
        self.register_buffer("mean", torch.rand(2, 1, 1))
        self.norm.weight.data.normal_()
        self.norm.running_mean.normal_()

    def forward(self, obs):
        x = F.relu(self.norm(self.conv((obs - self.mean) / -0.5)), inplace=True)
        x += self.inner(x) * torch.sigmoid(x)
        x = torch.cat([F.max_pool2d(x, 2).view(x.shape[0], -1), x.mean((2, 3)).tanh()], dim=1)
        advantage = self.advantage(x)
        return self.value(x) + advantage - advantage.mean(1, keepdim=True)


@given(eps=st.floats(0, 0.2), seed=st.integers(0, 1000))
def test_traced_bounds_hold_every_point_of_the_box(eps, seed):
    torch.manual_seed(seed)
    net, obs = Wired().eval(), torch.rand(1, 2, 4, 4)
    region = box(obs, eps)
    scores = net(torch.lerp(*region, torch.rand(200, 2, 4, 4).round()))
    bounds = builtin_bounds(net, obs)
    gaps = scores[:, :, None] - scores[:, None]
    for found, values in ((bounds.scores(region), scores), (bounds.gaps(region), gaps)):
        assert (found.lower - 1e-5 <= values).all()
        assert (values <= found.upper + 1e-5).all()


def test_traced_bounds_match_auto_lirpa():
    namespace = {}
    exec(NETS, namespace)
    net, obs = namespace["Padded"]().eval(), torch.rand(2, 1, 24, 24)
    net.stem[1].weight.data.normal_()
    region = box(obs, 0.01)
    theirs = LirpaBounds(net, obs, "IBP").gaps(region)
    torch.testing.assert_close(builtin_bounds(net, obs).gaps(region), theirs, rtol=1e-4, atol=1e-5)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, obs):
        return self.last(torch.abs(self.first(obs)))


def test_auto_lirpa_bounds_what_we_cannot_and_follows_training():
    net, obs = Functional().eval(), torch.rand(3, 4)
    with pytest.raises(UnsupportedError, match="abs"):
        builtin_bounds(net, obs)
    bounds = interval_bounds(net, obs)
    bounds.gaps(box(obs, 0.1)).upper.sum().backward()
    assert net.first.weight.grad.abs().sum() > 0
    with torch.no_grad():
        net.first.weight += 1
    torch.testing.assert_close(bounds.scores(box(obs, 0)).lower, net(obs))


class Branching(Functional):
    def forward(self, obs):
        return self.last(obs) if obs.sum() > 0.01 else -self.last(obs)


class Aliased(Functional):
    def forward(self, obs):
        hidden = same = self.first(obs)
        hidden += 1
        return self.last(same)


@pytest.mark.parametrize(("kind", "bounds"), [(Branching, interval_bounds), (Aliased, builtin_bounds)])
def test_code_that_a_trace_would_misread_gets_no_bounds(kind, bounds):
    with pytest.raises(UnsupportedError):
        bounds(kind().eval(), torch.rand(3, 4))


DEFENCE = """
import robustbench_rl as rb


class Mine(rb.Defence):
    def __init__(self, weight=1.0):
        self.weight = weight

    def loss(self, batch):
        return self.weight * {}
"""


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        ("batch.scores", 2, "must return one number"),
        ("batch.obs.sum()", 2, "has gradients"),
        ("batch.nothing", 1, "mine.py, line 10: AttributeError"),
    ],
)
def test_a_faulty_defence_is_shown_as_the_users(cli, body, code, cause):
    Path("mine.py").write_text(DEFENCE.format(body))
    assert cause in cli("train --from catch-ppo --robust mine.py:Mine --eps 1 --steps 64 --out run", code=code).err


def test_a_run_does_not_resume_under_a_changed_defence():
    namespace = {}
    exec(DEFENCE.format("batch.gap_bounds.relu().mean()"), namespace)
    model = rb.train("catch-ppo", robust=namespace["Mine"](), eps=1, steps=64, final_attack=False, out="run")
    assert model.history[-1].settings["robust"] == "Mine(weight=1.0)"
    with pytest.raises(rb.UsageError, match=r"now Mine\(weight=2\)"):
        rb.train("catch-ppo", robust=namespace["Mine"](2), eps=1, steps=64, final_attack=False, out="run")
