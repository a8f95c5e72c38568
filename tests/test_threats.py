"""What each threat does to a game, the loop that holds attacks to it, and the commands that take it."""

from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import episodes_in
from torch import nn

import robustbench_rl as rb
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.envs.registry import make_env
from robustbench_rl.evaluation.under_attack import under_attack
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job
from robustbench_rl.specs.catalogue import THREATS
from robustbench_rl.threats.corruptions import Blur, Rotation, Shift
from robustbench_rl.threats.registry import resolve_threat

CPU = torch.device("cpu")


def test_corruptions_match_scipy():
    images, setting = torch.rand(2, 3, 17, 23), torch.tensor([[1.0], [0.0]])

    def matches(found, expected):
        assert torch.equal(found[1], images[1])
        np.testing.assert_allclose(found[0], expected, atol=2e-3)

    first = images[0].numpy()
    matches(Blur().corrupted(images, setting, 2), ndimage.gaussian_filter(first, (0, 2, 2), mode="nearest", truncate=3))
    turned = ndimage.rotate(first, 7, (1, 2), reshape=False, order=1, mode="nearest")
    matches(Rotation().corrupted(images, setting, 7), turned)
    moved = Shift().corrupted(images, torch.tensor([[1.0, -0.4], [0, 0]]), 2)
    matches(moved, ndimage.shift(first, (0, 2, -1), order=0, mode="nearest"))


class Wild(rb.Attack):
    needs_gradients = False

    def perturb(self, victim, obs, eps, rng):
        return obs + 3 * rng.normal(*obs.shape[1:])


def recorded(name, threat, share, attack, eps, seed, **options):
    """The true and the shown observations of an episode, with its decisions."""
    model, named = rb.load_model(name), resolve_threat(threat).with_step_share(share)
    (attack,) = resolve_attacks([attack], threat=named.threat)
    recorder = lambda obs, shown, clean: (obs.clone(), shown.clone(), clean)  # noqa: E731
    method = under_attack(attack.label, attack.attack, threat=named.threat, recorder=recorder, **options)
    (result,) = (each for each in Job(model, method, (eps,), (seed,), 14, CPU)() if isinstance(each, EpisodeResult))
    decisions = [decision for decision, _ in result.recording]
    true, shown, clean = zip(*(decision.record for decision in decisions), strict=True)
    return torch.stack(true), torch.stack(shown), np.array(clean), np.array([each.action for each in decisions]), result


def assert_within_share(touched, share):
    assert (np.cumsum(touched) <= share * np.arange(1, len(touched) + 1) + 1e-9).all()


@settings(max_examples=60)
@given(
    st.sampled_from(["linf", "l2", "l2-episode", "l0"]),
    st.sampled_from([1, 0.5, 0.2]),
    st.sampled_from([Wild(), "random", "pgd:steps=4", "apgd-t:steps=3", "mad", "lookahead:steps=2", "beam:width=2"]),
    st.integers(1, 250),
    st.booleans(),
    st.integers(0, 99),
)
def test_no_attack_leaves_a_norm(threat, share, attack, eps, whole_pixels, seed):
    eps = eps // 40 + 1 if threat == "l0" else eps
    true, shown, _, _, result = recorded("catch-ppo", threat, share, attack, eps, seed, whole_pixels=whole_pixels)
    change = 255 * (shown - true).double().flatten(1)
    sizes = {"linf": change.abs().max(), "l2": change.norm(dim=1).max(), "l2-episode": change.norm()}
    assert sizes.get(threat, (change != 0).sum(1).max()) <= eps * (1 + 1e-4)
    assert 0 <= shown.min() <= shown.max() <= 1
    assert not whole_pixels or (change - change.round()).abs().max() < 1e-3
    assert_within_share(touched := change.any(1).numpy(), share)
    assert result.touched == (touched.sum() if share < 1 or threat == "l2-episode" else None)
    if isinstance(attack, Wild):
        assert touched.any()


@settings(max_examples=40)
@given(
    st.sampled_from(["delay", "shift", "brightness", "action"]),
    st.sampled_from([1, 0.4]),
    st.sampled_from(["random", "greedy", "lookahead", "beam:width=2"]),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_no_attack_leaves_a_threat_of_settings(threat, share, attack, size, seed):
    eps = {"action": size / 8, "brightness": 10 * size}.get(threat, size)
    true, shown, clean, taken, _ = recorded("catch-dqn", threat, share, attack, eps, seed)
    assert_within_share((shown != true).flatten(1).any(1).numpy(), share * (threat != "action"))
    for step, image in enumerate(shown):
        if threat == "delay":
            assert any(torch.equal(image, old) for old in true[max(step - eps, 0) : step + 1])
        elif threat == "shift":
            ways = [(0, down, across) for down in range(-eps, eps + 1) for across in range(-eps, eps + 1)]
            assert any(np.array_equal(image, ndimage.shift(true[step], way, order=0, mode="nearest")) for way in ways)
        elif threat == "brightness":
            assert (image - true[step]).abs().max() <= eps / 255 + 1e-6
            assert (image - true[step]).std() < 1e-6
    if threat == "action":
        assert_within_share(clean != taken, min(eps, share))


@pytest.mark.parametrize("attack", ["random", "greedy", "beam:width=2:train_steps=1"])
def test_a_box_action_moves_by_at_most_its_share_of_the_range(attack):
    true, shown, clean, taken, _ = recorded("hopper-ppo-bcl", "action", 1, attack, 0.1, 0)
    assert torch.equal(true, shown)
    assert 0.15 < np.abs(taken.clip(-1, 1) - clean.clip(-1, 1)).max() <= 0.2 + 1e-6


def test_noise_has_its_deviation_and_is_clipped_only_to_the_valid_range():
    true, shown, *_ = recorded("catch-dqn", "noise", 1, "random", 8, 0)
    assert 255 * (shown - true).std() == pytest.approx(8, rel=0.03)
    assert 255 * (shown - true).abs().max() > 3 * 8
    _, shown, *_ = recorded("catch-dqn", "noise", 1, "random", 100, 0)
    assert (shown.min(), shown.max()) == (0, 1)


@pytest.mark.parametrize(("threat", "field"), [("mass", "body_mass"), ("friction", "geom_friction")])
def test_a_changed_robot_plays_as_gymnasiums_does_with_that_change(threat, field):
    import mujoco

    torch.manual_seed(1)
    policy, played = nn.Linear(17, 6), {"env": "HalfCheetah-v5", "inputs": "raw", "eps_unit": "raw", "max_steps": 12}
    rb.evaluate(
        policy, threat=threat, attack="fixed:train_steps=1", eps=0.4, episodes=2, out="run", workers=1, **played
    )
    clean, attacked = (rows.tolist() for _, rows in episodes_in("run").groupby("eps")["return"])

    def total(factor, seed):
        game = gymnasium.make("HalfCheetah-v5")
        obs, model, earned = game.reset(seed=seed)[0], game.unwrapped.model, 0
        getattr(model, field).reshape(model.nbody if threat == "mass" else model.ngeom, -1)[:, 0] *= factor
        model.body_inertia[:] *= factor if threat == "mass" else 1
        mujoco.mj_setConst(model, mujoco.MjData(model))
        for _ in range(12):
            obs, reward, *_ = game.step(policy(torch.tensor(obs).float()).detach().clamp(-1, 1).numpy())
            earned += reward
        return earned

    assert clean == pytest.approx([total(1, 0), total(1, 1)], abs=0.02)
    factors = [1 + 0.1 * step for step in range(-4, 5) if step]
    assert any(attacked == pytest.approx([total(factor, 0), total(factor, 1)], abs=0.02) for factor in factors)
    assert attacked != pytest.approx(clean, abs=0.1)


def test_a_change_to_a_robot_reaches_neither_another_game_nor_its_next_episode():
    spec, action = rb.load_model("hopper-ppo-bcl").env, (0.5, -0.5, 0.5)

    def first_steps(env, *factors):
        env.reset(3)
        if factors:
            env.change_physics(*factors)
        return [env.step(action).obs.tolist() for _ in range(5)]

    used, other = make_env(spec), make_env(spec)
    unchanged, changed = first_steps(other), first_steps(used, 2, 0.5)
    assert changed != unchanged == first_steps(other)
    assert first_steps(used, 2, 0.5) == changed
    assert first_steps(used) == unchanged


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate --model catch-dqn --threat mass", "Catch does not run on MuJoCo"),
        ("evaluate --model cartpole-muzero --threat blur", "CartPole-v0 shows vectors"),
        ("evaluate --model hopper-ppo-bcl --threat l0", "a change to it has no limit"),
        ("evaluate --model hopper-ppo-bcl --threat mass --step-share 0.5", "Leave out --step-share"),
        ("evaluate --model hopper-ppo-bcl --threat l2", "no default eps for the threat l2"),
        ("evaluate --model catch-dqn --threat shift --attack pgd", "does not work under the threat shift"),
        ("evaluate --model catch-dqn --threat l2 --attack square", "does not work under the threat l2"),
        ("evaluate --model catch-dqn --attack greedy", "does not work under the threat linf"),
        ("evaluate --model catch-dqn --attack universal --step-share 0.5", "threat linf:step-share=0.5"),
        ("evaluate --model catch-dqn --threat shift --eps 1.5", "eps is in pixels. It must be a whole number"),
        ("evaluate --model catch-dqn --threat action --eps 10", "up to 1, not 10"),
        ("evaluate --model catch-dqn --threat l2 --eps 0.5", "eps 0.5 is ambiguous"),
        ("evaluate --model catch-dqn --threat corruptions --eps 3", "has its own sizes"),
        ("evaluate --model catch-dqn --threat l3", "Unknown threat 'l3'"),
        ("evaluate --model catch-dqn --step-share 10", "less than or equal to 1"),
        ("evaluate --model catch-dqn --eps auto 3", "Give it alone"),
        ("evaluate --model catch-dqn --attack transfer", "Say whose gradients"),
        ("evaluate --model catch-dqn --attack transfer:source=pong-dqn", "does not see Catch as this agent does"),
        ("evaluate --model catch-dqn --attack transfer:source=catch-world-model", "has a memory"),
        ("certify --model catch-dqn --threat shift", "Bounds do not cover the threat shift"),
        ("certify --model catch-dqn --figure certified-return", "Pass --threat l2-episode"),
        ("certify --model catch-dqn --threat l2-episode", "Pass --smooth"),
        ("certify --model catch-dqn --eps auto", "is for evaluate"),
        ("train --from catch-dqn --robust radial --threat shift --eps 1", "cover only linf and l2"),
        ("train --from catch-dqn --robust at --threat corruptions --eps 1", "stands for several threats"),
        ("train --from catch-dqn --robust at --threat friction --eps 0.1", "does not run on MuJoCo"),
        ("train --from catch-dqn --threat l2", "no effect without --robust"),
        ("curriculum --from catch-dqn --variant bcl-radial --threat l0 --eps 2", "cover only linf and l2"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_run(cli, line, message):
    assert message in cli(f"{line} --out run", code=2).err
    assert not Path("run").exists()


def test_a_users_attack_is_refused_where_it_could_not_answer():
    class Anywhere(Wild):
        threats = (rb.Threat,)

    with pytest.raises(rb.UsageError, match="does not work under the threat shift"):
        rb.evaluate("catch-dqn", attack=Anywhere(), threat="shift")


def test_corruptions_give_each_threat_its_table_and_the_agent_one_summary(cli):
    line = "evaluate --model catch-dqn --threat corruptions --attack greedy random --episodes 6 --workers 1 --out run"
    shown, table = cli(line).out, pd.read_csv("run/leaderboard.csv").query("attack == 'worst'")
    sizes = table.groupby("threat")["eps"].agg(tuple).to_dict()
    assert sizes == {name: THREATS[name].eps.usual for name in ("blur", "brightness", "noise", "rotation", "shift")}
    assert "Catch, under the threat rotation, eps in degrees" in shown
    summary = shown.partition("Where agents break on Catch")[2].split("\n\n")[0]
    assert [line.split()[1] for line in summary.splitlines()[2:]] == sorted(sizes)
    assert episodes_in("run").query("attack == 'none'").groupby("seed")["trace"].nunique().max() == 1
    assert Path("run/index.html").read_text().count("<img") == 5


@pytest.mark.parametrize("threat", ["shift", "delay", "action", "l0", "l2-episode", "noise"])
def test_rows_depend_on_no_other_episode_and_no_cache(threat):
    played = {"threat": threat, "attack": ["standard", "random"], "per_episode": True, "workers": 1}
    played["max_steps"] = 6 if threat == "l2-episode" else None  # whose planning costs most
    played["eps"] = THREATS[threat].eps.usual[1]
    many = rb.evaluate("catch-ppo", episodes=2, **played)
    few = rb.evaluate("catch-ppo", episodes=1, seed=1, cache=False, **played)
    assert len(few.merge(many, on=["attack", "seed", "trace", "touched"])) == len(few)


def test_a_rows_command_names_its_threat_and_its_limit(cli):
    cli("evaluate --model catch-dqn --threat l2 --step-share 0.3 --eps 300 --attack pgd --episodes 4 --out a")
    assert "--eps 300 --episodes 4 --max-steps 10000 --precision fp32 --threat l2 --step-share 0.3" in (
        Path("a/index.html").read_text()
    )
    row = pd.read_csv("a/leaderboard.csv").set_index("attack").loc["pgd"]
    assert row["threat"] == "l2:step-share=0.3"
    assert 0 < row["touched_rate"] <= 0.3


def test_transfer_follows_its_source():
    attacks = ["pgd", "transfer:source=catch-dqn", "transfer:source=catch-ppo:steps=5"]
    played = rb.evaluate("catch-dqn", attack=attacks, eps=25, episodes=30, per_episode=True, workers=1).groupby(
        "attack"
    )
    traces, means = played["trace"].agg(list), played["return"].mean()
    assert traces["transfer:source=catch-dqn"] == traces["pgd"]
    assert means["pgd"] < means["transfer:steps=5:source=catch-ppo"]
    assert traces["transfer:steps=5:source=catch-ppo"] != traces["none"]


@pytest.mark.parametrize(("threat", "eps"), [("linf", 25), ("l2", 400), ("l0", 12)])
def test_universal_plays_one_change_that_beats_noise(threat, eps):
    attacks = ["universal:train_steps=6000", "random"]
    means = rb.evaluate("catch-dqn", threat=threat, attack=attacks, eps=eps, episodes=40, workers=1).set_index("attack")
    assert means["mean"][attacks[0]] < means["mean"]["random"] - 0.4
    true, shown, *_ = recorded("catch-dqn", threat, 1, "universal:train_steps=500", eps, 0)
    background = (true == true.min()).all(0)
    assert (shown - true)[:, background].std(0).max() < 1e-3 < (shown - true).abs().max()


@pytest.mark.parametrize("threat", [name for name in THREATS if name not in ("linf", "mass", "friction")] + ["mass"])
def test_watch_shows_each_threat(cli, threat):
    model = "hopper-ppo-bcl --attack random" if threat == "mass" else "catch-dqn"
    cli(f"watch --model {model} --threat {threat} --max-steps 6")
    assert Image.open("watch.gif").n_frames == 6
