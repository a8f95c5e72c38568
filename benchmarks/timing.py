"""Timing one contestant, in processes of its own so that its memory and its settings are its own too."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NamedTuple

import torch

from robustbench_rl.accel.allocator import keep_freed_memory

Round = Callable[[], tuple[float, float]]  # does some work; gives how much, and the flip rate or NaN
_together: Barrier  # of the copies that are timed at once


@dataclass(frozen=True)
class Machine:
    cores: int
    device: torch.device
    repeats: int


class Timing(NamedTuple):
    rates: list[float]  # work a second, for each repeat
    flip_rate: float
    gigabytes: float  # the peak of the largest process


def measure(prepare: Callable[[Machine], Round], machine: Machine, apart: bool = False) -> Timing:
    """With `apart`, each core runs its own copy, as our workers do. Otherwise one process has them all."""
    copies = machine.cores if apart and machine.device.type == "cpu" else 1
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(copies, context, _join, (context.Barrier(copies),)) as pool:
        futures = [pool.submit(_time, prepare, machine, machine.cores // copies) for _ in range(copies)]
        found = [future.result() for future in futures]
    rates = [copies * min(each) for each in zip(*(timing.rates for timing in found), strict=True)]
    return Timing(rates, found[0].flip_rate, max(timing.gigabytes for timing in found))


def _join(barrier: Barrier) -> None:
    global _together
    _together = barrier


def _time(prepare: Callable[[Machine], Round], machine: Machine, threads: int) -> Timing:
    keep_freed_memory()  # as our commands do; it speeds the others up too
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    try:
        work, rates, flip_rate = prepare(machine), [], float("nan")
        for _ in range(machine.repeats):
            _together.wait()
            started = time.perf_counter()
            amount, flip_rate = work()
            if machine.device.type == "cuda":
                torch.cuda.synchronize()
            rates.append(amount / (time.perf_counter() - started))
    except BaseException:
        _together.abort()
        raise
    # Our own ru_maxrss would start at our parent's.
    own = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return Timing(rates, flip_rate, peak / 1e6)
