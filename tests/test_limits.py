"""Every size has a limit, and input past it is refused before any work."""

from pathlib import Path

import numpy as np
import pytest

import robustbench_rl as rb
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.schema import read_toml
from robustbench_rl.specs.attacks import AttackOptions
from robustbench_rl.specs.curriculum import Schedule
from robustbench_rl.specs.evaluation import CertifySettings, EvalSettings
from robustbench_rl.specs.learners import LEARNER_SETTINGS
from robustbench_rl.specs.training import TrainingMachine
from robustbench_rl.training.request import prepare_run
from robustbench_rl.training.resources import Resources

RECORDS = [AttackOptions, CertifySettings, EvalSettings, Schedule, TrainingMachine, *LEARNER_SETTINGS.values()]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_every_whole_number_but_a_seed_has_a_limit(record):
    for name, schema in record.model_json_schema()["properties"].items():
        for option in schema.get("anyOf", [schema]):
            if option.get("type") == "integer" and name not in ("seed", "start_level"):
                assert option.keys() & {"maximum", "exclusiveMaximum"}, name


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evaluate --workers 100000", "1000"),
        ("evaluate --attack lookahead:horizon=999999999", "1000000"),
        ("train --agent dqn --env Catch --train-every 1e-9 --out run", "0.001"),
        ("train --agent dqn --env Pong --buffer-size 900000000 --out run", "--buffer-size, the run needs 12,700.8 GB"),
        ("train --agent ppo --env Pong --envs 10000 --rollout-steps 100000 --steps 1000000000 --out run", "--envs and"),
    ],
)
def test_a_size_past_its_limit(cli, line, cause):
    assert cause in cli(line, code=2).err
    assert not list(Path().iterdir())


def test_the_help_states_the_limits(capsys):
    from robustbench_rl.cli.main import main

    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "side by side. At most 10,000." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "text",
    [
        "a." * 30_000 + "b = 1",
        '"a,=".' * 9_000 + "b = 1",
        "[" + "a." * 99 + "b]",
        "a = " + "[" * 5000,
        "a = " + "{a=" * 5000,
    ],
    ids=range(5),
)
def test_deeply_nested_toml_is_refused(text):
    Path("deep.toml").write_text(text)
    with pytest.raises(rb.UsageError, match="limit of 32 levels"):
        read_toml(Path("deep.toml"))


def test_dots_and_brackets_in_text_are_not_nesting():
    busy = "[{a." * 50
    Path("fine.toml").write_text(f"a = \"{busy}\\\"\"\nb = '''\n{busy}'''\n# {busy}\nc = [{'0.5, ' * 99}]")
    assert read_toml(Path("fine.toml"))["b"] == busy


@pytest.mark.parametrize(("rewards", "learnt"), [("clip", [1, -1, 0]), ("sqrt", [1, -3, 0]), ("raw", [10, -90, 0])])
def test_dqn_learns_from_rewards_as_scaled(rewards, learnt, monkeypatch):
    run = prepare_run({"agent": "dqn", "env": "Catch", "envs": 3, "n_step": 1, "rewards": rewards, "out": "run"})
    learner, never, samples = run.learner(run.network(), 0, Resources()), np.zeros(3, bool), []
    learner.remember(
        learner.greedy_actions(learner.tensor(learner.envs.obs)),
        Transitions(np.float32([10, -90, 0]), never, never, learner.envs.obs),
    )
    loss = learner.loss
    monkeypatch.setattr(learner, "loss", lambda sample, *rest: samples.append(sample) or loss(sample, *rest))
    learner.update()
    assert set(samples[0].reward.tolist()) == set(learnt)
