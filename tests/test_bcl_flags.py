"""The command lines of the BCL repository, and the paper's recipes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, dueling_state, episodes_in, settings_for

import robustbench_rl as rb
from robustbench_rl.curriculum.loop import Phase
from robustbench_rl.curriculum.request import make_plan
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.training.algorithms import dqn, ppo
from robustbench_rl.training.hardening.terms import Hardening
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.run import TrainingRun


@pytest.fixture
def asked(cli, monkeypatch):
    """The run that a `train` line asks for, unstarted, and what it printed to stderr."""
    runs = []
    monkeypatch.setattr(TrainingRun, "run_to_completion", lambda self, show_progress: runs.append(self))

    def ask(flags):
        err = cli(f"train {flags}").err
        return runs.pop(), err

    return ask


def test_the_authors_atari_training_command(cli):
    torch.save(dueling_state(4)[0], "pong.pt")
    result = cli("train --env PongNoFrameskip-v4 --robust --load-path pong.pt --linear-kappa --kappa-end 0.5 "
        "--attack-epsilon-start 3.0 --lr 0.000000125 --adam-eps 0.00015 --max-episode-length 5 "
        "--total-frames 8 --envs 2 --batch-size 2 --exp-name mine --threads 1 --no-final-attack")  # fmt: skip
    model = rb.load_model("runs/mine")
    expected = {"robust": "at", "eps_start": 3, "eps": 4, "kappa": 1, "kappa_end": 0.5, "lr": 1.25e-7}
    assert model.history[-1].settings.items() >= expected.items()
    assert model.env == EnvSpec(id="PongNoFrameskip-v4", preprocessing="bcl")
    assert "does not beat blind play" in result.err


@pytest.mark.parametrize("robust", ["", "--robust radial"])
def test_the_authors_procgen_training_command(cli, published, robust):
    flags = f"--exp-name new --env-name=jumper --eps-start 1.0 --epsilon-end 3.92e-3 {robust}"
    flags += " --steps 8 --max-steps 2 --guard-episodes 2 --envs 2 --threads 1 --no-final-attack"
    cli(f"train {flags}", f"--model-file={published / 'Jumper_ppo.pt'}")
    settings = rb.load_model("runs/new").history[-1].settings
    assert (settings["eps_start"], settings["eps"], settings["max_steps"]) == (1, 2, 2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kappa-end 0.3", {"kappa": 0.3, "kappa_end": None}),
        ("--updates-per-frame 16 --replay-initial 9", {"batch_size": 128, "train_every": 8, "learning_starts": 9}),
        ("--exp-epsilon-end 0.2 --exp-epsilon-decay 7", {"explore_start": 1, "explore_end": 0.2, "explore_steps": 7}),
        (
            "--total-frames 800 --attack-epsilon-schedule 600 --no-smoothed",
            {"ramp": "linear", "ramp_start": 0, "ramp_end": 0.75, "pace": False},
        ),
        ("--loss-fn approach_2 --optimizer Adam --skip-rate 4 --env-config config.json", {"robust": "radial"}),
    ],
)
def test_their_dqn_flags_get_their_meaning(asked, flags, expected):
    run, _ = asked(f"--load-path catch-dqn --robust --save-model-dir models {flags}")
    assert run.settings.model_dump().items() >= expected.items()
    assert run.folder == Path("models/catch-dqn-eps1.0")


def test_their_procgen_flags_get_their_meaning(asked):
    run, err = asked(
        "--agent ppo --env-name jumper --distribution-mode hard --num-levels 50 --start-level 7 --num-envs 3 "
        "--nsteps 5 --nepochs 2 --lam 0.5 --clip-range 0.3 --ent-coef 0.1 --vf-coef 0.2 --max-steps 900 "
        "--num-threads 4 --save-interval 9 --log-dir log --exp-name a"
    )
    expected = {"levels": 50, "start_level": 7, "envs": 3, "rollout_steps": 5, "epochs": 2, "gae_lambda": 0.5}
    expected |= {"clip": 0.3, "entropy_weight": 0.1, "value_weight": 0.2, "steps": 900, "max_steps": None}
    assert run.settings.model_dump().items() >= expected.items()
    assert (run.env.id, run.folder) == ("procgen:jumper:hard", Path("log/a"))
    assert "--max-steps is the length of training" in err


def test_shared_names_keep_our_meaning_without_a_flag_of_theirs(asked):
    run, _ = asked("--agent ppo --env procgen:jumper --max-steps 900 --kappa-end 0.3 --out run")
    assert (run.settings.max_steps, run.settings.kappa, run.settings.kappa_end) == (900, 0.5, 0.3)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("evaluate --num-levels 200", "--start-level 0"),
        ("evaluate --video", "watch"),
        ("evaluate --env-name jumper --distribution-mode extreme", "easy or hard"),
        ("train --optimizer RMSprop", "Adam"),
        ("train --loss-fn approach_1", "--robust radial"),
        ("train --resume-training a.pt", "--load-path"),
        ("train --num-levels 0", "--levels"),
        ("train --updates-per-frame 0", "above 0"),
    ],
)
def test_a_flag_without_a_counterpart_says_what_to_type(cli, line, advice):
    assert advice in cli(line, code=2).err


@pytest.mark.parametrize(("flag", "attacks"), [("", set()), ("--fgsm", {"fgsm"})])
def test_gwc_and_acr_certify(cli, flag, attacks):
    cli(f"evaluate --load-path catch-dqn --gwc --acr {flag} --eps 1 --num-episodes 2 --workers 1 --out run")
    rows = episodes_in("run").query("eps > 0")
    assert set(rows["attack"]) == {"greedy-worst-case", "certification-rate", *attacks}


def first_phase(recipe, **flags):
    plan = make_plan({"recipe": recipe, **flags})
    stage = plan.stages[0]
    return plan.settings(Phase(1, stage.loss, plan.recipe.start, stage.grid[0], ""), 1).model_dump()


AUTHORS_WAY = {"anchor": 0, "pace": False, "guard": False, "warm_up": 0, "robust_share": 1, "lr_end": 1}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"eps_start": 3, "eps": 4, "kappa": 0.8, "kappa_end": None, "learning_starts": 256, "perturb_once": True}),
        ({"variant": "at"}, {"eps_start": 0, "eps": 25, "kappa": 1, "kappa_end": 0.5, "inner_attack": "ri-fgsm"}),
        ({"variant": "ncl"}, {"eps_start": 0, "eps": 1, "kappa": 1, "kappa_end": 0.5}),
        ({"variant": "ncl", "loss": "radial"}, {"eps_start": 1, "kappa": 0.8, "learning_starts": 50_000}),
        ({"variant": "bcl-radial"}, {"eps_start": 1, "bounds": "interval", "clip_box": True}),
    ],
)
def test_the_papers_dqn_recipe(flags, expected):
    found = first_phase("paper-pong", **{"from": "pong-dqn"} | flags)
    assert found.items() >= (AUTHORS_WAY | {"max_grad_norm": 0, "steps": 4_500_000} | expected).items()


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        ("fruitbot", {"inner_attack": "ri-fgsm", "inner_loss": "own-value", "inner_start": "random"}),
        ("jumper", {"inner_attack": "pgd", "inner_steps": 10, "inner_loss": "action", "inner_start": "clean"}),
    ],
)
def test_the_papers_ppo_recipes(published, game, expected):
    shared = {"gamma": 0.999, "reward_gamma": 0.99, "standardise": "rollout", "ramp_foldings": 13.8, "clip": 0.2}
    assert first_phase(f"paper-{game}", checkpoints=published).items() >= (AUTHORS_WAY | shared | expected).items()


def learner_from(name, kind, **chosen):
    parent = rb.load_model(name)
    settings = settings_for(parent.agent, parent.env, parent, {"anchor": 0, "pace": False, "guard": False} | chosen)
    return kind(parent.policy.module, settings, Setup(parent.env, CPU))


def test_perturb_once_attacks_each_step_once_and_trains_on_that(monkeypatch):
    attack, made = Hardening._attack, []
    monkeypatch.setattr(Hardening, "_attack", lambda *arguments: made.append(attack(*arguments)) or made[-1])
    learner = learner_from("catch-dqn", dqn.DQN, robust="at", eps=8, eps_start=8, perturb_once=True, learning_starts=8)
    for _ in range(5):
        learner.advance()
    assert (len(learner.losses), learner.steps) == (10, 40)
    assert sum(map(len, made)) == learner.steps + learner.settings.envs  # each game's next step is chosen already
    batch = learner.replay.batch(learner.replay.draw_uniformly(16, learner.rng), 1, 0.9)
    distance = np.abs(batch.extras - batch.obs.reshape(16, -1) / 255).max(1)
    assert distance == pytest.approx(8 / 255, abs=1e-6)


def test_advantages_can_be_standardised_over_the_rollout():
    rollouts = {}
    for over in ("minibatch", "rollout"):
        with torch.no_grad():
            rollouts[over] = learner_from("catch-ppo", ppo.PPO, standardise=over)._collect()
    advantage = rollouts["rollout"].choices.advantage
    assert (advantage.mean().item(), advantage.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert torch.equal(rollouts["rollout"].value_target, rollouts["minibatch"].value_target)
