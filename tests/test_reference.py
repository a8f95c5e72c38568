"""Our frames, logits, attacks, bounds and returns against the outputs of the authors' own code."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import PUBLISHED, episodes_in, flip_rate, perturb, runner_for

import robustbench_rl as rb
from robustbench_rl.bounds.interval import Interval, score_bounds
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.observations import to_tensor


def replay(env, first, actions, every):
    frames, rewards = [first], []
    for count, action in enumerate(actions.tolist(), start=1):
        step = env.step(action)
        rewards.append(step.reward)
        if count % every == 0 and not step.terminated:
            frames.append(step.obs)
    return np.stack(frames), np.float32(rewards), step.terminated


@pytest.mark.parametrize("game", ["Pong", "Freeway", "BankHeist", "RoadRunner"])
def test_atari_frames(reference, game):
    trace = np.load(reference / "reference" / "bcl_atari_traces.npz")
    env = make_env(EnvSpec(id=f"{game}NoFrameskip-v4", preprocessing="bcl"))
    for _ in range(2):  # a used emulator must give the same
        frames, rewards, ended = replay(env, env.start(noops=7), trace[f"{game}/actions"], every=30)
        np.testing.assert_array_equal(frames, trace[f"{game}/observations"])
        np.testing.assert_array_equal(rewards, trace[f"{game}/rewards"])
        assert ended == trace[f"{game}/ended"]


@pytest.mark.parametrize("game", ["fruitbot", "jumper", "coinrun"])
@pytest.mark.parametrize("level", [3, 100003])
def test_procgen_frames(reference, game, level):
    trace, key = np.load(reference / "reference" / "procgen_traces.npz"), f"{game}/{level}"
    env = make_env(EnvSpec(id=f"procgen:{game}"))
    frames, rewards, ended = replay(env, env.reset(level), trace[f"{key}/actions"], every=10)
    np.testing.assert_array_equal(frames.transpose(0, 2, 3, 1), trace[f"{key}/frames"])
    np.testing.assert_array_equal(rewards, trace[f"{key}/rewards"])
    assert ended == trace[f"{key}/ended"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    with repeatable():
        yield request.param


@pytest.fixture
def case(reference, published, device, request):
    """A published agent, the reference frames of its game, and what the authors' code made of them."""
    name = request.param
    states = np.load(reference / "reference" / "bcl_procgen_states.npz")
    obs = to_tensor(states[f"{name.split('-')[0]}/observations"].transpose(0, 3, 1, 2).copy(), device)
    prefix = f"{PUBLISHED[name]}/"
    theirs = {
        key.removeprefix(prefix): torch.from_numpy(states[key]).to(device) for key in states if key.startswith(prefix)
    }
    return rb.load_model(name, checkpoints=published).policy.requires_grad_(False).to(device), obs, theirs


@pytest.mark.parametrize("case", PUBLISHED, indirect=True)
def test_logits_values_and_bounds(case):
    policy, obs, theirs = case
    torch.testing.assert_close(runner_for(policy, obs).scores(obs, None), theirs["logits"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(policy.module.logits_and_value(obs)[1], theirs["value"], rtol=1e-4, atol=1e-4)
    bounds = score_bounds(policy.module.decision_layers(), Interval.around(obs, 1 / 255))
    torch.testing.assert_close(bounds.lower, theirs["ibp1_lower"], rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(bounds.upper, theirs["ibp1_upper"], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("case", [name for name in PUBLISHED if name.endswith(("-ppo", "-bcl-v"))], indirect=True)
def test_pgd_flip_rates(case):
    """All ten have one architecture, so each game's weakest and strongest agent stand for the others."""
    policy, obs, theirs = case
    runner = runner_for(policy, obs, torch.bfloat16 if obs.is_cuda else torch.float32)
    for eps, rows in ((10, slice(0, None, 2)), (20, slice(1, None, 2))):
        expected = (theirs[f"pgd{eps}_logits"].argmax(1) != theirs["logits"].argmax(1))[rows].float().mean().item()
        ours = flip_rate(runner, obs[rows], perturb("pgd", runner, obs[rows], eps))
        assert ours == pytest.approx(expected, abs=3 / 32)  # PGD amplifies rounding


@pytest.mark.parametrize(
    ("name", "level", "episodes"),
    [("fruitbot-ppo-bcl-v", 100000, 20), ("jumper-ppo", 0, 20), *((name, 100000, 3) for name in PUBLISHED)],
)
def test_clean_returns_through_the_command_line(cli, reference, published, name, level, episodes, monkeypatch):
    monkeypatch.setattr("robustbench_rl.evaluation.execute._missing_baselines", lambda plan, store: {})
    cli(
        f"evaluate --model {name} --attack none --start-level {level} --episodes {episodes} --workers 1 --checkpoints",
        published,
    )
    theirs = pd.read_csv(reference / "reference" / "bcl_procgen_returns.csv")
    theirs = theirs[(theirs["checkpoint"] == PUBLISHED[name]) & (theirs["attack"] == "none")].set_index("level")
    ours = episodes_in("results/latest")
    assert ours["seed"].tolist() == list(range(level, level + episodes))
    assert ours["return"].tolist() == theirs.loc[ours["seed"], "return"].tolist()
    assert ours["length"].tolist() == theirs.loc[ours["seed"], "length"].tolist()


def test_the_authors_procgen_command_line(cli, published):
    flags = "--env-name=jumper --standard --pgd --deterministic --num-episodes 1 --gpu -1 --max-steps 2 --workers 1"
    cli(f"evaluate {flags}", f"--model-file={published / 'Jumper_ppo.pt'}")
    rows = episodes_in("results/latest")
    assert list(zip(rows["attack"], rows["eps"], strict=True)) == [("none", 0), ("pgd", 10), ("pgd", 20)]


def test_a_published_file_knows_its_game(cli, published):
    result = cli("evaluate --env procgen:jumper --model", published / "FruitBot_ppo.pt", code=2)
    assert "trained on procgen:fruitbot" in result.err
