"""Contestants in attacking and bounding fixed frames, and in whole evaluations."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import plain
import torch
from timing import Machine, Round
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import robustbench_rl as rb
from robustbench_rl.agents.policy import ModulePolicy, builtin_network
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.bounds.interval import Interval
from robustbench_rl.devices import has_fast_bfloat16, repeatable
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.networks.architecture import NATURE_CONVS, Architecture
from robustbench_rl.networks.network import Network, he_initialise
from robustbench_rl.play.jobs import Job
from robustbench_rl.play.rollout import BATCH_EPISODES
from robustbench_rl.specs.catalogue import ATTACKS, THREATS
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Linf

FRAMES = 64
COPIES = {"cpu": 1, "cuda": 16}  # of those frames, to fill a GPU
FIRST_LEVEL = 100_000
EPS = {"linf": plain.EPS, "l2": 100}


def load(name: str) -> rb.Model:
    """`nature` is an untrained dueling Nature network on Pong."""
    if name != "nature":
        return rb.load_model(name)
    torch.manual_seed(0)
    shape = Architecture(obs_shape=(1, 84, 84), actions=4, head="dueling", convs=NATURE_CONVS, hidden=(512,))
    he_initialise(network := Network(shape))
    return rb.Model(name, rb.load_model("pong-dqn").env, ModulePolicy(network), "dqn", name)


def _setting(name: str, machine: Machine) -> tuple[rb.Model, nn.Module, Tensor]:
    model = load(name)
    network = plain.plain_network(model).to(machine.device)
    frames = plain.play(model, network, lambda _, obs: obs, 2 * FRAMES, FIRST_LEVEL)[0][::2]
    return model, network, torch.cat([frames] * COPIES[machine.device.type])


def _in_batches(network: nn.Module, attack: Callable[[Tensor], Tensor], frames: Tensor, size: int) -> Round:
    def work() -> tuple[float, float]:
        seen = torch.cat([attack(batch) for batch in frames.split(size)])
        with torch.no_grad():
            return len(frames), float((network(seen).argmax(1) != network(frames).argmax(1)).float().mean())

    attack(frames[:size])
    return work


def plain_pgd(name: str, batch: int, machine: Machine) -> Round:
    _, network, frames = _setting(name, machine)
    return _in_batches(network, partial(plain.pgd, network), frames[: max(batch, 16)], batch)


def foolbox_pgd(name: str, threat: str, machine: Machine) -> Round:
    """With frozen weights, and at the best of several batch sizes."""
    import foolbox  # here, so that it does not count in the others' memory

    _, network, frames = _setting(name, machine)
    wrapped = foolbox.models.pytorch.PyTorchModel(network.requires_grad_(False), (0, 1), machine.device)

    def attack(obs: Tensor, steps: int = 30) -> Tensor:
        kind = foolbox.attacks.L2PGD if threat == "l2" else foolbox.attacks.LinfPGD
        method = kind(rel_stepsize=0.1, steps=steps, random_start=False)
        return method.run(wrapped, obs, network(obs).argmax(1), epsilon=EPS[threat] / 255)

    def seconds_each(size: int) -> float:
        attack(frames[:size], 1)
        started = time.perf_counter()
        float(attack(frames[:size], 4).sum())
        return (time.perf_counter() - started) / size

    sizes = [len(frames) // parts for parts in (8, 4, 2, 1)]
    return _in_batches(network, attack, frames, min(sizes, key=seconds_each))


def our_pgd(name: str, threat: str, machine: Machine) -> Round:
    model, _, frames = _setting(name, machine)
    method = UnderAttack("pgd", ATTACKS["pgd"].make(), skip_certified=False, threat=THREATS[threat].make())
    actor = method.actor(Job(model, method, (eps := EPS[threat],), [], 1, machine.device))

    @torch.no_grad()
    @repeatable()
    def work() -> tuple[float, float]:
        batches = frames.split(BATCH_EPISODES[machine.device.type])
        decisions = [each for obs in batches for each in actor.decide(obs, None, [TimeStep(0, 0, eps)] * len(obs))[0]]
        return len(frames), sum(decision.flipped for decision in decisions) / len(frames)

    work()
    return work


def pgd_operations(name: str) -> int:
    """Floating-point operations in the 30 gradients of one frame, without any that we skip."""
    network = builtin_network(load(name).policy)
    assert network is not None
    with FlopCounterMode(display=False) as counter:
        network.decision_layers()(torch.zeros(1, *network.architecture.obs_shape))
    return 30 * 2 * counter.get_total_flops()  # an input gradient costs as much as the forward pass


def matrix_multiply(machine: Machine) -> Round:
    """In the precision of our search. A 1x1 convolution is one too, and on some CPUs its library is the faster."""
    dtype = torch.bfloat16 if has_fast_bfloat16(machine.device) else torch.float32
    side = 1024 if machine.device.type == "cpu" else 8192
    a, b = torch.rand(2, side, side, dtype=dtype, device=machine.device)
    ways = [lambda: a @ b, lambda: torch.conv2d(a.view(-1, 16, 16, side).permute(0, 3, 1, 2), b[..., None, None])]

    def seconds(way: Callable[[], Tensor]) -> float:
        way()
        started = time.perf_counter()
        float(way().sum())
        return time.perf_counter() - started

    best = min(ways, key=seconds)
    return lambda: (sum(2 * side * best().numel() for _ in range(50)), math.nan)


def bounds(name: str, backend: str, machine: Machine) -> Round:
    """Both bound the same gaps between scores, in the same batches."""
    model, _, frames = _setting(name, machine)
    gaps = Certifier(Job(model, UnderAttack(), (0,), [], 1, machine.device).runner(), backend).bounds.gaps

    @torch.no_grad()
    def work() -> tuple[float, float]:
        batches = frames.split(BATCH_EPISODES[machine.device.type]) * 5
        return sum(len(gaps(Interval.enclosing(Linf().ball(batch, 1 / 255))).lower) for batch in batches), math.nan

    work()
    return work


def plain_evaluation(name: str, attack: plain.Perturb, steps: int, machine: Machine) -> Round:
    model, network, _ = _setting(name, machine)
    return lambda: (steps, plain.play(model, network, attack, steps, FIRST_LEVEL)[1])


def our_evaluation(name: str, attack: str, settings: dict[str, Any], machine: Machine) -> Round:
    """The whole call is timed: starting workers, the clean episodes and the statistics."""
    model, workers = load(name), machine.cores if machine.device.type == "cpu" else None

    def work() -> tuple[float, float]:
        options: dict[str, Any] = {"workers": workers, "device": str(machine.device), **settings}
        rows = rb.evaluate(model, attack=attack, eps=plain.EPS, per_episode=True, **options).query("eps > 0")
        return rows["length"].sum(), rows["flips"].sum() / rows["length"].sum()

    return work
