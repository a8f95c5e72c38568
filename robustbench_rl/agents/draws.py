"""Random numbers that belong to an episode, not to the batch that it happens to be in."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from robustbench_rl.seeds import derive


class _Stream:
    """One row's generator. It is made on first use, since most steps of most runs draw nothing."""

    def __init__(self, key: tuple[int | str, ...]) -> None:
        self._key = key
        self._generator: torch.Generator | None = None

    def generator(self, device: torch.device) -> torch.Generator:
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed(derive(*self._key))
        return self._generator


class Draws:
    """One random stream for each row of a batch."""

    def __init__(self, streams: Sequence[_Stream], device: torch.device) -> None:
        self._streams, self._device = streams, device

    @classmethod
    def keyed(cls, keys: Iterable[tuple[int | str, ...]], device: torch.device | str = "cpu") -> "Draws":
        """Streams that depend only on their keys, such as (episode seed, step, purpose)."""
        return cls([_Stream(key) for key in keys], torch.device(device))

    def generators(self) -> list[torch.Generator]:
        """Each row's generator, for any other distribution."""
        return [stream.generator(self._device) for stream in self._streams]

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1), of shape [B, *shape]."""
        values = torch.empty(len(self._streams), *shape, device=self._device)
        for row, generator in zip(values, self.generators(), strict=True):
            row.uniform_(generator=generator)
        return values

    def rows(self, indices: Iterable[int]) -> "Draws":
        """The same streams for some of the rows. Drawing from them advances the originals."""
        return Draws([self._streams[index] for index in indices], self._device)

    @property
    def _used(self) -> bool:
        return any(stream._generator is not None for stream in self._streams)

    def _padded(self, size: int) -> "Draws":
        filler = [_Stream(("padding",))] * (size - len(self._streams))
        return Draws([*self._streams, *filler], self._device)
