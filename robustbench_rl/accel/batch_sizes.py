"""Making a row's result independent of the batch that it is in.

Maths libraries choose kernels by the size of a batch, and even by a row's place in it, and kernels round differently.
PGD amplifies one changed bit into another action, so results would depend on the cache, the workers and interruptions.
We therefore run only batch sizes that were seen to agree bit for bit, and pad up to them. Where even the places of one
size disagree, each row always gets the same place, or one that was seen to round alike.
"""

import logging
import math
import zlib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# A number for each row that does not depend on the batch, such as its episode's seed. With None, a hash of the row.
Places = Sequence[int] | None

_REPEATS, _PERIOD = 3, 8
_MOST_PADDED_IMAGES, _MOST_PADDED_ROWS = 3, 32  # beyond which a second, small batch is quicker
# The first is the size that the others must agree with. A row of a vector costs little beside a call.
SIZES = {"cpu": (8, *range(1, 8), 9, 10, 12, 14, 16, 18, 20, 24, 32, 48, 64), "cuda": (64, 16, 32, 128, 256, 1024)}
WIDE_SIZE = {"cuda": 1024}  # for the many starts of one row. Small batches leave most of a GPU idle.
_SIZES_FOR_VECTORS = {**SIZES, "cpu": (64, 8, 16, 24, 32, 48, 96, 128)}


class Batch(NamedTuple):
    """One call of a function, on some of the caller's rows."""

    size: int
    rows: slice | Tensor
    slots: slice | Tensor  # where those rows lie in the batch

    def fill(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        part = values[self.rows]
        if len(part) == self.size and isinstance(self.slots, slice):
            return part
        filled = part[:1].detach().expand(self.size, *part.shape[1:]).contiguous()
        filled[self.slots] = part
        return filled

    def row_at_each_slot(self, rows: int) -> list[int | None]:
        found = torch.full((self.size,), -1)
        found[_on_cpu(self.slots)] = torch.arange(rows)[_on_cpu(self.rows)]
        return [None if row < 0 else row for row in found.tolist()]


def _on_cpu(index: slice | Tensor) -> slice | Tensor:
    return index if isinstance(index, slice) else index.cpu()


def join(batches: Sequence[Batch], results: Sequence[Tensor], rows: int) -> Tensor:
    """The results of the batches, in the order of the caller's rows."""
    if len(batches) == 1:
        return results[0][batches[0].slots]
    joined = results[0].new_empty(rows, *results[0].shape[1:])
    for batch, result in zip(batches, results, strict=True):
        joined[batch.rows] = result[batch.slots]
    return joined


@dataclass(frozen=True)
class FixedBatchSizes:
    candidates: tuple[int, ...]  # rising
    period: int = 0  # if a row's result depends on its place: places that lie so far apart round alike
    agrees: Callable[[int], bool] = lambda size: True  # whether a candidate may be used

    @property
    def by_place(self) -> bool:
        return self.period > 0

    @classmethod
    def probe(cls, function: Callable[[Tensor], Tensor], sample: Tensor, only: int | None = None) -> "FixedBatchSizes":
        """The sizes at which `function` gives each row of `sample` the same bits, in any position.

        Rounding to bfloat16 hides another order of summing on nearly every row, so no sample can show that two sizes
        agree. Such a function is tried at `only` one.
        """
        base, *others = (only,) if only else (_SIZES_FOR_VECTORS if sample.ndim == 2 else SIZES)[sample.device.type]
        expected = function(sample[torch.arange(base) % len(sample)])

        @cache
        def agrees(size: int) -> bool:
            # Every row is tried, since a few numbers may agree by chance.
            batches = ((torch.arange(size * math.ceil(len(sample) / size)) + 1) % base).split(size)
            try:
                return all(torch.equal(function(sample[rows % len(sample)]), expected[rows]) for rows in batches)
            except torch.OutOfMemoryError:
                return False

        if agrees(base):
            # A short run needs few sizes, so each is tried on first use. Within a CUDA graph that would be too late.
            return cls(tuple(sorted([base, *(others if sample.is_cpu else filter(agrees, others))])), agrees=agrees)
        if all(torch.equal(function(sample[torch.arange(base) % len(sample)]), expected) for _ in range(_REPEATS)):
            periodic = cls._periodic(function, sample, [base, *others]) if sample.is_cpu else None
            return periodic or cls((base,), period=base)
        log.warning(
            "This policy's kernels round differently each time they run, so its rows may not repeat exactly. "
            "torch.use_deterministic_algorithms(True), or --device cpu, may mend that."
        )
        return cls((base,))

    @classmethod
    def _periodic(cls, function: Callable[[Tensor], Tensor], sample: Tensor, sizes: list[int]) -> Self | None:
        """A CPU's kernels often go by a row's alignment in memory, which repeats every few rows."""

        def results(size: int) -> Tensor:
            """[shifts, size / period, period, ...]"""
            batches = (sample[(torch.arange(size) % _PERIOD + shift) % len(sample)] for shift in range(_REPEATS))
            return torch.stack(list(map(function, batches))).unflatten(1, (-1, _PERIOD))

        expected = results(sizes[0])[:, :1]
        agrees = cache(lambda size: bool((results(size) == expected).all()))
        multiples = tuple(sorted(size for size in sizes if size % _PERIOD == 0))
        return cls(multiples, _PERIOD, agrees) if agrees(sizes[0]) else None

    def fits(self, rows: int, places: Places) -> bool:
        """Whether these rows are one batch as they stand."""
        return rows in self.candidates and self.agrees(rows) and (not self.by_place or places == range(rows))

    def size_for(self, rows: int) -> int:
        """The least size that holds so many rows, or else the largest."""
        return next(filter(self.agrees, self.candidates[bisect_left(self.candidates, rows) :]), 0) or self._up_to(rows)

    def _up_to(self, rows: int) -> int:
        """The largest size that so many rows fill, or else 0."""
        return next(filter(self.agrees, reversed(self.candidates[: bisect_right(self.candidates, rows)])), 0)

    def batches(self, obs: Tensor, places: Places) -> list[Batch]:
        if self.by_place:
            return list(self._by_place(obs, places))
        return list(self._in_order(len(obs), _MOST_PADDED_IMAGES if obs.is_cpu and obs.ndim > 2 else _MOST_PADDED_ROWS))

    def _in_order(self, rows: int, most_padding: int) -> Iterator[Batch]:
        start = 0
        while (left := rows - start) > 0:
            if (size := self.size_for(left)) - left > most_padding:
                size = self._up_to(left) or size
            yield Batch(size, slice(start, start + min(size, left)), slice(min(size, left)))
            start += size

    def _by_place(self, obs: Tensor, places: Places) -> Iterator[Batch]:
        """A row whose slot is taken goes one period farther, and beyond the largest size into the next batch."""
        if places is None:
            places = [zlib.crc32(row.tobytes()) for row in obs.detach().cpu().numpy()]
        free, slots = list(range(self.period)), []
        for place in places:
            slots.append(free[place % self.period])
            free[place % self.period] += self.period
        size, count = self.size_for(max(slots) + 1), len(slots)
        if count <= size and slots == list(range(count)):
            yield Batch(size, slice(count), slice(count))
            return
        turns = defaultdict[int, list[tuple[int, int]]](list)
        for row, slot in enumerate(slots):
            turns[slot // size].append((row, slot % size))
        for pairs in turns.values():
            least = self.size_for(max(slot for _, slot in pairs) + 1)
            yield Batch(least, *torch.tensor(pairs, device=obs.device).T)

    def map(
        self, function: Callable[..., Tensor], obs: Tensor, *others: Tensor | None, places: Places = None
    ) -> Tensor:
        if self.fits(len(obs), places):
            return function(obs, *others)
        batches = self.batches(obs, places)
        return join(batches, [function(*map(batch.fill, (obs, *others))) for batch in batches], len(obs))


def places_of_rows(places: Sequence[int], index: Sequence[int]) -> list[int]:
    """The places of some of the rows. Each repeat of a row lies one place farther on."""
    repeats, found = Counter[int](), []
    for row in index:
        found.append(places[row] + repeats[row])
        repeats[row] += 1
    return found


def bfloat16_size(device: torch.device, impala: bool) -> int:
    """A larger batch spreads the cost of each call, and wastes more on padding. IMPALA's rows are the dearer."""
    if device.type != "cpu":
        return SIZES["cuda"][0]
    return 8 if impala else 16
