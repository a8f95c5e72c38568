"""Whatever a checkpoint holds beside its weights is used, refused by name or asked for."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SHORT, balancer, pole_episodes
from torch import nn

import robustbench_rl as rb


class RunningMeanStd:
    def __init__(self):
        self.mean, self.var = np.ones(4), np.ones(4)


MEAN, DEVIATION = torch.tensor([0.1, 0.0, 0.01, 0.0]), torch.tensor([2.0, 0.5, 0.05, 0.3])


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"obs_norm_state_dict": {"_mean": MEAN, "_std": DEVIATION}}, "obs_norm_state_dict._mean"),
        ({"running_mean_std": {"running_mean": MEAN, "running_var": DEVIATION}}, "running_mean_std"),
        ({"state_mean": MEAN.numpy(), "state_std": DEVIATION.numpy()}, "state_mean"),
        ({"obs_mean": MEAN.tolist()}, "obs_mean"),
        ({"ob_rms": RunningMeanStd()}, "ob_rms"),
        ({"args": argparse.Namespace(norm_obs=True)}, "args.norm_obs"),
    ],
)
def test_statistics_beside_the_weights_are_never_dropped(beside, named):
    torch.save({"model": balancer().state_dict(), **beside}, "agent.pt")
    with pytest.raises(rb.UsageError, match=f"also holds {named}"):
        pole_episodes(nn.Linear(4, 2, bias=False), weights="agent.pt")
    assert set(pole_episodes(nn.Linear(4, 2, bias=False), weights="agent.pt", normaliser="none")["return"]) == {SHORT}


def test_a_module_that_applies_the_statistics_needs_no_word():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 2)

        def forward(self, obs):
            return self.head((obs - MEAN) / DEVIATION)

    weight = balancer().weight.data
    state = {"head.weight": weight * DEVIATION, "head.bias": weight @ MEAN}
    torch.save({"model": state, "obs_rms": {"mean": MEAN, "var": DEVIATION**2}}, "agent.pt")
    assert set(pole_episodes(Whole(), weights="agent.pt")["return"]) == {SHORT}


def test_what_belongs_to_training_is_passed_over():
    network, critic = balancer(), nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimiser = torch.optim.RMSprop(network.parameters())
    network(torch.ones(4)).sum().backward()
    weight = network.weight.data.clone()
    optimiser.step()
    saved = {"model.weight": weight, "model_old.weight": -weight, "encoder": critic.state_dict(), "mean_return": 3.0}
    saved |= {
        "optimizer": optimiser.state_dict(),
        "ret_rms": RunningMeanStd(),
        "args": {"norm_obs": False, "norm_adv": True},
    }
    torch.save(saved, "agent.pt")
    assert set(pole_episodes(nn.Linear(4, 2, bias=False), weights="agent.pt")["return"]) == {SHORT}


def test_numpy_arrays_are_weights():
    arrays = {"weight": balancer().weight.detach().numpy(), "note": np.array(["text"])}
    Path("state.pkl").write_bytes(pickle.dumps({"weights": arrays}))
    np.savez("state.npz", **arrays)
    for file in ("state.pkl", "state.npz"):
        assert set(pole_episodes(nn.Linear(4, 2, bias=False), weights=file)["return"]) == {SHORT}


def actor(activation):
    layers = nn.Linear(4, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 2)
    return nn.ModuleDict({"actor": nn.Sequential(*layers)})


def test_an_activation_is_proved_by_the_file_or_named_by_the_user():
    obs = torch.rand(6, 4)

    def plays_as(network, file, **options):
        model = rb.load_model(file, env="CartPole-v1", eps_unit="raw", **options)
        return torch.allclose(model.policy.scores(obs, None), network["actor"](obs), atol=1e-6)

    relu, tanh = actor(nn.ReLU), actor(nn.Tanh)
    torch.save(relu.state_dict(), "weights.pt")
    with pytest.raises(rb.UsageError, match=r"--library cleanrl.*--activation"):
        plays_as(relu, "weights.pt")
    assert plays_as(relu, "weights.pt", activation="ReLU")
    torch.save(relu, "whole.pt")
    torch.save({"model": relu.state_dict(), "config": {"activation": "relu"}}, "with_settings.pt")
    assert plays_as(relu, "whole.pt")
    assert plays_as(relu, "with_settings.pt")
    with pytest.raises(rb.UsageError, match="says itself"):
        plays_as(relu, "whole.pt", activation="tanh")
    for file, options in (("ppo.pt", {"library": "cleanrl"}), ("ppo.cleanrl_model", {})):
        torch.save(tanh.state_dict(), file)
        assert plays_as(tanh, file, **options)


def test_an_unpublished_file_in_atlas_format_needs_its_activation(reference):
    published = next((reference / "checkpoints/mujoco").rglob("wocar_hopper.model"))
    Path("mine.model").write_bytes(published.read_bytes() + b"\0")
    with pytest.raises(rb.UsageError, match="--library atla"):
        rb.load_model("mine.model")
    obs = torch.randn(3, 11)
    usual, named, other = (
        model.policy.scores(obs, None)
        for model in (
            rb.load_model(published),
            rb.load_model("mine.model", library="atla"),
            rb.load_model("mine.model", activation="relu"),
        )
    )
    assert torch.equal(usual, named)
    assert not torch.allclose(usual, other)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("actor.onnx", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("actor.bin", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("params", b"\x81\xa6params\x80", "Flax"),
        ("run/default/_METADATA", b"{}", "Flax"),
        ("model.d3", pickle.dumps({"torch": b"", "config": "{}", "version": "2"}), "d3rlpy"),
        ("run/rllib_checkpoint.json", b"{}", "RLlib"),
        ("policy_state.pkl", pickle.dumps({"weights": {"_logits.weight": np.ones((2, 4))}}), "RLlib"),
    ],
)
def test_other_libraries_files_are_named_with_a_way_on(cli, file, content, named):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(content)
    error = cli(f"evaluate --env CartPole-v1 --model {file.split('/')[0]}", code=2).err
    assert named in error
    assert "--model file.py:" in error
