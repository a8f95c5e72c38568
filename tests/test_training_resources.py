from contextlib import closing

import pytest
import torch
from support import CPU, settings_for

import robustbench_rl as rb
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.training import resources
from robustbench_rl.training.fresh import fresh_network
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.resources import Resources
from robustbench_rl.training.run import LEARNERS

PONG, CATCH = EnvSpec(id="PongNoFrameskip-v4", preprocessing="bcl"), EnvSpec(id="Catch")
BRIEF = {
    "dqn": {"envs": 2, "learning_starts": 8, "batch_size": 8, "buffer_size": 100, "train_every": 2},
    "ppo": {"envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1},
}


def trained(agent, env, network, on, steps, **more):
    settings = settings_for(agent, env, None, {"network": network, **BRIEF["ppo" if "ppo" in agent else "dqn"], **more})
    with repeatable():
        learner = LEARNERS[agent](fresh_network(env, settings), settings, Setup(env, CPU, resources=on))
        with closing(learner.envs):
            while learner.steps < steps:
                learner.advance()
    assert learner.losses
    return learner


@pytest.mark.parametrize("agent", BRIEF)
def test_emulator_processes_change_no_weight(agent):
    alone, beside = (trained(agent, PONG, "narrow", Resources(emulator_processes=count), 32) for count in (0, 1))
    torch.testing.assert_close(beside.network.state_dict(), alone.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("agent", ["dqn", "iqn", "ppo", "rnd-ppo"])
def test_an_update_in_bfloat16_goes_the_way_of_float32(agent):
    exact, reduced = (trained(agent, CATCH, "impala", Resources(bfloat16=on), 8) for on in (False, True))
    gradients = [torch.cat([each.grad.flatten() for each in one.network.parameters()]) for one in (exact, reduced)]
    assert 0.98 < torch.cosine_similarity(*gradients, dim=0) < 1 - 1e-7
    obs = torch.rand(2, *reduced.network.architecture.obs_shape)
    before = reduced.network(obs)
    with reduced.precision():
        assert reduced.network.trunk(obs).dtype == torch.bfloat16
        assert reduced.network(obs).dtype == torch.float32
    assert torch.equal(reduced.network(obs), before)


@pytest.mark.parametrize("robust", ["radial", "at", "sa", "car", "wocar", "mtl-ibp"])
def test_a_robust_loss_keeps_a_small_eps_beside_a_standard_loss_in_bfloat16(robust):
    phase = {"robust": robust, "kappa": 0, "eps_start": 0.1, "eps": 0.1, "clip_box": False, "inner_start": "clean"}
    exact, reduced = (trained("dqn", PONG, "narrow", Resources(bfloat16=on), 8, **phase) for on in (False, True))
    gradients = [
        torch.cat([each.grad.flatten() for each in one.network.trunk.parameters()]) for one in (exact, reduced)
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


@pytest.mark.parametrize(
    ("agent", "env", "chosen", "expected"),
    [
        ("dqn", PONG, {"network": "small"}, (1, 3, True)),
        ("dqn", PONG, {"network": "small", "robust": "radial", "eps": 1}, (1, 3, True)),
        ("dqn", CATCH, {}, (1, 0, False)),
        ("iqn", PONG, {"network": "small"}, (1, 3, False)),
        ("dqn", PONG, {"network": "nature"}, (4, 0, True)),
        ("ppo", PONG, {"network": "nature"}, (4, 3, True)),
        ("ppo", PONG, {"network": "small", "batch_size": 256}, (2, 3, False)),
        ("ppo", PONG, {"network": "small", "batch_size": 64}, (1, 3, False)),
        ("ppo", CATCH, {"batch_size": 256}, (1, 0, False)),
        ("ppo", CATCH, {"network": "impala"}, (4, 0, True)),
        ("ppo", CATCH, {"network": "impala", "robust": "at", "eps": 1}, (4, 0, False)),
    ],
)
def test_four_cores_with_bfloat16_are_shared_out(agent, env, chosen, expected, monkeypatch):
    monkeypatch.setattr(resources, "has_fast_bfloat16", lambda device: True)
    settings = settings_for(agent, env, None, chosen)
    assert Resources.best(fresh_network(env, settings), settings, env, CPU, 4) == expected


def test_precision_fp32_trains_as_a_cpu_without_bfloat16_does(cli, monkeypatch):
    line = "train --agent ppo --env Catch --network impala --envs 2 --rollout-steps 8 --steps 16 --threads 1"
    for out, has_it, flags in (("without", False, ""), ("auto", True, ""), ("fp32", True, "--precision fp32")):
        monkeypatch.setattr(resources, "has_fast_bfloat16", lambda device, has_it=has_it: has_it)
        cli(f"{line} {flags} --out {out}")
    without, auto, fp32 = map(rb.load_model, ("without", "auto", "fp32"))
    assert fp32.sha256 == without.sha256 != auto.sha256
    assert "--precision fp32" in fp32.history[-1].command
