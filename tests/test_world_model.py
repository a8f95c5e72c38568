from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import CPU, frames_of, runner_for, settings_for
from torch import distributions

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.networks.world_model import Forecast
from robustbench_rl.play.loop import AttackedActor
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training import loop
from robustbench_rl.training.algorithms.world_model.evolution import play_population
from robustbench_rl.training.algorithms.world_model.losses import mixture_loss
from robustbench_rl.training.run import TrainingRun


def test_the_mixture_loss_matches_torch_distributions():
    logits, mean, log_std = torch.randn(3, 7, 4, 5)
    latent = 3 * torch.randn(7, 4)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), distributions.Normal(mean, log_std.exp())
    )
    torch.testing.assert_close(
        mixture_loss(Forecast(logits, mean, log_std, None), latent), -mixture.log_prob(latent).mean(1)
    )


def test_the_perturbation_stays_in_the_memory():
    model, obs = rb.load_model("catch-world-model"), frames_of(rb.load_model("catch-dqn"), 2)
    runner = runner_for(model.policy, obs)
    memory = runner.initial_state(2)

    class Brighten(rb.Attack):
        def perturb(self, victim, obs, eps, rng):
            return obs + eps

    with torch.no_grad():
        _, after = AttackedActor(runner, model.env, Linf(), Brighten()).decide(
            obs, memory, [TimeStep(0, 0, 25.5), TimeStep(1, 0, 25.5)]
        )
        torch.testing.assert_close(after, model.policy.act(obs + 0.1, memory, None)[1], atol=1e-4, rtol=0)
        assert (after - model.policy.act(obs, memory, None)[1]).abs().max() > 0.01


def test_a_candidate_scores_in_the_search_what_it_scores_as_the_controller():
    model = rb.load_model("pushblock-world-model")
    network, games = model.policy.module, VectorEnv(model.env, 5, Settings(), np.random.default_rng(0))
    own = torch.nn.utils.parameters_to_vector(network.controller.parameters()).detach()
    with torch.no_grad():
        returns, steps = play_population(network, torch.stack([0 * own, own]), range(6), games)
    rows = rb.evaluate(model, attack="none", episodes=6, workers=1, per_episode=True)
    assert returns[1] == pytest.approx(rows["return"].mean())
    assert returns[1] > returns[0]
    assert steps > rows["length"].sum()


def test_every_stage_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "REPORT_SECONDS", float("inf"))
    env = EnvSpec(id="Catch")
    chosen = {"steps": 1000, "rollout_frames": 600, "envs": 2, "vae_updates": 3, "memory_updates": 3, "batch_size": 4}
    settings = settings_for("world-model", env, None, chosen | {"population": 4, "trials": 2})
    job, rows = TrainingRun("world-model", env, settings, None, Path("run"), "", CPU), []
    while not Path("run/model.toml").exists():
        run = job()
        rows += [row for row in [next(run, None)] if row]
        run.close()
    stages = [(row["stage"], row["step"]) for row in rows]
    assert stages[:5] == [("rollouts", 256), ("rollouts", 512), ("rollouts", 600), ("vae", 600), ("rnn", 600)]
    assert stages[5:] == [("controller", 600 + 88 * generation) for generation in range(1, 6)]
    assert len(pd.read_csv("run/curve.csv")) == len(rows)
    assert Path("run/world-model.png").read_bytes().startswith(b"\x89PNG")
    assert not Path("run/rollouts").exists()


def test_a_parents_controller_is_kept_if_its_inputs_are(cli):
    flags = "--vae-updates 0 --memory-updates 0 --rollout-frames 640 --steps 700"
    cli(f"train --from catch-world-model {flags} --out run")
    assert rb.evaluate("run", attack="none", episodes=50, workers=1)["mean"].item() > 0.7
