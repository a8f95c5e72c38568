"""Making a row's result independent of the batch that it is in.

Maths libraries choose kernels by batch size, and kernels round differently. PGD amplifies one
changed bit into another action, so results would depend on the cache, the workers and interruptions.
We therefore run only batch sizes that were seen to agree bit for bit, and pad up to them.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

log = logging.getLogger(__name__)

_REPEATS = 3
# The first is the size that the others must agree with.
SIZES = {"cpu": (8, *range(1, 8), 9, 10, 12, 14, 16, 18, 20, 24, 32, 48, 64), "cuda": (64, 16, 32, 128, 256, 1024)}
_NARROW = range(5, 12)


@dataclass(frozen=True)
class FixedBatchSizes:
    sizes: tuple[int, ...]  # rising

    @classmethod
    def probe(cls, function: Callable[[Tensor], Tensor], sample: Tensor, only: int | None = None) -> "FixedBatchSizes":
        """The sizes at which `function` gives each row of `sample` the same bits, in any position.

        Rounding to bfloat16 hides another order of summing on nearly every row, so no sample can show that two sizes
        agree. Such a function is tried at `only` one.
        """
        base, *others = (only,) if only else SIZES[sample.device.type]
        expected = function(sample[torch.arange(base) % len(sample)])

        def agrees(size: int) -> bool:
            # Every row is tried, since a few numbers may agree by chance.
            batches = ((torch.arange(size * math.ceil(base / size)) + 1) % base).split(size)
            try:
                return all(torch.equal(function(sample[rows % len(sample)]), expected[rows]) for rows in batches)
            except torch.OutOfMemoryError:
                return False

        if agrees(base):
            return cls(tuple(sorted([base, *filter(agrees, others)])))
        if all(torch.equal(function(sample[torch.arange(base) % len(sample)]), expected) for _ in range(_REPEATS)):
            return cls((1,))  # a row's result depends on its place
        log.warning(
            "This policy's kernels round differently each time they run, so its rows may not repeat exactly. "
            "torch.use_deterministic_algorithms(True), or --device cpu, may mend that."
        )
        return cls((base,))

    def cover(self, rows: int) -> Iterator[tuple[slice, int]]:
        """Spans that cover a batch, each with the size to pad it to."""
        start = 0
        while (left := rows - start) > 0:
            above = next((size for size in self.sizes if size >= left), self.sizes[-1])
            below = max((size for size in self.sizes if size <= left), default=above)
            size = below if above - left > self.sizes[0] + 1 else above
            yield slice(start, min(start + size, rows)), size
            start += size

    def map(self, function: Callable[..., Tensor], obs: Tensor, *others: Tensor | None) -> Tensor:
        if len(obs) in self.sizes:
            return function(obs, *others)
        parts = [
            function(*(padded(values, span, size) for values in (obs, *others)))[: span.stop - span.start]
            for span, size in self.cover(len(obs))
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def bfloat16_size(device: torch.device, impala: bool) -> int:
    """A larger batch spreads the cost of each call, and wastes more on padding. IMPALA's rows are the dearer."""
    if device.type != "cpu":
        return SIZES["cuda"][0]
    return 8 if impala else 16


def padded(values: Tensor | None, span: slice, size: int) -> Tensor | None:
    if values is None:
        return None
    part = values if span == slice(0, len(values)) else values[span]
    return torch.cat([part, part[:1].detach().expand(size - len(part), *part.shape[1:])])


def narrow_layers(module: nn.Module) -> list[nn.Linear]:
    """Dense layers with 5 to 11 inputs, in whose backward pass MKL may round a row by its place in the batch.

    With the weight stored by columns, another kernel runs. That moves the fault to layers with as few outputs.
    """
    return [
        layer
        for layer in module.modules()
        if type(layer) is nn.Linear
        and layer.in_features in _NARROW
        and layer.out_features not in _NARROW
        and not (layer._forward_pre_hooks or "forward" in vars(layer))
    ]


def store_by_columns(module: nn.Module) -> None:
    """Make a frozen module's narrow layers compute by columns. `weight` stays, since its code may take views of it."""
    for layer in narrow_layers(module):
        by_columns = layer.weight.T.contiguous().T
        layer.forward = partial(F.linear, weight=by_columns, bias=layer.bias)  # type: ignore[method-assign]
