"""The GPU's logic on a CPU or the meta device, and with the mark `cuda`, the real thing against the CPU."""

import gc
import os
import runpy
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from support import ROOT, catch_mlp, flip_rate, frames_of, perturb, runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl import processes
from robustbench_rl.accel import device_frames, emulator_processes
from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.agents import runner
from robustbench_rl.agents.draws import Draws
from robustbench_rl.devices import allow_recurrent_gradients, repeatable
from robustbench_rl.envs.catch import Catch
from robustbench_rl.envs.registry import describe
from robustbench_rl.play import rollout
from robustbench_rl.play.loop import AttackedActor
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.catalogue import ATTACKS
from robustbench_rl.training.algorithms.replay_buffer import ReplayBuffer
from robustbench_rl.training.learner import Learner
from robustbench_rl.workers.local import open_pool

CPU, META = torch.device("cpu"), torch.device("meta")


def rows(model="catch-dqn", **settings):
    chosen = {"attack": ["pgd:steps=3", "ri-fgsm-multi:restarts=6"], "eps": [10, 30], "episodes": 7, "device": "cpu"}
    return rb.evaluate(model, workers=1, per_episode=True, **chosen | settings)


@pytest.fixture(scope="module")
def plain():
    return rows()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["pong-dqn", "pong-dqn-certified", "catch-iqn", "catch-muzero", "catch-world-model"])
def test_sign_steps_stay_on_the_device_and_read_no_value(name, dtype):
    """Meta tensors have no values, and do not mix with the CPU's."""
    model = rb.load_model(name)
    obs = to_tensor(np.zeros((3, *describe(model.env).obs_shape), np.uint8), META)
    on_meta = runner.Runner(name, model.policy, obs.shape[1:], describe(model.env).action_space, META, dtype)
    on_meta.search_sizes = FixedBatchSizes((4,))
    scores = on_meta.policy.scores(obs, state := on_meta.initial_state(3))
    victim = rb.Victim(scores, torch.ones_like(scores).bool(), on_meta, state)
    seen = ATTACKS["fgsm"].make().perturb(victim, obs, obs.new_ones(3, 1, 1, 1), Draws.keyed([(0,)] * 3, META))
    assert (seen.device, seen.shape) == (META, obs.shape)


def test_eps_values_share_batches_and_change_no_row(plain):
    met = set()

    class Spy(rb.Attack):
        def perturb(self, victim, obs, eps, rng):
            met.add(len(eps.unique()))
            return obs

    rows(attack=Spy())
    assert 2 in met
    assert_frame_equal(
        rows(eps=30).query("eps > 0").reset_index(drop=True), plain.query("eps == 30").reset_index(drop=True)
    )


@pytest.mark.parametrize("model", ["catch-dqn", "catch-world-model"])
def test_games_step_while_another_batch_is_attacked(model, monkeypatch):
    expected, under_way, overlapped = rows(model), set(), []
    perturb_, step = AttackedActor._strike, Catch.step
    monkeypatch.setattr(Catch, "step_async", lambda game, action: under_way.add(game))
    monkeypatch.setattr(Catch, "step", lambda game, action: under_way.discard(game) or step(game, action))
    monkeypatch.setattr(
        AttackedActor, "_strike", lambda *arguments: overlapped.extend(under_way) or perturb_(*arguments)
    )
    monkeypatch.setitem(rollout.BATCH_EPISODES, "cpu", 4)
    monkeypatch.setitem(rollout.LIVE_BATCHES, "cpu", 2)
    assert_frame_equal(rows(model), expected)
    assert len(overlapped) > 100


def test_batches_shrink_when_memory_runs_out(plain, monkeypatch):
    perturb_, room = AttackedActor._strike, 3

    def cramped(self, attack, victim, obs, *others):
        seen = perturb_(self, attack, victim, obs, *others)
        if len(obs) > room:
            raise torch.OutOfMemoryError
        return seen

    monkeypatch.setattr(AttackedActor, "_strike", cramped)
    assert_frame_equal(rows(), plain)
    room = 0
    with pytest.raises(rb.RunError, match="too little memory"):
        rows()


def replay_sample(device):
    rng = np.random.default_rng(0)
    frames = partial(rng.integers, 256, size=(3, 1, 2, 2), dtype=np.uint8)
    buffer = ReplayBuffer(30, frames(), device)
    for _ in range(25):
        ended = rng.random(3) < 0.2
        buffer.add(rng.integers(3, size=3), Transitions(np.ones(3, np.float32), ended, ended, frames()), frames())
    segment = buffer.segments(buffer.draw_uniformly(50, rng), 3, frames=2)
    return segment.obs, segment.next_obs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_replay_on_the_device_holds_the_same_bytes(device, monkeypatch):
    expected = replay_sample(CPU)
    if device == "cpu":
        monkeypatch.setattr(device_frames, "_has_room", lambda device, size: True)
    for held, wanted in zip(replay_sample(torch.device(device)), expected, strict=True):
        assert (held.device.type, held.dtype) == (device, torch.uint8)
        assert np.array_equal(held.cpu(), wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("parent", ["catch-dqn", "catch-ppo"])
def test_a_finished_run_holds_no_memory(cli, device, parent, monkeypatch):
    """Without the collector, which a GPU's memory does not set off."""
    alive, start = weakref.WeakSet(), Learner.__init__
    monkeypatch.setattr(Learner, "__init__", lambda self, *others: alive.add(self) or start(self, *others))
    gc.disable()
    try:
        line = f"train --from {parent} --robust at --eps 1 --steps 1100 --eval-every 600 --guard-episodes 2"
        cli(f"{line} --out run --device", device)
        assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_the_callers_fp32_precision_changes_no_row_and_stays(plain, precision, request):
    backends = torch.backends
    for each, value in (
        (backends.mkldnn.matmul, precision),
        (backends.cuda.matmul, "tf32"),
        (backends.cudnn.conv, "ieee"),
    ):
        request.addfinalizer(partial(setattr, each, "fp32_precision", each.fp32_precision))
        each.fp32_precision = value
    with repeatable():
        assert torch.backends.mkldnn.matmul.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert_frame_equal(rows(), plain)
    assert torch.backends.mkldnn.matmul.fp32_precision == precision


def test_other_systems_work_or_say_at_once_that_they_do_not(cli, monkeypatch):
    assert "not supported" in cli("evaluate --device mps", code=2).err
    monkeypatch.setattr(
        processes, "sys", SimpleNamespace(platform="win32", modules={"pandas"})
    )  # which cannot start a process either
    assert "Windows" in cli("evaluate --model catch-dqn --workers 2", code=2).err
    cli("evaluate --model catch-dqn catch-ppo --attack fgsm --episodes 2")
    cli("train --agent dqn --env Pong --steps 16 --out run")


def test_the_gpu_check_on_its_stand_in(monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu_check.py", "--device", "cpu", "--brief", "--out", "check"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"), run_name="__main__")
    assert Path("check/report.md").read_text().count(": passed in") == 7


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with open_pool(torch.device("cuda"), None, None) as pool:
        seen = [gpu for _, gpu in pool.run([lambda: [os.environ["CUDA_VISIBLE_DEVICES"]]] * 2)]
    assert sorted(seen) == ["3", "5"]
    assert open_pool(torch.device("cuda:1"), None, None).count == 1


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("attack", "eps"), [("pgd", 0.5), ("pgd", 4), ("square", 4), ("effect", 1), ("apgd-t", 1)])
def test_the_gpu_attacks_as_strongly_as_the_cpu(attack, eps, dtype):
    model = rb.load_model("pong-dqn")
    obs = frames_of(model, 64, every=3)
    with repeatable():
        cpu, gpu = runner_for(model.policy, obs), runner_for(model.policy, on_gpu := obs.cuda(), dtype)
        expected = flip_rate(cpu, obs, perturb(attack, cpu, obs, eps))
        assert flip_rate(gpu, on_gpu, perturb(attack, gpu, on_gpu, eps)) >= expected - 0.05 > 0


@pytest.mark.cuda
def test_emulator_processes_and_overlap_change_no_row_on_the_gpu(monkeypatch):
    settings = {"env": "ALE/Pong-v5", "attack": "pgd", "episodes": 10, "max_steps": 60, "device": "cuda"}
    with monkeypatch.context() as patch:
        patch.setattr(emulator_processes, "MAX_PROCESSES", 0)
        expected = rows("pong-dqn", cache=False, **settings)
    monkeypatch.setitem(rollout.BATCH_EPISODES, "cuda", 6)
    assert_frame_equal(rows("pong-dqn", **settings), expected)


def test_the_callers_autocast_changes_no_certificate():
    def rate():
        network = rb.load_model("catch-dqn-bcl").policy.module.decision_layers()
        return rb.certify(network, env="Catch", figure="certification-rate", eps=1, episodes=3, workers=1)

    plain = rate()
    with torch.autocast("cpu", torch.bfloat16):
        with repeatable():
            assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.float32
        assert_frame_equal(rate(), plain)
        assert torch.is_autocast_enabled("cpu")


def test_a_policy_may_set_cudnns_flags_and_a_submodule_may_hide_its_rnn(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "rnn", SimpleNamespace(), raising=False)
    before = cudnn.allow_tf32
    with repeatable():
        with cudnn.flags(enabled=False):
            pass
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32 == before


def test_no_generator_of_the_callers_is_seeded(monkeypatch):
    """torch.manual_seed reaches every GPU's, even before CUDA has started."""
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)
    Path("mine.py").write_text("from support import catch_mlp")
    before = torch.get_rng_state()
    rb.train("mine.py:catch_mlp", agent="ppo", env="Catch", steps=32, guard_episodes=2, threads=1, out="own")
    rb.train(agent="dqn", env="Catch", steps=32, threads=1, out="new")
    rb.load_model(Remembering, env="CartPole-v1")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.cuda
def test_the_callers_cuda_generator_stays():
    torch.cuda.manual_seed(5)
    before = torch.cuda.get_rng_state()
    rb.load_model(Remembering, env="CartPole-v1")
    rb.train(agent="dqn", env="Catch", steps=32, out="run")
    assert torch.equal(torch.cuda.get_rng_state(), before)


class Remembering(rb.Policy):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.GRU(4, 8, 2, dropout=0.5), nn.Linear(8, 2)

    def initial_state(self):
        return torch.zeros(2, 8)

    def next_state(self, obs, state, action):
        return self.memory(obs[None], state.transpose(0, 1).contiguous())[1].transpose(0, 1)

    def scores(self, obs, state):
        return self.head(self.next_state(obs, state, None)[:, -1])


def test_an_rnn_that_allows_gradients_computes_the_same():
    policy, obs, state = Remembering().eval(), torch.rand(3, 4), torch.rand(3, 2, 8)
    expected = policy.scores(obs, state)
    allow_recurrent_gradients(policy)
    assert policy.memory.training
    torch.testing.assert_close(policy.scores(obs, state), expected)


@pytest.mark.cuda
def test_a_recurrent_policy_is_attacked_on_the_gpu():
    assert rows(Remembering(), env="CartPole-v1", attack="pgd", eps=255, device="cuda")["flips"].sum() > 0


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_that_is_on_the_gpu_plays_anywhere_and_stays_there(device):
    module = catch_mlp().cuda()
    assert len(rows(module, env="Catch", device=device))
    rb.train(module, agent="dqn", env="Catch", steps=32, device=device, out="run")
    assert next(module.parameters()).is_cuda


def test_kernels_that_do_not_repeat_keep_their_batches_and_are_named(caplog):
    assert FixedBatchSizes.probe(lambda obs: obs + 1e-6 * torch.rand_like(obs), torch.rand(8, 3)).candidates == (64,)
    assert "round differently each time" in caplog.text
