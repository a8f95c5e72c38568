from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import flip_rate, frames_of, perturb, plain_pgd, runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl.accel import packed
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.attacks.victim import Victim, input_gradient
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.spaces.losses import LogOddsAgainst, log_odds_against
from robustbench_rl.specs.attacks import AttackOptions
from robustbench_rl.specs.catalogue import ATTACKS

GRADIENT_ATTACKS = [
    "fgsm",
    "pgd",
    "ri-fgsm",
    "ri-fgsm-multi:restarts=20",
    "ri-fgsm-multi-t:restarts=20",
    "pgd:restarts=3",
]


def mlp(actions=4):
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, actions))


@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
@pytest.mark.parametrize("eps", [1, 10, 25])
@pytest.mark.parametrize("confidence", [1, 1000])
def test_the_closed_form_optimum_on_a_linear_policy(attack, eps, confidence):
    policy, obs = nn.Linear(30, 2), torch.rand(9, 30)
    policy.weight.data *= confidence  # a saturated softmax must not hide the gradient
    action = policy(obs).argmax(1)
    best = (obs + eps / 255 * (policy.weight[1 - action] - policy.weight[action]).sign()).clamp(0, 1)
    torch.testing.assert_close(perturb(attack, runner_for(policy, obs), obs, eps), best)


def test_our_loss_climbs_as_the_cross_entropy_does():
    policy, obs = mlp(), torch.rand(20, 12)
    action = policy(obs).argmax(1)
    ours = input_gradient(policy, lambda z: log_odds_against(z, action), obs)
    theirs = input_gradient(policy, lambda z: nn.functional.cross_entropy(z, action, reduction="none"), obs)
    torch.testing.assert_close(nn.functional.normalize(ours), nn.functional.normalize(theirs))


@given(actions=st.integers(1, 18), rows=st.integers(1, 40), confidence=st.sampled_from([0, 0.01, 1, 1000]))
def test_the_loss_knows_the_gradient_that_autograd_finds(actions, rows, confidence):
    scores, loss = confidence * torch.randn(rows, actions), LogOddsAgainst(torch.randint(actions, (rows,)))
    assert torch.equal(loss.gradient(scores), input_gradient(torch.clone, loss, scores))


@pytest.mark.parametrize("trunk", [{"convs": ((8, 4, 2), (6, 3, 2)), "inputs": "centred"}, {"impala": (4, 6)}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_search_without_autograd_finds_the_same_bits(trunk, dtype):
    obs = torch.rand(8, 3, 16, 16)
    network = Network(Architecture(obs_shape=obs.shape[1:], actions=4, head="plain", hidden=(16,), **trunk))
    runner = runner_for(network, obs, dtype)
    obs = obs[torch.arange(runner.search_sizes.size_for(99)) % len(obs)]
    scores = runner.scores(obs, None)
    victim, loss = Victim(scores, torch.ones_like(scores).bool(), runner, None), LogOddsAgainst(scores.argmax(1))
    assert (runner.search_chain(len(obs), None, None) is not None) == packed.available(dtype)
    assert runner.search_chain(len(obs) + 1, None, None) is None
    found, expected = victim.scores_and_gradient(obs, loss), victim.scores_and_gradient(obs, loss.__call__)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[1].any()
    assert not obs.requires_grad


@given(attack=st.sampled_from(GRADIENT_ATTACKS), eps=st.floats(0, 255), seed=st.integers(0, 1000))
def test_attacks_stay_inside_the_box(attack, eps, seed):
    torch.manual_seed(seed)
    obs = torch.rand(5, 12).mul(1.5).sub(0.25).clamp(0, 1)
    seen = perturb(attack, runner_for(mlp(), obs), obs, eps)
    assert (seen - obs).abs().max() <= eps / 255 + 1e-6
    assert 0 <= seen.min() <= seen.max() <= 1


def test_random_noise_fills_the_box():
    obs = torch.full((50, 12), 0.5)
    noise = (perturb("random", runner_for(mlp(), obs), obs, 51) - obs) / 0.2
    assert noise.abs().max() <= 1 + 1e-6
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 3**-0.5), abs=0.05)


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS, "random"])
def test_a_row_does_not_depend_on_its_batch(attack):
    model = rb.load_model("catch-dqn")
    obs = frames_of(model, 37)
    runner = runner_for(model.policy, obs)
    together = perturb(attack, runner, obs, 10)
    for rows in (1, 3, 13):
        assert torch.equal(perturb(attack, runner, obs[:rows], 10), together[:rows])


def test_restarts_choose_as_if_every_start_were_tried():
    """The early exits and chunks against one start at a time, from the same random streams."""
    policy, obs, eps, starts = mlp(6), torch.rand(40, 12), 20, 50
    policy[0].bias.data -= policy[0](obs).mean(0)  # so that the start matters
    policy[2].bias.data -= policy(obs).mean(0)  # so that every action is in reach
    runner, clean = runner_for(policy, obs), policy(obs).detach()
    victim, rng = rb.Victim(clean, clean.bool(), runner, None), rb.Draws.keyed([(row,) for row in range(40)])
    sizes = torch.full((40, 1), eps / 255)
    every = torch.stack([ATTACKS["ri-fgsm"].make().perturb(victim, obs, sizes, rng) for _ in range(starts)], 1)
    actions, rows = policy(every).argmax(2), torch.arange(40)
    first_flip = (actions != clean.argmax(1, keepdim=True)).int().argmax(1)
    lowest = clean.gather(1, actions).argmin(1)
    assert first_flip.max() > 0
    assert (lowest != first_flip).any()
    assert torch.equal(perturb(f"ri-fgsm-multi:restarts={starts}", runner, obs, eps), every[rows, first_flip])
    assert torch.equal(perturb(f"ri-fgsm-multi-t:restarts={starts}", runner, obs, eps), every[rows, lowest])


def test_restarts_use_bounded_memory_and_stop_early():
    calls = []
    policy, obs = nn.Linear(12, 2), torch.rand(20, 12)
    policy.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    runner = runner_for(policy, obs)
    perturb("ri-fgsm-multi", runner, obs, 0.001)
    assert max(calls) <= 256
    assert sum(calls) >= 20 * 1000
    calls.clear()
    assert flip_rate(runner, obs, perturb("ri-fgsm-multi", runner, obs, 255)) == 1
    assert sum(calls) < 2000


@pytest.mark.parametrize("steps", [29, 30])
def test_rows_that_cycle_stop_early_and_end_where_they_would_have(steps, monkeypatch):
    model = rb.load_model("pong-sticky")
    obs = frames_of(model, 8, every=9)
    runner, rows = runner_for(model.policy, obs), []
    gradient = Victim.gradient
    monkeypatch.setattr(Victim, "gradient", lambda self, at, loss: rows.append(len(at)) or gradient(self, at, loss))
    stopping = perturb(f"pgd:steps={steps}", runner, obs, 10)
    assert 2 * len(obs) < sum(rows) < 0.9 * steps * len(obs)
    monkeypatch.setattr("robustbench_rl.attacks.cycles.in_a_graph", lambda: True)  # where no row can stop
    assert torch.equal(perturb(f"pgd:steps={steps}", runner, obs, 10), stopping)
    assert not torch.equal(perturb(f"pgd:steps={steps + 1}", runner, obs, 10), stopping)


@pytest.mark.parametrize("name", ["pong-dqn", "catch-dqn"])
@pytest.mark.parametrize("eps", [1, 10])
def test_the_tuned_path_is_as_strong_as_plain_float32(name, eps):
    model = rb.load_model(name)
    obs = frames_of(model, 64, every=3)
    exact = runner_for(model.policy, obs)
    plain = flip_rate(exact, obs, plain_pgd(model.policy.module, obs, eps))
    for dtype in (torch.float32, torch.bfloat16):
        assert flip_rate(exact, obs, perturb("pgd", runner_for(model.policy, obs, dtype), obs, eps)) >= plain - 2 / 64
    assert plain > 0


def labels(*requests, **options):
    return [named.label for named in resolve_attacks(requests, AttackOptions(**options))]


def test_the_bcl_suite():
    assert labels("bcl", "PGD") == ["pgd", "ri-fgsm", "ri-fgsm-multi", "ri-fgsm-multi-t"]


def test_changed_settings_show_in_the_label():
    assert labels("pgd:steps=30", "pgd:step-size=0.25:steps=5") == ["pgd", "pgd:steps=5:step_size=0.25"]
    assert labels("pgd", "random", "fgsm:restarts=2", restarts=3) == ["pgd:restarts=3", "random", "fgsm:restarts=2"]
    assert resolve_attacks(["pgd:steps=5"])[0].attack.steps == 5


def test_a_suite_file_as_windows_saves_it():
    Path("mine.toml").write_bytes(
        b'\xef\xbb\xbf\r\n[[Attacks]]\r\nName = "PGD"\r\nStep-Size = 0.5\r\n[[Attacks]]\r\nname = "random"\r\n'
    )
    assert labels("mine.toml") == ["pgd:step_size=0.5", "random"]
