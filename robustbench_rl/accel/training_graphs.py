"""A learner's acting pass and backward pass as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.accel.cuda_graphs import CudaGraph

# From a NamedTuple of tensors, a radius and kappa, to the loss and one more number.
BatchLoss = Callable[[Any, Tensor | float, Tensor | float], tuple[Tensor, Tensor]]


class TrainingGraphs:
    def __init__(self, network: nn.Module, generator: torch.Generator, backward: Callable[[Tensor], Tensor]) -> None:
        """`backward` adds a loss's gradients to the network's, and gives a vector."""
        self._network, self._generator, self._backward = network, generator, backward
        self.scores = CudaGraph(network)
        self._update: CudaGraph | None = None

    def gradients(
        self, loss: BatchLoss, batch: tuple[Tensor, ...], radius: float, kappa: float
    ) -> tuple[Tensor, Tensor]:
        """Sets the gradients. Gives `backward`'s vector and the other number of `loss`, which is always the same."""
        kind = type(batch)

        def update(*inputs: Tensor) -> Tensor:
            *tensors, schedule = inputs
            self._network.zero_grad(set_to_none=False)  # each replay writes to the same memory
            value, other = loss(kind(*tensors), *schedule)
            return torch.cat([self._backward(value), other[None]])

        self._update = self._update or CudaGraph(update, self._generator)
        # A graph would keep the first radius and kappa, unless they are tensors.
        found = self._update(*batch, torch.tensor([radius, kappa], device=batch[0].device))
        return found[:-1], found[-1]
