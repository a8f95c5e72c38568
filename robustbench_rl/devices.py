"""Choosing a device and making its arithmetic repeatable."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any

import torch

from robustbench_rl.errors import UsageError

_PACKAGES = ("robustbench-rl", "torch", "numpy", "gymnasium", "ale-py", "envpool", "opencv-python-headless")


def choose_device(name: str, elsewhere: bool = False) -> torch.device:
    """With `elsewhere` the device is another machine's, which checks it when a job arrives."""
    name = name.lower()
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and not elsewhere else "cpu")
    if name.startswith("mps"):
        raise UsageError("Apple's GPUs (mps) are not supported, since they lack float64. Use --device cpu.")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise UsageError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    device, found = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= found and not elsewhere:
        raise UsageError(
            f"Device {name} is not available: PyTorch sees {found} CUDA devices. Use --device cpu or auto."
        )
    return device


def describe_machine(device: torch.device) -> dict[str, Any]:
    """What a result folder records of the place where its episodes are played."""
    return {
        "device": torch.cuda.get_device_name(device) if choose_device(str(device)).type == "cuda" else "cpu",
        "python": platform.python_version(),
        "packages": {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)},
    }


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def count_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def repeatable(threads: int = 1) -> Iterator[None]:
    """True float32 and a fixed thread count: either one changes how sums are rounded."""
    cudnn = torch.backends.cudnn
    wanted = [*_true_float32(), (cudnn, "enabled", True), (cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        for backend, flag, value in wanted:
            if (before := getattr(backend, flag)) != value:
                undo.callback(setattr, backend, flag, before)
                setattr(backend, flag, value)
        yield


def _true_float32() -> list[tuple[Any, str, object]]:
    """Once a process has set `fp32_precision`, which PyTorch 2.9 added, even reading `allow_tf32` fails."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return [(backends.cuda.matmul, "allow_tf32", False), (backends.cudnn, "allow_tf32", False)]
    on_gpus = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    on_cpus = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    return [(each, "fp32_precision", "ieee") for each in (*on_gpus, *on_cpus) if each.fp32_precision != "none"]


@contextmanager
def tiny_numbers_flushed() -> Iterator[None]:
    """Adam's moments for idle weights decay into denormal numbers, on which some CPUs crawl."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
