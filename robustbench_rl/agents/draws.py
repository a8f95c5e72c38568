"""Random numbers that belong to an episode, not to the batch that it happens to be in."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from robustbench_rl.seeds import derive

Key = tuple[int | str, ...]


class Draws:
    """One random stream for each row of a batch."""

    def __init__(self, key_of: Callable[[int], Key], streams: Sequence[int | None], device: torch.device) -> None:
        """`streams` has a number for each row, which `key_of` turns into its key. None is a row of padding."""
        self._key_of, self._streams, self._device = key_of, streams, device
        self._made: dict[int | None, torch.Generator] = {}  # on first use, since most steps of most runs draw nothing

    @classmethod
    def keyed(cls, keys: Iterable[Key], device: torch.device | str = "cpu") -> "Draws":
        """Streams that depend only on their keys, such as (episode seed, step, purpose)."""
        listed = list(keys)
        return cls(listed.__getitem__, range(len(listed)), torch.device(device))

    def generators(self) -> list[torch.Generator]:
        """Each row's generator, for any other distribution."""
        for stream in self._streams:
            if stream not in self._made:
                seed = 0 if stream is None else derive(*self._key_of(stream))
                self._made[stream] = torch.Generator(self._device).manual_seed(seed)
        return [self._made[stream] for stream in self._streams]

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1), of shape [B, *shape]."""
        return self._filled(Tensor.uniform_, shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values, of shape [B, *shape]."""
        return self._filled(Tensor.normal_, shape)

    def _filled(self, fill: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(len(self._streams), *shape, device=self._device)
        for row, generator in zip(values, self.generators(), strict=True):
            fill(row, generator=generator)
        return values

    def rows(self, indices: Iterable[int | None]) -> "Draws":
        """The same streams for some of the rows. Drawing from them advances the originals."""
        some = Draws(self._key_of, [None if at is None else self._streams[at] for at in indices], self._device)
        some._made = self._made
        return some

    def _held(self, steps: int) -> "Draws":
        """Streams that give the same numbers for so many steps. The keys must be (episode seed, step, purpose)."""

        def key_of(stream: int) -> Key:
            seed, step, *purpose = self._key_of(stream)
            return seed, int(step) // steps, *purpose

        return Draws(key_of, self._streams, self._device)

    @property
    def _used(self) -> bool:
        return any(stream in self._made for stream in self._streams)
