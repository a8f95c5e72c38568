"""What a number means: the threat model, the seeds, and the savings that must change no row."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from support import catch_mlp, episodes_in
from torch import nn

import robustbench_rl as rb
from robustbench_rl.accel import frame_cache
from robustbench_rl.accel.packed import Chain
from robustbench_rl.agents import search
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.observations import to_tensor


def rows(model="catch-dqn", **settings):
    return rb.evaluate(model, per_episode=True, **{"attack": "pgd", "workers": 1, "eps": 20} | settings)


def test_rows_are_those_of_a_plain_loop():
    model = rb.load_model(nn.Linear(4, 2), env="CartPole-v1", inputs="unit")
    env, expected = make_env(model.env), []
    for seed in range(5, 45):
        obs, total, ended = env.reset(seed), 0, False
        while not ended:
            obs, reward, ended, *_ = env.step(int(model.policy.scores(to_tensor(obs[None]), None).argmax()))
            total += reward
        expected.append(total)
    found = rows(model, attack="none", episodes=40, seed=5)
    assert found["return"].tolist() == found["length"].tolist() == expected
    assert found["seed"].tolist() == list(range(5, 45))
    assert len(set(expected)) > 1


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("catch-dqn", {"attack": ["pgd", "random", "ri-fgsm-multi-t:restarts=8"], "eps": [2, 20], "episodes": 40}),
        ("catch-ppo", {"attack": "pgd:steps=5", "actions": "sampled"}),
        ("pong-dqn", {"attack": "pgd:steps=5", "eps": 1, "episodes": 10, "max_steps": 60}),
    ],
)
def test_the_cache_and_the_bounds_change_no_row(model, settings, monkeypatch):
    expected = rows(model, cache=False, skip_certified=False, **settings)
    assert_frame_equal(rows(model, **settings), expected)
    monkeypatch.setattr(frame_cache, "CACHE_ENTRIES", 5)
    assert_frame_equal(rows(model, **settings), expected)
    assert expected["flips"].sum() > 0


def test_workers_and_adding_to_a_folder_change_no_row():
    settings = {"attack": ["pgd", "ri-fgsm"], "episodes": 12}
    rows(["catch-dqn", "catch-ppo"], out="whole", workers=2, eps=[10, 20], **settings)
    rows("catch-ppo", out="pieces", **settings | {"episodes": 5})
    rows(["catch-dqn", "catch-ppo"], out="pieces", eps=[20, 10], **settings)
    for name in ("episodes.csv", "leaderboard.csv", "leaderboard.md"):
        assert Path("whole", name).read_text() == Path("pieces", name).read_text()


class Counting(rb.Attack):
    deterministic, needs_gradients = True, False

    def __init__(self):
        self.seen = []

    def perturb(self, victim, obs, eps, rng):
        self.seen += [frame.numpy().tobytes() for frame in obs]
        return obs


def test_each_frame_is_attacked_once_and_a_finished_run_is_not_repeated():
    attack = Counting()
    rows(attack=attack, episodes=100, out="folder", eps=100)
    assert 100 < len(attack.seen) == len(set(attack.seen)) < 1100
    attack.seen.clear()
    rows(attack=attack, episodes=100, out="folder", eps=100)
    assert not attack.seen


def test_certified_steps_are_not_attacked():
    policy, attack = catch_mlp(), Counting()
    policy[-1].bias.data[1] = 100
    rows(policy, env="Catch", attack=attack)
    assert not attack.seen
    rows(policy, env="Catch", attack=attack, skip_certified=False)
    assert attack.seen


class Cheat(rb.Attack):
    needs_gradients = False

    def __init__(self, answer):
        self.answer = answer

    def perturb(self, victim, obs, eps, rng):
        return self.answer(obs)


class Brightness(rb.Policy):
    """Adds up the top right pixel of all that it sees, and moves right once the sum passes `limit`."""

    deterministic = True

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def initial_state(self):
        return torch.zeros(1)

    def scores(self, obs, state):
        excess = state + obs[:, 0, 2, -1:] - self.limit
        return torch.cat([-excess, -excess.abs() - 1, excess], 1)

    def act(self, obs, state, rng):
        return self.scores(obs, state).argmax(1), state + obs[:, 0, 2, -1:]


@pytest.mark.parametrize("answer", [lambda obs: obs + 5, lambda obs: obs.fill_(torch.inf)])
def test_the_evaluator_clips_and_the_state_keeps_the_perturbation(answer):
    # On seed 1 the ball is in another column, so the pixel is 32: 352 over 11 steps, or 462 with 10 more.
    def traces(limit):
        return rows(Brightness(limit / 255), env="Catch", attack=Cheat(answer), eps=10, episodes=1, seed=1)["trace"]

    assert traces(461).nunique() == 2
    assert traces(463).nunique() == 1


@pytest.mark.parametrize(("answer", "message"), [(lambda obs: obs * torch.nan, "NaN"), (lambda obs: obs[0], "shape")])
def test_a_broken_attack_stops_the_run(answer, message):
    with pytest.raises(rb.UsageError, match=message):
        rows(attack=Cheat(answer), out="folder")
    assert not Path("folder/episodes.csv").exists() or "Cheat" not in set(episodes_in("folder")["attack"])


class NaNAtTheEnd(nn.Module):
    def forward(self, obs):
        late = (obs[:, 0, 20].amax(1, keepdim=True) == 224 / 255).float()
        return obs.flatten(1)[:, :3] + (-late).sqrt()


class NaNGradient(nn.Module):
    def forward(self, obs):
        return obs.flatten(1)[:, :3] + (obs * 0).sqrt().sum((1, 2, 3))[:, None]


@pytest.mark.parametrize(
    ("policy", "attack", "where"), [(NaNAtTheEnd(), "none", "scores"), (NaNGradient(), "pgd", "gradients")]
)
def test_nan_from_a_policy_is_never_scored(policy, attack, where):
    with pytest.raises(rb.UsageError, match=f"NaN or infinity in its {where}"):
        rows(policy, env="Catch", attack=attack, out="folder")
    assert not Path("folder/episodes.csv").exists() or attack not in set(episodes_in("folder")["attack"])


def test_the_step_cap_is_reported():
    found = rows(attack="none", max_steps=4)
    assert (found["length"] == 4).all()
    assert found["truncated"].all()
    assert not rows(attack="none", max_steps=11)["truncated"].any()


def test_sampled_actions_follow_the_softmax():
    from robustbench_rl.agents.policy import ModulePolicy, SampledPolicy

    logits = torch.tensor([0.1, 0.0, 0.6, 0.3]).log().expand(3000, 4)
    actions, _ = SampledPolicy(ModulePolicy(nn.Identity())).act(
        logits, None, rb.Draws.keyed((row,) for row in range(3000))
    )
    assert (actions.bincount() / 3000).tolist() == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.03)


def test_chance_is_not_counted_as_a_flip():
    found = rows(catch_mlp(), env="Catch", attack=Cheat(lambda obs: obs), actions="sampled")
    assert found["flips"].sum() == 0
    assert found["trace"].nunique() == 20


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"max_steps": 5}, "max_steps"),
        ({"actions": "sampled"}, "actions"),
        ({"precision": "bf16"}, "precision was fp32, now bf16"),
    ],
)
def test_incomparable_settings_are_refused(change, named):
    rows(attack="fgsm", out="folder", episodes=2, precision="fp32")
    before = {path: path.read_bytes() for path in Path("folder").iterdir()}
    with pytest.raises(rb.UsageError, match=named):
        rows(attack="fgsm", out="folder", episodes=2, **change)
    assert before == {path: path.read_bytes() for path in before}


def test_changed_weights_under_an_old_name_are_refused():
    rows(rb.load_model(catch_mlp(), env="Catch", name="mine"), attack="none", out="folder")
    with pytest.raises(rb.UsageError, match="mine on Catch: weights was"):
        rows(rb.load_model(catch_mlp(), env="Catch", name="mine"), attack="none", out="folder")


def test_part_of_a_set_of_episodes_is_never_summarised():
    rows(attack="fgsm", out="folder", episodes=6)
    kept = pd.read_csv("folder/episodes.csv").query("attack == 'none' or episode != 4")
    kept.to_csv("folder/episodes.csv", index=False)
    assert rb.evaluate("catch-dqn", attack="none", episodes=6, out="folder")["attack"].tolist() == ["none"]
    assert "unfinished" in Path("folder/leaderboard.md").read_text()


def test_the_users_module_is_left_as_it_was():
    policy = nn.Sequential(nn.Dropout(), catch_mlp())
    rows(policy, env="Catch", episodes=1)
    assert policy.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in policy.parameters())


@pytest.mark.cuda
def test_the_gpu_agrees_with_the_cpu():
    cpu, gpu = (
        rb.evaluate("catch-dqn", attack="bcl", eps=25, episodes=100, device=device) for device in ("cpu", "cuda")
    )
    assert gpu["mean"].tolist() == pytest.approx(cpu["mean"].tolist(), abs=0.25)
    assert gpu.loc[gpu["attack"] == "none", "mean"].item() == cpu.loc[cpu["attack"] == "none", "mean"].item()


def test_a_bfloat16_search_runs_at_one_batch_size_and_changes_no_row_with_the_cache(monkeypatch):
    sizes, search_copy = [], search.search_copy

    def watched(network, dtype):
        copy = search_copy(network, dtype)
        if dtype == torch.bfloat16:
            method = "run" if isinstance(copy[0], Chain) else "forward"
            first_layer = getattr(copy[0], method)
            setattr(copy[0], method, lambda obs: sizes.append(len(obs)) or first_layer(obs))
        return copy

    monkeypatch.setattr(search, "search_copy", watched)
    settings = {"attack": "pgd:steps=3", "episodes": 11, "precision": "bf16", "workers": 1, "per_episode": True}
    cached, plain = (rb.evaluate("catch-dqn", eps=10, cache=cache, **settings) for cache in (True, False))
    assert cached.equals(plain)
    assert cached["flips"].sum() > 0
    assert len(sizes) > 20
    assert len(set(sizes)) == 1
