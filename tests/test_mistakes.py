"""Each mistake exits 2 with its cause, before anything is played."""

import os
import zipfile
from importlib import util
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import dueling_state

from robustbench_rl.envs import procgen, registry
from robustbench_rl.zoo.inert import torch_files

PONG = "--env PongNoFrameskip-v4"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evalute", "Did you mean 'evaluate'"),
        ("evaluate --episode 3", "Did you mean '--episodes'"),
        ("evaluate --model catch-dqm", "Did you mean 'catch-dqn'"),
        ("evaluate --model tetris-*", "No model in the zoo matches"),
        ("evaluate --model absent.pt", "There is no file"),
        ("evaluate --model .", "no model.toml"),
        ("evaluate --attack pdg", "Did you mean 'pgd'"),
        ("evaluate --attack absent.toml", "Cannot read absent.toml"),
        ("evaluate --attack pgd:stepz=3", "Did you mean 'steps'"),
        ("evaluate --attack random --steps 3", "setting steps"),
        ("evaluate --restarts 0", "restarts"),
        ("evaluate --env PongNoFrameSkip-v5", "Did you mean 'PongNoFrameskip-v4'"),
        ("evaluate --env procgen:fruitbat", "Did you mean 'procgen:fruitbot'"),
        ("evaluate --model catch-dqn --env Pong", "trained on Catch"),
        ("evaluate --model catch-dqn --preprocessing v1", "Atari"),
        ("evaluate --env Acrobot-v1", "no model for Acrobot-v1"),
        ("evaluate --eps -1", "from 0 to 255"),
        ("evaluate --eps nan", "from 0 to 255"),
        ("evaluate --eps 256", "from 0 to 255"),
        ("evaluate --eps ten", "not a number"),
        ("evaluate --eps 2,5", "Write 2.5 for one value, or 2 5 for two"),
        ("evaluate --model cartpole-muzero --eps-unit raw", "no default eps"),
        ("evaluate --model cartpole-muzero --eps-unit raw --eps 1/255", "plain number"),
        ("evaluate --model cartpole-muzero --eps-unit std --eps 1", "needs the agent's normaliser"),
        ("evaluate --model catch-dqn --inputs raw", "Leave out --inputs"),
        ("evaluate --model catch-dqn --weights w.pt", "does not apply"),
        ("train --agent dqn --env Catch --inputs raw --out run", "network of your own"),
        ("evaluate --episodes 0", "episodes"),
        ("evaluate --episodes 1000000000", "1000000"),
        ("evaluate --seed 2140000000", "kept for training and selection"),
        ("evaluate --device cuda:63", "cuda:63 is not available"),
        ("evaluate --device tpu", "Unknown device"),
        ("evaluate --gpu-id 1 --device cpu", "contradicts"),
        ("certify --figure greedy-worst", "Did you mean 'greedy-worst-case'"),
        ("train --agent dqn --env Catch", "--out"),
        ("train --env Catch --out run", "--agent"),
        ("train --agent dqm --env Catch --out run", "Did you mean 'dqn'"),
        ("train --agent dqn --out run", "--env"),
        ("train --agent dqn --env Pendulum-v1 --out run", "discrete"),
        ("train --agent dqn --env Catch --network nature --out run", "too small"),
        ("train --agent dqn --env Catch --epochs 3 --out run", "setting of ppo"),
        ("train --agent dqn --env Catch --lr nan --out run", "lr"),
        ("train --from catch-dqn --robust at --out run", "needs --eps"),
        ("train --from catch-dqn --robust radail --eps 1 --out run", "Did you mean 'radial'"),
        ("train --agent dqn --env Catch --robust at --eps 1 --anchor 1 --out run", "need a parent"),
        ("train --from catch-dqn --guard --out run", "need a robust loss"),
        ("curriculum --from catch-dqn --robust radial --out run", "chooses its own losses"),
        ("train --from catch-dqn --eps 5 --out run", "without --robust"),
        ("train --from catch-dqn --agent ppo --out run", "is a dqn agent"),
        ("train --agent dqn --env Catch --robust distill --eps 5 --out run", "needs a teacher"),
        ("curriculum --from catch-dqn --variant bcl --out run", "bcl-mos"),
        ("curriculum catch-dqm --out run", "Did you mean 'catch-dqn'"),
        ("curriculum --eps 5 --out run", "--from"),
        ("models pong-dqm", "Did you mean 'pong-dqn'"),
    ],
)
def test_a_wrong_command_line(cli, line, cause):
    assert cause in cli(line, code=2).err
    assert not list(Path().iterdir())


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


def cut_off(path):
    torch.save(dueling_state(4)[0], path)
    path.write_bytes(path.read_bytes()[:100_000])


def flipped_bit(path):
    torch.save(dueling_state(4)[0], path)
    content = bytearray(path.read_bytes())
    content[5_000_000] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.touch(), "is empty"),
        (cut_off, "cut off"),
        (flipped_bit, "damaged"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a checkpoint"),
        (lambda path: torch.save({"weights": Bomb()}, path), "holds no weights"),
        (lambda path: torch.save({"weights": Bomb()}, path, _use_new_zipfile_serialization=False), "holds no weights"),
        (lambda path: torch.save([1, 2], path), "holds no weights"),
        (lambda path: torch.save({"fc.weight": torch.ones(2)}, path), "none of the known formats"),
        (lambda path: torch.save({"cnn.0.weight": torch.ones(2)}, path), "lacks"),
        (lambda path: torch.save(dueling_state(4)[0] | {"value.2.bias": torch.tensor([torch.nan])}, path), "NaN"),
        (lambda path: torch.save(dueling_state(3)[0], path), "has 3 actions but PongNoFrameskip-v4 has 4"),
    ],
)
def test_a_bad_checkpoint(cli, write, cause):
    write(Path("agent.pt"))
    assert cause in cli(f"evaluate --model agent.pt {PONG}", code=2).err
    assert [path.name for path in Path().iterdir()] == ["agent.pt"]


def test_an_archive_that_unpacks_past_the_limit(cli, monkeypatch):
    monkeypatch.setattr(torch_files, "MAX_CHECKPOINT_BYTES", 10_000)
    with zipfile.ZipFile("agent.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.pkl", bytes(20_000))
    assert "unpacks to more" in cli(f"evaluate --model agent.pt {PONG}", code=2).err


@pytest.mark.parametrize(("flags", "cause"), [("", "--env"), ("--env procgen:jumper", "for atari games")])
def test_a_bare_checkpoint_needs_its_game(cli, flags, cause):
    torch.save(dueling_state(4)[0], "agent.pt")
    assert cause in cli(f"evaluate --model agent.pt {flags}", code=2).err


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("x[:, :3].detach()", "needs gradients"),
        ("x[:, :5]", "has 5 actions"),
        ("x[:, :3], x[:, 3:6]", "returns several things"),
        ("x[:, :3].double()", "one float32 tensor"),
        ("x[:, :3] + torch.rand(3)", "different scores for the same input"),
        ("x[:, :3] - x[:, :3].mean(0)", "other rows"),
        ("x @ torch.ones(7, 3)", "fails on observations"),
        ("x[:, :3] * torch.nan", "NaN"),
        ("x +", "SyntaxError"),
    ],
)
def test_a_faulty_policy(cli, forward, cause):
    body = f"    def forward(self, x):\n        x = x.flatten(1)\n        return {forward}\n"
    Path("mine.py").write_text(f"import torch\nclass Net(torch.nn.Module):\n{body}")
    assert cause in cli("evaluate --model mine.py:Net --env Catch --attack pgd", code=2).err
    assert not Path("results").exists()


def test_procgen_without_its_extra(cli, monkeypatch):
    find_spec = util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda name: None if name == "envpool" else find_spec(name))
    procgen.require_envpool.cache_clear()
    registry.describe.cache_clear()
    assert "[procgen]" in cli("evaluate --model jumper-ppo", code=2).err


@pytest.mark.parametrize("command", ["evaluate --model catch-dqn", "train --from catch-dqn", "curriculum catch-dqn"])
def test_an_output_folder_that_cannot_be_used(cli, command):
    Path("file").touch()
    assert "Cannot write to the output folder" in cli(f"{command} --out file/run", code=2).err
    Path("busy").mkdir()
    with FileLock("busy/.lock"):
        assert "in use by another run" in cli(f"{command} --out busy", code=2).err


def test_a_folder_of_another_kind_is_left_alone(cli):
    cli("evaluate --model catch-dqn --attack none --episodes 1 --out folder")
    assert "holds an evaluation" in cli("train --from catch-dqn --out folder", code=2).err
    Path("folder/run.json").write_text('{"format": 99}')
    assert "Upgrade" in cli("evaluate --model catch-dqn --out folder", code=2).err
    Path("folder/run.json").unlink()
    assert "no run.json" in cli("evaluate --model catch-dqn --out folder", code=2).err
