from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import CPU, frames_of, runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl import seeds
from robustbench_rl.agents.draws import Draws
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.evaluation.selection import selection_episodes
from robustbench_rl.specs.training import Settings
from robustbench_rl.training.algorithms.iqn import quantile_huber_loss
from robustbench_rl.training.loop import periodic_score


def test_the_quantile_loss_recovers_the_quantiles_of_an_exponential():
    taus = torch.tensor([[0.1, 0.5, 0.9]])
    samples = torch.distributions.Exponential(1.0).icdf((torch.arange(2000) + 0.5) / 2000)[None]
    guess = torch.zeros(1, 3, requires_grad=True)
    optimiser = torch.optim.SGD([guess], 0.5)
    for _ in range(300):
        optimiser.zero_grad()
        quantile_huber_loss(guess, taus, samples, huber=0.01).mean().backward()
        optimiser.step()
    torch.testing.assert_close(guess.detach(), -(1 - taus).log(), atol=0.01, rtol=0)


def test_the_quantile_loss_is_pfrls():
    from pfrl.agents.iqn import compute_eltwise_huber_quantile_loss, compute_value_loss

    predicted, taus, targets = 3 * torch.randn(4, 5), torch.rand(4, 5), 3 * torch.randn(4, 6)
    theirs = compute_value_loss(compute_eltwise_huber_quantile_loss(predicted, targets, taus))
    torch.testing.assert_close(quantile_huber_loss(predicted, taus, targets, huber=1).mean(), theirs)


def test_an_attack_on_sampled_quantiles_follows_the_mean_over_the_draws():
    model = rb.load_model("catch-iqn", quantiles="sampled")
    obs = frames_of(rb.load_model("catch-iqn"), 1, every=3).requires_grad_()
    ours = torch.autograd.grad(model.policy.scores(obs, None)[0, 0], obs)[0]
    drawn = torch.autograd.grad(model.policy.module.quantile_values(obs, torch.rand(20_000))[0, :, 0].mean(), obs)[0]
    assert torch.cosine_similarity(ours.flatten(), drawn.flatten(), 0) > 0.999
    assert (model.name, model.policy.deterministic) == ("catch-iqn:quantiles=sampled", False)
    rng, same = (Draws.keyed([(0,)]) for _ in range(2))
    expected = model.policy.module.quantile_values(obs, same.uniform(32)).mean(1).argmax(1)
    assert model.policy.act(obs, None, rng)[0] == expected


def pfrl_iqn():
    from pfrl.agents import iqn

    convs = nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
    return iqn.ImplicitQuantileQFunction(
        psi=nn.Sequential(*convs, nn.Flatten()),
        phi=nn.Sequential(iqn.CosineBasisLinear(64, 3136), nn.ReLU()),
        f=nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)),
    )


def test_pfrls_iqn_file_gives_pfrls_values():
    theirs, obs, taus = pfrl_iqn(), torch.rand(2, 4, 84, 84), torch.rand(2, 5)
    torch.save(theirs.state_dict(), "model.pt")
    model = rb.load_model("model.pt", env="pong")
    assert (model.agent, model.env.preprocessing) == ("iqn", "pfrl")
    torch.testing.assert_close(model.policy.module.quantile_values(obs, taus), theirs(obs)(taus).quantiles)
    even = theirs(obs)(torch.linspace(1 / 64, 63 / 64, 32).expand(2, 32)).q_values
    runner = runner_for(model.policy, obs)
    torch.testing.assert_close((runner.scores(obs, None), runner.search_scores(obs, None)), (even, even))


def test_pfrls_dqn_file_gives_pfrls_values():
    import pfrl

    theirs = nn.Sequential(pfrl.nn.LargeAtariCNN(), nn.Linear(512, 6), pfrl.q_functions.DiscreteActionValueHead())
    torch.save(theirs.state_dict(), "model.pt")
    obs = torch.rand(2, 4, 84, 84)
    torch.testing.assert_close(rb.load_model("model.pt", env="pong").policy.scores(obs, None), theirs(obs).q_values)


def test_frames_are_those_of_pfrls_wrappers():
    import gym
    import gymnasium
    from pfrl.wrappers import atari_wrappers

    ours = make_env(EnvSpec(id="PongNoFrameskip-v4", preprocessing="pfrl"))
    emulator = gymnasium.make("PongNoFrameskip-v4")

    class OldInterface(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8), gym.spaces.Discrete(6)

        def reset(self):
            emulator.reset()
            return [emulator.step(0)[0] for _ in range(7)][-1]

        def step(self, action):
            return (*emulator.step(action)[:3], {})

    skipping = atari_wrappers.MaxAndSkipEnv(OldInterface())
    warp = atari_wrappers.WarpFrame(skipping, "chw").observation
    frames = [warp(skipping.reset())] * 4
    np.testing.assert_array_equal(ours.start(noops=7), np.concatenate(frames))
    for action in np.random.default_rng(0).integers(6, size=80).tolist():
        frames.append(warp(skipping.step(action)[0]))
        np.testing.assert_array_equal(ours.step(action).obs, np.concatenate(frames[-4:]))


@pytest.mark.parametrize(("budget", "counted"), [(5, 1), (54, 4), (55, 5), (100, 9)])
def test_a_step_budget_counts_the_episodes_that_end_within_it(budget, counted):
    model = rb.load_model("catch-iqn")
    nn.init.zeros_(model.policy.module.head[-1].weight)  # so that returns differ
    returns = [episode.total for episode in selection_episodes(model, seeds.SELECTION[:counted], CPU)]
    assert periodic_score(model, Settings(eval_steps=budget, eval_episodes=4), CPU) == pytest.approx(np.mean(returns))


def test_exploration_reaches_the_periodic_evaluation():
    model = rb.load_model("catch-iqn")
    assert periodic_score(model, Settings(eval_explore=1), CPU) < 0 < periodic_score(model, Settings(), CPU)


def test_a_run_keeps_best_and_final_weights(cli):
    cli("train --agent iqn --env Catch --steps 160 --eval-every 40 --eval-steps 30 --out run")
    assert pd.read_csv("run/curve.csv")["eval_return"].count() == 4
    assert rb.load_model("run/final").sha256 == rb.load_model("run").sha256
    assert rb.load_model("run/best").sha256 == rb.load_model("run/best.toml").sha256
    Path("run/best.toml").unlink()
    assert "--eval-every" in cli("evaluate --model run/best", code=2).err
