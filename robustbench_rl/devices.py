"""Choosing a device and making its arithmetic repeatable."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from typing import Any

import torch
from torch import nn

from robustbench_rl.errors import UsageError

_PACKAGES = ("robustbench-rl", "torch", "numpy", "gymnasium", "ale-py", "envpool", "opencv-python-headless")


def choose_device(name: str, elsewhere: bool = False) -> torch.device:
    """The device that a name stands for. With `elsewhere` it is on another machine, which checks it itself."""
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
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def repeatable(threads: int = 1) -> Iterator[None]:
    """Use true float32 and a fixed number of threads, since both affect how sums are rounded."""
    cudnn = torch.backends.cudnn
    with without_autocast(), ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        _use_true_float32(undo)
        for flag, value in (("enabled", True), ("deterministic", True), ("benchmark", False)):
            undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """A caller's autocast would put policies and their bounds in half precision."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _use_true_float32(undo: ExitStack) -> None:
    """PyTorch 2.9 added `fp32_precision`. `cudnn.flags` fails unless the older `allow_tf32` agrees with it."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        for backend in (backends.cuda.matmul, backends.cudnn):
            undo.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = False
        return
    cudnn_rnn = type(backends.cudnn.conv)("cuda", "rnn")  # in 2.9 and 2.10, a submodule can hide `cudnn.rnn`
    on_gpus = backends.cuda.matmul, backends.cudnn.conv, cudnn_rnn
    on_cpus = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    reduced = [each for each in (*on_gpus, *on_cpus) if each.fp32_precision != "none"]
    for each in reduced:
        undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
    allowed = True  # the default, which a caller who sets only `fp32_precision` has left as it was
    with suppress(RuntimeError):
        allowed = backends.cudnn.allow_tf32
    undo.callback(setattr, backends.cudnn, "allow_tf32", allowed)
    backends.cudnn.allow_tf32 = False
    for each in reduced:
        each.fp32_precision = "ieee"


def allow_recurrent_gradients(module: nn.Module) -> None:
    """cuDNN refuses a backward pass through an RNN in evaluation mode. Without dropout, both modes compute the same."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.train().dropout = 0.0


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat denormal numbers as zero. Adam's moments for idle weights decay into them, which slows some CPUs."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
