"""Replaying a loop of GPU kernels as one CUDA graph. Launching each from Python takes longer than running it."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Function = Callable[..., Tensor]
_WARM_UP_RUNS = 2


def capture(function: Function, inputs: list[Tensor]) -> tuple[Callable[[], None], Tensor]:
    """What replays `function` on whatever `inputs` then hold, and the tensor that each replay overwrites."""
    with torch.cuda.device(inputs[0].device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):  # libraries allocate and choose kernels on their first calls
                function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            output = function(*inputs)
    return graph.replay, output


class Replayed:
    """`function`, with one graph for each batch size. It must leave its inputs alone and never wait for the GPU."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._by_size: dict[int, Function] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        if (size := len(inputs[0])) not in self._by_size:
            self._by_size[size] = self._record(inputs)
        return self._by_size[size](*inputs)

    def _record(self, examples: tuple[Tensor, ...]) -> Function:
        """A graph is used only once it has given the same bits as the plain function."""
        slots, expected = [example.clone() for example in examples], self._function(*examples)

        def replayed(*inputs: Tensor) -> Tensor:
            for slot, values in zip(slots, inputs, strict=True):
                slot.copy_(values)
            replay()
            return output.clone()

        try:
            replay, output = capture(self._function, slots)
            if torch.equal(replayed(*examples), expected):
                return replayed
            problem = "its replay differs"
        except RuntimeError as error:
            problem = str(error)
        log.warning(f"The attack runs without a CUDA graph, which is slower but changes no row: {problem}")
        return self._function
