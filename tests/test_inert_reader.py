"""Checkpoints as people save them open, and no file, however it is made, runs code or exhausts the machine."""

import argparse
import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from torch import nn

import robustbench_rl as rb
from robustbench_rl.zoo.checkpoints import read_contents


def atari_layers(outputs, activation=nn.ReLU):
    convs = [nn.Conv2d(4, 32, 8, 4), activation(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(3136, 8), nn.ReLU(), nn.Linear(8, outputs))


def named(**modules):
    holder = nn.Module()
    for name, module in modules.items():
        setattr(holder, name, module)
    return holder


def prefixed(prefix, net):
    return {prefix + key: value for key, value in net.state_dict().items()}


def noisy(net):
    state = net.state_dict()
    for part in ("weight", "bias"):
        state[f"network.9.{part}_mu"] = mean = state.pop(f"network.9.{part}")
        state[f"network.9.{part}_sigma"] = state[f"network.9.{part}_epsilon"] = torch.ones_like(mean)
    return state


STYLES = {
    "whole": lambda net, path: torch.save(net, path),
    "whole, legacy": lambda net, path: torch.save([net, None], path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda net, path: torch.save(net.state_dict(), path, pickle_protocol=5),
    "plain pickle": lambda net, path: path.write_bytes(pickle.dumps(net.state_dict())),
    "compiled in parallel": lambda net, path: torch.save(prefixed("module._orig_mod.", net), path),
    "double": lambda net, path: torch.save({key: value.double() for key, value in net.state_dict().items()}, path),
    "noisy": lambda net, path: torch.save(noisy(net), path),
    "lightning": lambda net, path: torch.save(
        {"state_dict": prefixed("net.", net) | prefixed("target_net.", named(network=atari_layers(6)))}, path
    ),
    "with company": lambda net, path: torch.save(
        {
            "q": net.state_dict(),
            "optimiser": torch.optim.Adam(net.parameters()),
            "args": argparse.Namespace(gamma=np.float32(0.9), where=Path("runs"), tags={"a"}),
            "best": torch.tensor(-np.inf),
            "returns": np.arange(5),
        },
        path,
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_every_way_to_save_gives_the_same_scores(style):
    net, obs = named(network=atari_layers(6)), torch.rand(2, 4, 84, 84)
    STYLES[style](net, Path("agent.pt"))
    torch.testing.assert_close(
        rb.load_model("agent.pt", env="Pong", library="cleanrl").policy.scores(obs, None), net.network(obs)
    )


def test_c51_acts_on_the_mean_of_its_atoms():
    net, atoms, obs = named(network=atari_layers(6 * 11)), torch.linspace(-3, 3, 11), torch.rand(2, 4, 84, 84)
    torch.save({"model_weights": net.state_dict() | {"atoms": atoms}, "args": {"n_atoms": 11}}, "c51.cleanrl_model")
    expected = net.network(obs).view(2, 6, 11).softmax(2) @ atoms
    torch.testing.assert_close(rb.load_model("c51.cleanrl_model", env="Pong").policy.scores(obs, None), expected)


def test_cleanrl_ppo_on_atari_and_on_vectors():
    net, obs = (
        named(network=atari_layers(1)[:-1], actor=nn.Linear(8, 6), critic=nn.Linear(8, 1)),
        torch.rand(2, 4, 84, 84),
    )
    torch.save(net.state_dict(), "atari.pt")
    model = rb.load_model("atari.pt", env="Pong", library="cleanrl")
    torch.testing.assert_close(model.policy.scores(obs, None), net.actor(net.network(obs)))
    assert model.agent == "ppo"

    def mlp(outputs):
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    net, obs = named(critic=mlp(1), actor=mlp(2)), torch.randn(2, 4)
    torch.save(net.state_dict(), "vector.pt")
    model = rb.load_model("vector.pt", env="CartPole-v1", library="cleanrl", eps_unit="raw")
    torch.testing.assert_close(model.policy.scores(obs, None), net.actor(obs))


def test_a_whole_module_that_shows_another_activation_is_refused():
    torch.save(named(network=atari_layers(6, nn.ELU)), "agent.pt")
    with pytest.raises(rb.UsageError, match="its activation is ELU"):
        rb.load_model("agent.pt", env="Pong")


@pytest.mark.filterwarnings("ignore")
def test_programs_are_named_for_what_they_are():
    net, obs = nn.Linear(2, 2), torch.zeros(1, 2)
    torch.jit.trace(net, obs).save("traced.pt")
    torch.export.save(torch.export.export(net, (obs,)), "exported.pt2")
    for path, kind in (("traced.pt", "TorchScript"), ("exported.pt2", "torch.export")):
        with pytest.raises(rb.UsageError, match=f"is a {kind} program.*file.py:function"):
            rb.load_model(path, env="Pong")


@given(
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
    zipped=st.booleans(),
    protocol=st.integers(2, 5),
    rows=st.integers(0, 4),
)
def test_views_and_types_are_read_as_torch_reads_them(dtype, zipped, protocol, rows):
    base = (torch.arange(24).view(4, 6) % 5).to(dtype)
    saved = {"a": base[:rows], "b": base.t()[1::2], "c": base[2, 3], "d": base[:1].expand(3, 6)}
    torch.save(saved, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_contents(file.getvalue(), "x").tensors, saved)


def test_every_published_file_is_read(reference):
    files = [*reference.glob("checkpoints/mujoco/**/*.model"), *reference.glob("checkpoints/atari/**/*.pth")]
    assert len(files) > 30
    for path in files:
        assert any(key.endswith("weight") for key in read_contents(path.read_bytes(), path.name).tensors), path


class Hostile:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def hostile_files():
    calls = [
        Hostile(os.mkdir, ("ran",)),
        Hostile(eval, ("open('ran', 'w')",)),
        Hostile(bytearray, (2**40,)),
        Hostile(np.ones, (2**40,)),
    ]
    doubling = {"w": torch.ones(1)}
    for _ in range(38):
        doubling = {"a": doubling, "b": doubling}
    cyclic = {"w": torch.ones(1)}
    cyclic["again"] = cyclic
    return [
        *(saved({"cnn.0.weight": torch.ones(1), "x": call}) for call in calls),
        *(pickle.dumps(call, protocol) for call in calls for protocol in (0, 4)),
        b"ctrap\nanything\n)R.",  # imports trap.py
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # a huge index into the memo
        b"\x80\x05\x96\x00\x00\x00\x00\x00\x01\x00\x00.",  # a terabyte, it says
        b"\x80\x04}N" + b"\x85" * 200_000 + b"Ns.",  # a key too deep to hash
        b"\x80\x04}N" + b"2\x86" * 200 + b"Ns.",  # and one that takes 2^200 steps
        saved(doubling),
        saved(cyclic),
        saved({"cnn.0.weight": torch.ones(1).expand(2**20, 2**20), "advantage.2.weight": torch.ones(1, 1)}),
        saved({"cnn.0.weight": torch.ones(1), "advantage.2.weight": torch.ones(1, 1).expand(4, 10**7)}),
        zipped(**{"policy.pth": saved({"action_net.weight": torch.ones(1)}), "data": "[" * 100_000}),
        zipped(**{"policy.pth": zipped(**{"policy.pth": b"", "data": "{}"}), "data": "{}"}),
    ]


def honest_files(reference):
    state = nn.Sequential(nn.Linear(2, 3), nn.ReLU())
    with zipfile.ZipFile(reference / "checkpoints/sb3/ppo/Acrobot-v1_1/Acrobot-v1.zip") as archive:
        data = archive.read("data")
    with zipfile.ZipFile(io.BytesIO(saved(named(network=state)))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return {
        "legacy": saved(state, _use_new_zipfile_serialization=False),
        "zip": saved(state.state_dict()),
        "pickle": pickle.dumps(state.state_dict()),
        "safetensors": safetensors.torch.save(state.state_dict()),
        "normaliser": (reference / "checkpoints/sb3/ppo/Acrobot-v1_1/Acrobot-v1/vecnormalize.pkl").read_bytes(),
        "members": members,
        "sb3": {
            "data": data,
            "policy.pth": saved({"action_net.weight": torch.ones(3, 6), "action_net.bias": torch.ones(3)}),
        },
    }


def damaged(content, rng):
    """Cut, or with some bytes changed. A dict of members is damaged inside its zip, so that its checksums hold."""
    if isinstance(content, dict):
        name = next(name for name in content if name.endswith(("data.pkl", "data")))
        return zipped(**content | {name: damaged(content[name], rng)})
    if rng.random() < 0.2:
        return content[: rng.integers(1, len(content))]
    changed = np.frombuffer(content, np.uint8).copy()
    places = rng.integers(len(changed), size=rng.integers(1, 4))
    changed[places] = rng.integers(256, size=len(places))
    return changed.tobytes()


READ_ALL = """
import resource, sys
from pathlib import Path
import psutil
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.importers.registry import import_file
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.importers.sb3.normalisers import read_normaliser

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
sys.path.insert(0, ".")
for path in sorted(Path("files").iterdir()):
    print(path, flush=True)
    for read in (lambda: import_file(path.read_bytes(), path.name, LoadOptions()), lambda: read_normaliser(path)):
        try:
            read()
        except UsageError:
            pass
"""


def test_cut_altered_and_hostile_files_give_tensors_or_a_clear_error(reference):
    """In a process that has one more gigabyte and two minutes of CPU."""
    Path("files").mkdir()
    Path("trap.py").write_text("open('ran', 'w')")
    rng = np.random.default_rng(0)
    for number, content in enumerate(hostile_files()):
        Path(f"files/hostile-{number}").write_bytes(content)
    for kind, content in honest_files(reference).items():
        for number in range(150):
            Path(f"files/{number}.{kind}").write_bytes(damaged(content, rng))
    result = subprocess.run(
        [sys.executable, "-c", READ_ALL], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert result.returncode == 0, (result.stdout.split()[-1:], result.stderr[-2000:])
    assert len(result.stdout.split()) > 1000
    assert not Path("ran").exists()
