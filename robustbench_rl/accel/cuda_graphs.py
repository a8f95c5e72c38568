"""Replaying GPU kernels as one CUDA graph. Launching each from Python takes many times longer than running it."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Function = Callable[..., Tensor]
Result = TypeVar("Result")
GRAPH_DEVICES = ("cuda",)
_WARM_UP_RUNS = 2
_inside = ContextVar("inside", default=False)


def has_graphs(device: torch.device) -> bool:
    return device.type in GRAPH_DEVICES


def in_a_graph() -> bool:
    """Whether a `CudaGraph` function is running, so that nothing may look at a tensor's values."""
    return _inside.get()


def capture(
    function: Function, inputs: list[Tensor], generator: torch.Generator | None
) -> tuple[Callable[[], None], Tensor]:
    """What replays `function` on whatever `inputs` then hold, and the tensor that each replay overwrites."""
    with torch.cuda.device(inputs[0].device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        if generator:
            graph.register_generator_state(generator)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):  # libraries allocate and choose kernels on their first calls
                function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with _no_collection(), torch.cuda.graph(graph, stream=stream):
            output = function(*inputs)
    return graph.replay, output


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph would spoil the capture of a new one."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class CudaGraph:
    """`function`, with one graph for each batch size. Within another graph, it is part of that one.

    It must leave its inputs alone, never wait for the GPU, and draw only from `generator`.
    """

    def __init__(self, function: Function, generator: torch.Generator | None = None) -> None:
        def inside(*inputs: Tensor) -> Tensor:
            token = _inside.set(True)
            try:
                return function(*inputs)
            finally:
                _inside.reset(token)

        self._function, self._generator = inside, generator
        self._by_size: dict[int, Function] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        if in_a_graph():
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

        expected = self._rehearse(lambda: self._function(*slots))
        try:
            replay, output = self._rehearse(lambda: capture(self._function, slots, self._generator))
            if torch.allclose(self._rehearse(lambda: replayed(*examples)), expected, 0, 0, equal_nan=True):
                return replayed
            problem = "its replay differs"
        except RuntimeError as error:
            problem = str(error)
        log.warning(f"Some work runs without a CUDA graph, which is slower but changes no result: {problem}")
        return self._function

    def _rehearse(self, run: Callable[[], Result]) -> Result:
        """`run()`, using up no random numbers."""
        if not self._generator:
            return run()
        state = self._generator.get_state()
        try:
            return run()
        finally:
            self._generator.set_state(state)
