"""CUDA graphs change no result: with stand-ins on the CPU, and with the mark `cuda`, for real."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from pandas.testing import assert_frame_equal
from support import frames_of, perturb, runner_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import robustbench_rl as rb
from robustbench_rl.accel import batch_sizes, packed
from robustbench_rl.accel import cuda_graphs as graphs
from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.square import Square
from robustbench_rl.attacks.steering import Steer
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.devices import repeatable
from robustbench_rl.networks import space_to_depth
from robustbench_rl.networks.network import Network
from robustbench_rl.play.loop import AttackedActor
from robustbench_rl.specs.catalogue import ATTACKS
from robustbench_rl.threats.linf import Linf

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SHORT = "pgd:steps=3", "ri-fgsm-multi:restarts=6", "apgd-t:steps=5", "square:steps=12", "lookahead:steps=3:horizon=6"


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result


def capture_on_cpu(function, inputs):
    """As a graph does, this repeats the same operators on the same memory, and runs none of the Python again."""
    with Recording() as recording:
        output = function(*inputs)

    @torch.no_grad()
    def replay():
        for operator, args, kwargs, result in recording.calls:
            if not operator.is_view:
                again = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)

    return replay, output


@pytest.fixture(autouse=True)
def _operators_as_on_a_gpu(monkeypatch):
    """On a CPU, NumPy and oneDNN do some of the work."""
    monkeypatch.setattr(space_to_depth, "_reorder", lambda blocks, order: blocks.permute(*order, -1).contiguous())
    monkeypatch.setattr(packed, "available", lambda dtype: False)


@pytest.fixture
def both_ways(device, monkeypatch, caplog):
    """Gives what `run()` gives without graphs, and with them."""
    capture, captured = graphs.capture if device == "cuda" else capture_on_cpu, []
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captured.append(1) or capture(*arguments))

    def compare(run):
        monkeypatch.setattr(graphs, "GRAPH_DEVICES", ())
        plain = run()
        assert not captured
        monkeypatch.setattr(graphs, "GRAPH_DEVICES", (device,))
        replayed = run()
        assert 2 <= len(captured) < 50
        assert "without a CUDA graph" not in caplog.text
        return plain, replayed

    return compare


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attack", SHORT)
def test_graphs_change_no_row(both_ways, device, attack):
    settings = {"attack": attack, "eps": [10, 30], "episodes": 5, "device": device, "workers": 1, "per_episode": True}
    plain, replayed = both_ways(lambda: rb.evaluate("catch-dqn", **settings))
    assert 0 < plain["flips"].sum() < plain.query("eps > 0")["length"].sum()
    assert_frame_equal(replayed, plain)


@pytest.mark.parametrize("device", DEVICES)
def test_wide_batches_try_every_start_and_keep_rows_apart(device, monkeypatch):
    """The 21 starts before the wide batch do worse, so it is what finds the answers."""
    model = rb.load_model("catch-dqn")
    obs = frames_of(model, 24, every=1).to(device)

    def attacked(rows=24, restarts=300):
        with repeatable():
            runner = runner_for(model.policy, obs)
            seen = perturb(f"ri-fgsm-multi-t:restarts={restarts}", runner, obs[:rows], 20)
            return seen, runner.scores(seen, None).argmax(1), "wide" in vars(runner)

    monkeypatch.setitem(batch_sizes.WIDE_SIZE, device, 0)
    _, expected, _ = attacked()
    monkeypatch.setitem(batch_sizes.WIDE_SIZE, device, 512)
    seen, actions, was_wide = attacked()
    assert was_wide
    assert not attacked(restarts=21)[1].equal(actions)
    assert attacked(rows=9)[0].equal(seen[:9])
    assert (actions != expected).sum() <= (0 if device == "cpu" else 3)  # a GPU's draws depend on their number


@pytest.mark.parametrize("device", DEVICES)
def test_a_box_agent_is_captured_without_a_copy_from_the_host(both_ways, device, monkeypatch):
    settings = {
        "attack": ["pgd:steps=3", "square:steps=5"],
        "episodes": 2,
        "max_steps": 4,
        "device": device,
        "workers": 1,
    }
    capture, new_tensor, copies = graphs.capture, torch.Tensor.new_tensor, []

    def watched(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_tensor", lambda *given: copies.append(given) or new_tensor(*given))
            return capture(*arguments)

    monkeypatch.setattr(graphs, "capture", watched)
    plain, replayed = both_ways(lambda: rb.evaluate("hopper-ppo-bcl", per_episode=True, **settings))
    assert_frame_equal(replayed, plain)
    assert not copies


def test_graphs_are_dropped_when_memory_runs_out(monkeypatch):
    sizes, decide = weakref.WeakKeyDictionary(), AttackedActor.decide

    def capture(function, inputs):
        replay, output = capture_on_cpu(function, inputs)
        sizes[replay] = len(output)
        return replay, output

    def cramped(actor, obs, *others):
        found = decide(actor, obs, *others)
        if max(sizes.values()) > 4:
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(FixedBatchSizes, "probe", lambda *arguments, **options: FixedBatchSizes((4, 8)))
    monkeypatch.setattr(AttackedActor, "decide", cramped)
    assert rb.evaluate("catch-dqn", attack="none", episodes=8, device="cpu", workers=1)["mean"].tolist() == [1]


class FakeCuda:
    """PyTorch's streams and workspaces, as far as a capture can go wrong with them."""

    def __init__(self, monkeypatch):
        self.streams, self.current, self.workspaces, self.broken, self.generator_waits = (
            [],
            self.Stream(),
            {},
            False,
            False,
        )
        fakes = {"device": nullcontext, "current_stream": lambda: self.current, "set_stream": self.set_stream}
        fakes |= {"Stream": self.new_stream, "stream": self.on_stream, "graph": self.capturing, "CUDAGraph": Mock}
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)
        monkeypatch.setattr(graphs, "_streams", cache(graphs._streams.__wrapped__))

    class Stream:
        def wait_stream(self, other):
            pass

    def new_stream(self, device):
        self.streams.append(self.Stream())
        return self.streams[-1]

    def set_stream(self, stream):
        self.current = stream

    @contextmanager
    def on_stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextmanager
    def capturing(self, graph, stream):
        self.generator_waits = True
        with self.on_stream(stream):
            yield
            if self.broken:
                self.broken = False
                raise RuntimeError("operation failed due to a previous error during capture")
        self.generator_waits = False

    def multiply(self, values):
        """Gives the workspace that it used."""
        return self.workspaces.setdefault(self.current, values.clone())


def test_captures_take_two_streams_and_share_no_workspace(monkeypatch):
    cuda = FakeCuda(monkeypatch)
    used = [graphs.capture(cuda.multiply, [torch.ones(1)])[1] for _ in range(40)]
    assert len(cuda.streams) == 2
    assert len(set(map(id, used))) == 40
    assert not cuda.workspaces


def test_a_failed_capture_is_cleaned_up(monkeypatch):
    cuda = FakeCuda(monkeypatch)
    usual, cuda.broken = cuda.current, True
    with pytest.raises(RuntimeError, match="during capture"):
        graphs.capture(cuda.multiply, [torch.ones(1)])
    assert (cuda.current, cuda.generator_waits, gc.isenabled()) == (usual, False, True)


@pytest.mark.cuda
def test_a_graph_outlives_many_others():
    left, right = torch.rand(2, 512, 512, device="cuda", dtype=torch.bfloat16)
    lasting = graphs.CudaGraph(torch.mm)
    expected = lasting(left, right)
    for _ in range(70):
        graphs.CudaGraph(torch.mm)(right, left)
        torch.cuda.empty_cache()
    assert lasting(left, right).equal(expected)


@pytest.mark.cuda
def test_the_gpu_works_on_after_a_failed_capture(caplog):
    usual, values = torch.cuda.current_stream(), torch.ones(3, device="cuda")
    assert graphs.CudaGraph(lambda each: each * each.sum().item())(values).tolist() == [3, 3, 3]
    assert "without a CUDA graph" in caplog.text
    assert torch.cuda.current_stream() == usual
    assert torch.rand(3, device="cuda").isfinite().all()
    assert graphs.CudaGraph(torch.neg)(values).tolist() == [-1, -1, -1]


@pytest.mark.parametrize("fault", ["refused", "wrong"])
def test_a_graph_that_fails_is_not_used(fault, monkeypatch, caplog):
    def capture(function, inputs):
        if fault == "refused":
            raise RuntimeError("not while capturing")
        return lambda: None, torch.zeros(3)

    monkeypatch.setattr(graphs, "capture", capture)
    assert graphs.CudaGraph(torch.neg)(torch.ones(3)).tolist() == [-1, -1, -1]
    assert "without a CUDA graph" in caplog.text


@pytest.mark.parametrize("attack", [Square(3), Steer(2), Steer(2, target=1)])
def test_searches_and_bounds_in_a_graph_read_no_value(attack, monkeypatch):
    """Meta tensors have none."""
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("meta",))
    monkeypatch.setattr(graphs.CudaGraph, "_record", lambda self, examples: self._function)
    monkeypatch.setattr(FixedBatchSizes, "probe", lambda *arguments, **options: FixedBatchSizes((4,)))
    obs, scores = torch.zeros(3, 1, 84, 84, device="meta"), torch.zeros(3, 4, device="meta")
    runner = runner_for(rb.load_model("pong-dqn").policy, obs)
    victim = rb.Victim(scores, Certifier(runner).possible(Linf().ball(obs, 0.1), scores), runner, None)
    assert attack.perturb(victim, obs, obs.new_ones(3, 1, 1, 1), Draws.keyed([], "meta")).shape == obs.shape


def test_nan_met_inside_a_graph_stops_the_run(monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(graphs, "capture", capture_on_cpu)
    model = rb.load_model("catch-dqn")

    forward = Network.forward

    def break_on_patches(network, obs):
        """Square then keeps none of them, so the agent itself never meets the fault."""
        edges = obs.diff(dim=2).abs().flatten(1)
        patched = ((edges > 0) & (edges < 0.1)).any(1, keepdim=True) & (edges.median(1, keepdim=True).values == 0)
        return forward(network, obs).masked_fill(patched, torch.nan)

    monkeypatch.setattr(Network, "forward", break_on_patches)
    with pytest.raises(rb.UsageError, match="attacked scores"):
        rb.evaluate(model, attack="square", episodes=2, device="cpu", workers=1)


@pytest.mark.cuda
def test_pgd_never_waits_for_the_gpu():
    model = rb.load_model("pong-dqn")
    runner = runner_for(model.policy, obs := frames_of(model, 64).cuda(), torch.bfloat16)
    perturb("pgd", runner, obs, 4)
    scores = runner.scores(obs, None)
    victim, eps = rb.Victim(scores, torch.ones_like(scores).bool(), runner, None), obs.new_full((64, 1, 1, 1), 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        seen = ATTACKS["pgd"].make().perturb(victim, obs, eps, Draws.keyed([(0,)] * 64, "cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (seen - obs).abs().max().item() == pytest.approx(0.1)
