"""Whole algorithms against plain versions of their papers' steps, one row at a time, and losses against hand sums."""

import numpy as np
import pytest
import torch
from support import CPU, perturb, runner_for, settings_for
from torch import nn, tensor

import robustbench_rl as rb
from robustbench_rl.attacks.lookahead import Lookahead
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.algorithms import dqn, ppo
from robustbench_rl.training.learner import Setup


class Hills(nn.Module):
    """Action 0 always wins, by a lead with many local minima. So no search ends early."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 12)

    def forward(self, obs):
        return torch.stack([20 + (25 * self.mix(obs)).sin().sum(1), 0 * obs[:, 0]], 1)


def loss_and_gradient(policy, point):
    point = point.detach().requires_grad_()
    loss = -policy(point[None])[0, 0]
    return loss.item(), torch.autograd.grad(loss, point)[0]


def plain_apgd(policy, obs, eps, checkpoints):
    """Algorithm 1 of Croce and Hein (2020), from the clean point."""

    def project(point):
        return point.clamp(obs - eps, obs + eps).clamp(0, 1)

    x = before = best = obs
    loss, gradient = loss_and_gradient(policy, x)
    losses, best_loss, step = [loss], loss, 2 * eps
    last_checkpoint, best_at_checkpoint, halved = 0, loss, True
    for k in range(1, checkpoints[-1] + 2):
        z = project(x + step * gradient.sign())
        before, x = x, z if k == 1 else project(x + 0.75 * (z - x) + 0.25 * (x - before))
        loss, gradient = loss_and_gradient(policy, x)
        losses.append(loss)
        if loss > best_loss:
            best, best_loss = x, loss
        if k in checkpoints:
            rises = (np.diff(losses[last_checkpoint:]) > 0).sum()
            halved = rises <= 0.75 * (k - last_checkpoint) or (not halved and best_loss <= best_at_checkpoint)
            if halved:
                step, x, gradient = step / 2, best, loss_and_gradient(policy, best)[1]
            last_checkpoint, best_at_checkpoint = k, best_loss
    return best


def share_alike(ours, theirs):
    """Rounding sends a few rows another way."""
    return torch.isclose(ours, torch.stack(theirs), rtol=0, atol=1e-5).all(1).float().mean()


def test_apgd_takes_the_papers_steps():
    policy, obs = Hills(), torch.rand(150, 6)
    ours = perturb("minbest:steps=12", runner_for(policy, obs), obs, 25.5)
    assert share_alike(ours, [plain_apgd(policy, row, 0.1, list(range(2, 12))) for row in obs]) > 0.98


def test_steering_takes_sign_steps_with_momentum_and_keeps_the_best_point():
    policy, obs, eps = Hills(), torch.rand(30, 6), 0.1
    noise = 2 * torch.rand(6, generator=torch.Generator().manual_seed(0)) - 1

    def plain(row):
        low, high = (row - eps).clamp(min=0), (row + eps).clamp(max=1)
        points, velocity = [row, (row + eps * noise).clamp(low, high)], 0
        for size in np.geomspace(1.5, 0.2, 6):
            gradient = loss_and_gradient(policy, points[-1])[1]
            velocity = gradient / gradient.abs().max() + 0.5 * velocity
            points.append((points[-1] + size * eps * velocity.sign()).clamp(low, high))
        return max(points, key=lambda point: loss_and_gradient(policy, point)[0])

    assert share_alike(perturb("effect:steps=6", runner_for(policy, obs), obs, 25.5), list(map(plain, obs))) > 0.9


def test_lookahead_prefers_ending_a_game_to_a_small_loss_that_clean_play_would_follow_with_much_more():
    def future(total, ended):
        return rb.Trajectory(2, total, ended, False, 0.0, [0, 0, 0, 10], None, None)

    class Scripted:
        """The first strategy loses a point, the second ends the game, and the third leaves the agent alone."""

        effects, has_snapshots = (0,), True
        futures = iter([future(-1, False)] * 2 + [future(0, True)] * 2 + [future(0, False)] * 2)

        def play(self, trajectories, attack, steps):
            return [next(self.futures)]

    (chosen,) = Lookahead().advance([future(0, False)], Scripted())
    assert chosen.ended


@pytest.mark.parametrize(("lead", "rival_possible"), [(-1e-3, True), (1e-5, True), (1e-3, False)])
def test_a_lead_within_rounding_proves_nothing(lead, rival_possible):
    policy, obs = nn.Linear(1, 2), tensor([[0.5]])
    policy.load_state_dict({"weight": tensor([[1.0], [0.0]]), "bias": tensor([0.0, 0.4 - lead])})
    runner = runner_for(policy, obs)
    possible = Certifier(runner).possible(Linf().ball(obs, 0.1), runner.scores(obs, None))
    assert possible.tolist() == [[True, rival_possible]]


def learner_of(name, kind, **chosen):
    model = rb.load_model(name)
    settings = settings_for(model.agent, model.env, model, {"envs": 4} | chosen)
    return kind(model.policy.module, settings, Setup(model.env, CPU))


def q_sample():
    obs, next_obs = torch.rand(2, 32, 1, 24, 24)
    return dqn.Sample(
        obs, torch.randint(3, (32,)), torch.rand(32), torch.full((32,), 0.5), next_obs, torch.zeros(32, 0)
    )


@pytest.mark.parametrize("double", [True, False])
def test_dqn_bootstraps_from_the_target_network_and_learns_nothing_through_it(double):
    learner, sample = learner_of("catch-dqn", dqn.DQN, double=double), q_sample()
    learner.target.head[-1].bias.data += tensor([3.0, -3.0, 0.0])
    with torch.no_grad():
        chooser = learner.network if double else learner.target
        ahead = learner.target(sample.next_obs)[range(32), chooser(sample.next_obs).argmax(1)]
    error = learner.network(sample.obs)[range(32), sample.action] - (sample.reward + 0.5 * ahead)
    expected, weights = torch.where(error.abs() < 1, error**2, error.abs()).mean(), list(learner.network.parameters())
    found, *_ = learner.loss(sample, 0.0, 1.0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))


def test_kappa_weighs_the_standard_loss_and_the_rest_the_robust_one():
    sample = q_sample()
    standard = learner_of("catch-dqn", dqn.DQN).loss(sample, 0.0, 1.0)[0]
    robust = learner_of("catch-dqn", dqn.DQN, robust="radial", eps=1, anchor=0)
    at_1, at_0, between = (robust.loss(sample, 0.02, kappa)[0] for kappa in (1.0, 0.0, 0.8))
    torch.testing.assert_close(at_1, standard)
    torch.testing.assert_close(between, 0.8 * at_1 + 0.2 * at_0)
    assert at_0 > 0


def test_ppo_lowers_the_value_error_and_raises_the_surrogate_and_the_entropy():
    learner = learner_of(
        "catch-ppo", ppo.PPO, rollout_steps=8, value_weight=0.7, entropy_weight=0.3, standardise="rollout"
    )
    with torch.no_grad():
        rollout = learner._collect()
        logits, value = learner.network.logits_and_value(learner.tensor(rollout.obs[:9]))
    # The policy has not moved, so each ratio is 1.
    expected = -rollout.choices.advantage[:9].mean() + 0.7 * 0.5 * (value - rollout.value_target[:9]).square().mean()
    expected -= 0.3 * torch.distributions.Categorical(logits=logits).entropy().mean()
    assert learner._loss(rollout, np.arange(9))[0].item() == pytest.approx(expected.item(), abs=1e-5)


def test_the_anchor_widens_gaps_only_until_it_moves():
    learner, obs = learner_of("catch-dqn", dqn.DQN, robust="radial", eps=1, gap_scale=4), torch.rand(2, 1, 24, 24)
    anchor, own = learner.hardening.anchor, learner.network.decision_scores(obs).detach()
    torch.testing.assert_close(anchor.scores(obs), 4 * own)
    anchor.move_to(learner.network, loosen=False)
    torch.testing.assert_close(anchor.scores(obs), own)


@pytest.mark.parametrize("attack", ["ri-fgsm", "apgd-ce", "mad"])
def test_a_random_start_fills_the_ball_evenly(attack):
    """Where the gradient is zero, the search stays at its start."""
    policy = nn.Sequential(nn.Flatten(), nn.Linear(576, 3))
    policy[1].weight.data[:, 1:] = 0
    obs = torch.full((4, 1, 24, 24), 0.5)
    moves = (perturb(attack, runner_for(policy, obs), obs, 25.5) - obs).flatten(1)[:, 1:] / 0.1
    assert moves.quantile(torch.tensor([0.01, 0.25, 0.5, 0.75, 0.99])).tolist() == pytest.approx(
        [-1, -0.5, 0, 0.5, 1], abs=0.08
    )
