"""Replaying GPU kernels as one CUDA graph. Launching each from Python takes many times longer than running it."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Function = Callable[..., Tensor]
GRAPH_DEVICES = ("cuda",)
_WARM_UP_RUNS = 2
_inside = ContextVar("inside", default=False)


def has_graphs(device: torch.device) -> bool:
    return device.type in GRAPH_DEVICES


def in_a_graph() -> bool:
    """Whether a `CudaGraph` function is running, so that nothing may look at a tensor's values."""
    return _inside.get()


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """A stream to warm up on and one to capture on. They are taken once, since PyTorch reuses the same 32 in turn."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def capture(function: Function, inputs: list[Tensor]) -> tuple[Callable[[], None], Tensor]:
    """Capture `function` as a graph. Returns a call that replays it on `inputs`, and the tensor that it overwrites."""
    with torch.cuda.device(inputs[0].device):
        (warm_up, capturing), usual = _streams(inputs[0].device), torch.cuda.current_stream()
        warm_up.wait_stream(usual)
        with torch.cuda.stream(warm_up):
            for _ in range(_WARM_UP_RUNS):  # libraries allocate and choose kernels on their first calls
                function(*inputs)
        usual.wait_stream(warm_up)
        graph = torch.cuda.CUDAGraph()
        try:
            with _no_collection(), _own_workspace(), torch.cuda.graph(graph, stream=capturing):
                output = function(*inputs)
        except BaseException:
            _clean_up(graph, usual, capturing, inputs[0])
            raise
    return graph.replay, output


@contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS keeps one for each stream, and freeing any graph frees it under the others (pytorch/pytorch#193402).

    If there is none when the capture begins, the graph takes one from its private memory.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _clean_up(
    graph: torch.cuda.CUDAGraph, usual: torch.cuda.Stream, capturing: torch.cuda.Stream, like: Tensor
) -> None:
    """A failed capture leaves its stream current, and the random generator waiting for a capture to end."""
    torch.cuda.set_stream(usual)
    with suppress(RuntimeError):
        graph.reset()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=capturing):
            like.new_zeros(1)
    torch.cuda.set_stream(usual)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause garbage collection, since freeing an old graph would spoil the capture of a new one."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class CudaGraph:
    """`function`, with one graph for each batch size. Within another graph, it is part of that one.

    It must leave its inputs alone, never wait for the GPU, and draw no random number.
    """

    def __init__(self, function: Function) -> None:
        def inside(*inputs: Tensor) -> Tensor:
            token = _inside.set(True)
            try:
                return function(*inputs)
            finally:
                _inside.reset(token)

        self._function = inside
        self._by_size: dict[int, Function] = {}
        self._has_failed = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        if in_a_graph() or self._has_failed:
            return self._function(*inputs)
        if (size := len(inputs[0])) not in self._by_size:
            self._by_size[size] = self._record(inputs)
        return self._by_size[size](*inputs)

    def _record(self, examples: tuple[Tensor, ...]) -> Function:
        """A graph is used only once it has given the same bits as the plain function."""
        slots = [example.clone(memory_format=torch.contiguous_format) for example in examples]

        def replayed(*inputs: Tensor) -> Tensor:
            for slot, values in zip(slots, inputs, strict=True):
                slot.copy_(values)
            replay()
            return output.clone()

        expected = self._function(*slots)
        try:
            replay, output = capture(self._function, slots)
            if torch.allclose(replayed(*examples), expected, 0, 0, equal_nan=True):
                return replayed
            problem = "its replay differs"
        except RuntimeError as error:
            problem = str(error)
        log.warning(f"Some work runs without a CUDA graph, which is slower but changes no result: {problem}")
        self._has_failed, self._by_size = True, {}
        return self._function
