"""Each loss on numbers small enough to check by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor

from robustbench_rl.learning.ppo import advantages, clipped_surrogate
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.play.training_games import RandomActions, Transitions
from robustbench_rl.spaces.discrete import Categorical, Discrete
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training import schedules
from robustbench_rl.training.algorithms import dqn, ppo
from robustbench_rl.training.algorithms.replay_buffer import ReplayBuffer
from robustbench_rl.training.defences.adversarial import adversarial_examples
from robustbench_rl.training.defences.distill import distillation_loss
from robustbench_rl.training.defences.losses import policy_hinge, q_hinge
from robustbench_rl.training.hardening.terms import CleanPass, Hardening

FIRST = tensor([0])
THREAT = Linf()
GENERATOR = torch.Generator()


def linear_network():
    """Scores (2x + 1, x) for one input x."""
    network = Network(Architecture(obs_shape=(1,), actions=2, head="plain"))
    network.head[0].load_state_dict({"weight": tensor([[2.0], [1.0]]), "bias": tensor([1.0, 0.0])})
    return network


def on_linear_network(parent_scores=None, **settings):
    """A robust phase's parts, and its batch of the one step (x = 0.5, action 0)."""
    network, obs = linear_network(), tensor([[0.5]])
    hardening = Hardening(
        network, THREAT, Discrete(2), Settings(eps=1, inner_attack="pgd", **settings), None, GENERATOR
    )
    return hardening, CleanPass(obs, None, network(obs), FIRST, parent_scores)


def test_td_loss():
    q = tensor([[1.0, 9.0], [9.0, 0.0]])
    assert dqn.td_loss(q, tensor([0, 1]), tensor([1.5, -3.0])).loss.tolist() == [0.25, 3]


def test_interval_q_loss():
    # Action 1 is 1 worse and may overtake by 0.5. Action 2 is better, and action 3 stays well behind.
    q, overlap = tensor([[2.0, 1.0, 3.0, 0.0]], requires_grad=True), tensor([[0.0, 0.5, 4.0, -1.5]])
    loss = q_hinge(q, overlap, FIRST)
    assert loss == 1 * (0.5 + 1 / 2)
    assert not loss.requires_grad  # the gaps are held constant


@pytest.mark.parametrize(
    ("robust", "bounds", "expected"),
    [
        # At x = 0.5, Q = (2, 0.5). The attack lowers x to 0.1, where Q = (1.2, 0.1); the TD target is 3.
        ("at", "margin", 1.8 + 0.4**2),
        ("radial", "interval", 1.5 * (0.9 - 1.2 + 0.75)),
        ("radial", "margin", 0.0),  # the gap x + 1 stays above half of 1.5
    ],
)
def test_robust_dqn_losses_on_a_linear_network(robust, bounds, expected):
    hardening, clean = on_linear_network(robust=robust, bounds=bounds)
    loss = hardening.q_terms(clean, 0.4, tensor([3.0]), linear_network().requires_grad_(False)).loss
    assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("robust", "bounds", "leads"),
    [
        ("at", "margin", (1.2 - 0.5, 2 - 0.1)),
        ("radial", "interval", (2.8 - 0.1, 1.2 - 0.9)),
        ("radial", "margin", (1.9, 1.1)),
    ],
)
@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_robust_ppo_surrogates_on_a_linear_network(robust, bounds, leads, advantage):
    """`leads` are the taken action's two leads over the other action, in logits."""
    hardening, clean = on_linear_network(robust=robust, bounds=bounds)
    ratios = [1 / (1 + math.exp(-lead)) / 0.8 for lead in leads]
    expected = min(ratios) if advantage > 0 else -max(ratios)
    terms = hardening.policy_terms(
        clean,
        0.4,
        lambda logits: clipped_surrogate(logits.softmax(1)[:, 0] / 0.8, tensor([advantage]), 0.2),
        Categorical(),
    )
    assert -terms.loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("robust", ["at", "radial"])
def test_an_anchor_gives_the_action_and_its_gaps(robust):
    """The parent prefers action 1 by 3. The network prefers action 0 by 1.5, and at x = 0.9 by 1.9."""
    hardening, clean = on_linear_network(tensor([[0.0, 3.0]]), robust=robust, anchor=2)
    terms = hardening.q_terms(clean, 0.4, tensor([0.0]), linear_network())
    assert terms.loss.item() == pytest.approx(3 * (1.9 + 1.5))
    assert terms.anchor.item() == pytest.approx(2 * 2 * (4.5 / 2) ** 2)

    parent, own = 1 / (1 + math.exp(-3)), 1 / (1 + math.exp(1.5))  # each one's chance of action 1
    terms = hardening.policy_terms(clean, 0.4, None, Categorical())
    assert terms.loss.item() == pytest.approx((2 * parent - 1) * (1.9 + 1))
    divergence = parent * math.log(parent / own) + (1 - parent) * math.log((1 - parent) / (1 - own))
    assert terms.anchor.item() == pytest.approx(2 * divergence)


def test_the_policy_hinge_asks_for_half_a_small_gap():
    logits = tensor([[0.6, 0.4]]).log()
    assert policy_hinge(logits, tensor([[0.0, 0.1]]), FIRST).item() == pytest.approx(0.2 * (0.1 + math.log(1.5) / 2))


def test_the_surrogate_and_the_value_loss_are_clipped():
    assert clipped_surrogate(tensor([2.0, 2.0]), tensor([1.0, -1.0]), 0.2).tolist() == pytest.approx([1.2, -2])
    assert ppo.clipped_value_loss(tensor([1.0]), tensor([0.0]), tensor([1.0]), 0.2) == pytest.approx(0.32)


def test_advantages_stop_at_the_end_of_an_episode():
    reward, value, ended = (
        tensor([[1.0], [2.0], [4.0]]),
        tensor([[1.0], [1.0], [1.0], [8.0]]),
        tensor([[False], [True], [False]]),
    )
    assert advantages(reward, value, ended, 0.5, 0.5).flatten().tolist() == [0.5 + 0.25 * 1, 1, 7]


def test_distillation_loss():
    # The teacher's gaps are (0, 1, 2), of mean 1.
    loss = distillation_loss(tensor([[0.0, -0.1, 0.05]]), tensor([[3.0, 2.0, 1.0]]), scale=20, gap_floor=0.5)
    assert loss.item() == pytest.approx(math.log(1 + 1.5 * math.exp(-2) + 2.5 * math.exp(1)))


@pytest.mark.parametrize("inner_attack", ["ri-fgsm", "pgd"])
@pytest.mark.parametrize("inner_loss", ["value", "action"])
def test_the_inner_attack_finds_the_worst_corner(inner_attack, inner_loss):
    network, obs = linear_network(), tensor([[0.5], [0.05]])
    settings = Settings(inner_attack=inner_attack, inner_loss=inner_loss)
    found = adversarial_examples(
        network, THREAT, Discrete(2), obs, 0.1, network(obs).detach(), tensor([0, 0]), settings, GENERATOR
    )
    assert found.flatten().tolist() == pytest.approx([0.4, 0.0], abs=1e-6)


def test_the_own_value_attack_ignores_the_clean_scores():
    network, obs, misleading = linear_network(), tensor([[0.5]]), tensor([[0.0, 9.0]])
    found = {
        loss: adversarial_examples(
            network, THREAT, Discrete(2), obs, 0.1, misleading, FIRST, Settings(inner_loss=loss), GENERATOR
        ).item()
        for loss in ("value", "own-value")
    }
    assert found == pytest.approx({"value": 0.6, "own-value": 0.4})


def test_a_clean_start_draws_nothing():
    generator, obs = torch.Generator(), tensor([[0.5]])
    before, settings = generator.get_state(), Settings(inner_attack="pgd", inner_start="clean", inner_loss="action")
    assert adversarial_examples(
        linear_network(), THREAT, Discrete(2), obs, 0.1, obs, FIRST, settings, generator
    ) == pytest.approx(0.4)
    assert torch.equal(generator.get_state(), before)


def test_the_learning_rate_warms_up_holds_and_falls():
    settings = Settings(steps=6400, batch_size=64, lr=1, warm_up=0.1, lr_hold=0.5, lr_end=0.2)
    rates = [schedules.lr_at(settings, updates / 100, updates) for updates in (0, 4, 9, 50, 75, 100)]
    assert rates == pytest.approx([0.1, 0.5, 1, 1, 0.6, 0.2])


def test_the_exponential_ramp_has_its_foldings():
    assert schedules.ramp("exponential", 0.25, 13.8) / schedules.ramp("exponential", 0.125, 13.8) == pytest.approx(
        math.exp(6.9), rel=0.01
    )


@pytest.mark.parametrize("shape", ["linear", "quartic", "exponential"])
def test_the_ramp_rises_smoothly_between_its_ends(shape):
    settings = Settings(
        robust="at", eps_start=3, eps=4, steps=1000, ramp=shape, ramp_start=0.1, ramp_end=0.8, kappa=1, kappa_end=0.5
    )
    values = np.array([schedules.eps_at(settings, step) for step in range(1001)])
    assert (values[:101] == 3).all()
    assert values[800:] == pytest.approx(4)
    assert 0 < np.diff(values[100:800]).min() <= np.diff(values).max() < 2 / 700
    assert (values[200] < 3.05) == (shape != "linear")
    assert schedules.kappa_at(settings, 500) == 0.75


def test_replay_gives_n_step_returns_across_ends_and_the_wrap():
    """Observations count up, and each step's reward is the observation that it was taken from."""
    replay, now = ReplayBuffer(20, np.zeros((1, 1), np.uint8), torch.device("cpu")), 0
    for _ in range(30):
        terminated, ended = now + 1 == 20, now + 1 in (20, 26)
        step = Transitions(np.float32([now]), np.array([terminated]), np.array([ended]), np.uint8([[now + 1]]))
        now += 1 + ended
        replay.add(np.array([now % 3]), step, np.uint8([[now]]))
    batch = replay.batch(replay.draw_uniformly(500, np.random.default_rng(0)), 3, 0.5)
    found = dict(
        zip(
            batch.obs[:, 0].tolist(),
            zip(batch.reward.tolist(), batch.discount.tolist(), batch.next_obs[:, 0].tolist(), strict=True),
            strict=True,
        )
    )
    assert set(found) == set(range(13, 32)) - {20, 26}
    assert found[13] == (13 + 14 / 2 + 15 / 4, 1 / 8, 16)
    assert found[18] == (18 + 19 / 2, 0, 20)  # terminated
    assert found[24] == (24 + 25 / 2, 1 / 4, 26)  # cut off, so it bootstraps
    assert found[31] == (31, 1 / 2, 32)  # the newest step


def one_game(rewards, terminated=()):
    """A buffer whose observations count the steps."""
    replay = ReplayBuffer(100, np.zeros((1, 1), np.uint8), torch.device("cpu"))
    for now, reward in enumerate(rewards):
        step = Transitions(
            np.float32([reward]), np.array([now in terminated]), np.array([False]), np.uint8([[now + 1]])
        )
        replay.add(np.array([0]), step, step.next_obs)
    return replay


def test_a_lost_life_ends_a_return_although_the_game_goes_on():
    batch = one_game([1, 2, 4, 8, 16], terminated=[1]).batch((np.zeros(3, int), np.arange(3)), 3, 1.0)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([3, 2, 28], [0, 0, 1])


def test_prioritised_replay_draws_a_step_in_proportion_to_a_power_of_its_error():
    replay, errors = one_game([0] * 4), np.float32([1, 4, 9, 16])
    replay.record_errors((np.zeros(4, int), np.arange(4)), errors)
    (_, slots), chance = replay.draw_by_error(4000, 0.5, np.random.default_rng(0))
    assert np.bincount(slots) / 4000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)
    assert chance == pytest.approx(np.sqrt(errors)[slots] / 2.5, rel=0.02)


@pytest.mark.parametrize(("repeat", "zeta"), [(1, 0), (10, 0), (1, 1.5)])
def test_held_actions_take_the_share_of_the_steps_that_is_asked_for(repeat, zeta):
    games = SimpleNamespace(actions=1000, obs=range(200))
    exploration = RandomActions(games, repeat, np.random.default_rng(0), zeta)
    actions = np.array([exploration.draw(0.2) for _ in range(1500)])
    assert (actions >= 0).mean() == pytest.approx(0.2, abs=0.02)
    held = ((actions[1:] == actions[:-1]) & (actions[1:] >= 0)).sum() / (actions[1:] >= 0).sum()
    assert held == pytest.approx(1 - 1 / (7.7 if zeta else repeat), abs=0.02)
