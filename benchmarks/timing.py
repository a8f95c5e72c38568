"""Timing contestants by turns, since a shared machine's speed drifts.

Each has processes of its own, so that its memory and its settings are its own too.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from robustbench_rl.processes import keep_freed_memory

T = TypeVar("T")
Round = Callable[[], tuple[float, float]]  # does some work; gives how much, and the flip rate or NaN
_work: Round  # of this process's contestant


@dataclass(frozen=True)
class Machine:
    cores: int
    device: torch.device
    repeats: int


class Contestant(NamedTuple):
    prepare: Callable[[Machine], Round]
    apart: bool = False  # whether each core runs its own copy, as our workers do. Otherwise one process has them all.


class Timing(NamedTuple):
    """Of one round."""

    rate: float  # work a second
    flip_rate: float
    gigabytes: float  # the peak of the largest process so far


def measure(contestants: Mapping[str, Contestant], machine: Machine) -> dict[str, list[Timing]]:
    context, copies = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        for name, (prepare, apart) in contestants.items():
            count = machine.cores if apart and machine.device.type == "cpu" else 1
            copies[name] = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
            _in_each(copies[name], _prepare, prepare, machine, machine.cores // count)
        rounds = [{name: _time_copies(copies[name], machine) for name in copies} for _ in range(machine.repeats)]
    return {name: [each[name] for each in rounds] for name in contestants}


def _in_each(copies: list[ProcessPoolExecutor], function: Callable[..., T], *arguments: object) -> list[T]:
    futures = [copy.submit(function, *arguments) for copy in copies]
    return [future.result() for future in futures]


def _time_copies(copies: list[ProcessPoolExecutor], machine: Machine) -> Timing:
    found = _in_each(copies, _time, machine)
    slowest = min(each.rate for each in found)
    return Timing(len(copies) * slowest, found[0].flip_rate, max(each.gigabytes for each in found))


def _prepare(prepare: Callable[[Machine], Round], machine: Machine, threads: int) -> None:
    global _work
    keep_freed_memory()  # as our commands do; it speeds the others up too
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    _work = prepare(machine)


def _time(machine: Machine) -> Timing:
    started = time.perf_counter()
    amount, flip_rate = _work()
    if machine.device.type == "cuda":
        torch.cuda.synchronize()
    rate = amount / (time.perf_counter() - started)
    # Our own ru_maxrss would start at our parent's.
    own = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return Timing(rate, flip_rate, peak / 1e6)
