"""Every agent of a game is attacked in one box, whatever its normaliser."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import robustbench_rl as rb
from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.deviations import robot_deviations
from robustbench_rl.envs.encoding import NEVER_VARIED
from robustbench_rl.envs.registry import make_env
from robustbench_rl.specs.cards import read_card, zoo_cards

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")
SHORT = {"attack": "pgd:steps=5", "episodes": 2, "max_steps": 25, "workers": 1}
TINY = {"steps": 64, "envs": 2, "rollout_steps": 32, "batch_size": 32, "epochs": 1}
PHASE = TINY | {"robust": "radial", "eps": 0.05, "guard": False, "guard_episodes": 2, "final_attack": False}


def rescaled(model, factor, name):
    """The same play behind a normaliser whose deviations are wider. A power of two changes no rounding."""
    network, normaliser = copy.deepcopy(model.policy.module), model.env.normaliser
    factors = np.where(np.arange(len(normaliser.mean)) % 2, factor, 1.0)
    for layer in network.layers_on_the_input():
        layer.weight.data *= torch.tensor(factors).float()
    wider = normaliser.model_copy(update={"deviation": tuple(factors * normaliser.deviation)})
    env = model.env.model_copy(update={"normaliser": wider})
    return replace(model, name=name, env=env, policy=policy_of(network), sha256=name, about={})


def means(table, attack="pgd:steps=5"):
    return table[table["attack"] == attack].set_index("model")["mean"]


@pytest.fixture(scope="module")
def hopper():
    return rb.load_model("hopper-ppo-bcl")


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return rb.train(agent="ppo", env="Pendulum-v1", out=tmp_path_factory.mktemp("runs") / "first", **TINY)


def test_rescaling_a_normaliser_leaves_the_default_figure_as_it_is(hopper):
    wide = rescaled(hopper, 4, "wide")
    apart = [means(rb.evaluate(model, **SHORT)).item() for model in (hopper, wide)]
    assert apart[0] == pytest.approx(apart[1], rel=1e-6)
    own = rb.evaluate([hopper, wide], eps_unit="std", **SHORT)
    assert means(own, "none").nunique() == 1
    assert abs(means(own)["wide"] - means(own)[hopper.name]) > 0.1


def test_eps_moves_each_of_the_games_values_by_the_tables_deviation(hopper):
    class Upwards(rb.Attack):
        needs_gradients, seen = False, []

        def perturb(self, victim, obs, eps, rng):
            self.seen.append(victim.scores(obs + eps)[0])
            return obs

    rb.evaluate(hopper, attack=Upwards(), eps=0.5, episodes=1, max_steps=1, workers=1)
    game = hopper.env.model_copy(update={"eps_unit": "raw"})
    moved = make_env(game).reset(0) + 0.5 * np.array(robot_deviations(game))
    expected = hopper.policy.scores(torch.tensor(hopper.env.normaliser.encoding.encode(moved)).float()[None], None)
    torch.testing.assert_close(Upwards.seen[-1], expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("robot", ["hopper", "walker", "halfcheetah", "ant"])
def test_the_table_holds_the_medians_of_the_published_normalisers(robot, reference):
    names = [name for name, path in zoo_cards().items() if name.startswith(robot) and read_card(path).download]
    models = [rb.load_model(name, checkpoints=reference / "checkpoints") for name in names]
    deviations = np.ma.masked_equal([model.env.normaliser.deviation for model in models], NEVER_VARIED)
    medians = np.ma.median(deviations, 0).filled(NEVER_VARIED)
    np.testing.assert_allclose(robot_deviations(models[0].env), medians, rtol=1e-3)


def test_each_version_of_ant_has_the_table_for_its_own_entries():
    old, short, new = (robot_deviations(EnvSpec(id=f"Ant-v{at}", inputs="raw", eps_unit="raw")) for at in (2, 4, 5))
    assert (len(old), short, new) == (111, old[:27], old[:27] + old[33:])


def test_another_game_takes_the_deviations_of_its_folders_first_model(pendulum):
    wide, settings = rescaled(pendulum, 8, "wide"), SHORT | {"eps": 0.5}
    rb.evaluate(pendulum, out="out", **settings)
    later = rb.evaluate(wide, out="out", **settings)
    assert means(later)["wide"] == pytest.approx(means(later)["first"], rel=1e-6)
    rules = json.loads(Path("out/run.json").read_text())["envs"]["Pendulum-v1"]
    assert (rules["eps_unit"], rules["eps_scale"]) == ("shared", list(pendulum.env.normaliser.deviation))

    named = rb.evaluate([pendulum, wide], eps_scale="wide", **settings)
    assert means(named)["first"] == pytest.approx(means(rb.evaluate(wide, **settings)).item(), rel=1e-6)
    assert set(named["protocol"]).isdisjoint(later["protocol"])
    with pytest.raises(rb.UsageError, match="eps_scale"):
        rb.evaluate([pendulum, wide], eps_scale="wide", out="out", **settings)


def test_an_agent_without_a_normaliser_can_be_attacked_in_a_robots_box():
    table = rb.evaluate(torch.nn.Linear(11, 3), env="Hopper-v5", inputs="raw", eps_unit="shared", eps=0.1, **SHORT)
    assert set(table["eps_unit"]) == {"shared"}
    with pytest.raises(rb.UsageError, match="--eps-scale"):
        rb.evaluate(torch.nn.Linear(3, 1), env="Pendulum-v1", inputs="raw", eps_unit="shared", eps=0.1, **SHORT)
    with pytest.raises(rb.UsageError, match="for vectors"):
        rb.evaluate("catch-dqn", eps_unit="shared", eps=0.1, **SHORT)
    with pytest.raises(rb.UsageError, match="--eps-scale is for --eps-unit shared"):
        rb.evaluate("hopper-ppo-bcl", eps_unit="std", eps_scale="hopper-ppo-bcl", **SHORT)


def test_agents_in_their_own_boxes_are_neither_ranked_nor_grouped_together(hopper, cli):
    rb.evaluate(hopper, eps_unit="std", out="own", **SHORT)
    table = rb.evaluate(rescaled(hopper, 4, "hopper-wide"), out="own", **SHORT)  # the folder keeps its unit
    assert set(table["eps_unit"]) == {"std"}
    assert set(table.loc[table["eps"] > 0, "rank_high"]) == {1}
    shown = cli("leaderboard own --out merged --group both=hopper-*").out
    assert "are not ranked, since each was attacked in its own box" in shown
    assert "attacked in different boxes" in shown


def test_robust_training_on_a_robot_is_in_the_shared_box(hopper):
    table = robot_deviations(hopper.env)
    child = rb.train(hopper, out="child", lr=1e-12, **PHASE)
    assert (child.env.eps_unit, child.env.eps_scale) == ("shared", table)
    for unit in (None, "std"):
        both = rb.evaluate([hopper, "./child"], eps=0.05, eps_unit=unit, **SHORT | {"attack": "fgsm", "max_steps": 3})
        assert means(both, "fgsm")["child"] == pytest.approx(means(both, "fgsm")[hopper.name], rel=1e-4)
    assert rb.train(hopper, out="own", eps_unit="std", **PHASE).env.eps_unit == "std"
    assert rb.train(hopper, out="own", **PHASE).env.eps_unit == "std"
    assert rb.train(agent="ppo", env="Hopper-v2", out="new", **PHASE).env.normaliser.deviation == table
