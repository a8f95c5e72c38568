"""Putting dead hidden units back to work.

Q-learning silences many of them (Sokar et al., 2023), and training on bounds most of the rest. A dead unit comes back
as a noisy copy of a busy one, since the bounds of a random unit would be too wide for it ever to be used.
"""

import torch
from torch import Tensor, nn

from robustbench_rl.networks.network import Network, ScoreNetwork

_NOISE = 0.5  # on each copied weight, as a share of it


def _last_hidden_layers(network: ScoreNetwork) -> list[tuple[nn.Linear, nn.Linear]]:
    """The last hidden layer of each stream, with the one layer that reads it."""
    if not isinstance(network, Network):
        return []
    streams = [network.decision_layers()] if network.value is None else [network.head, network.value]
    dense = [[layer for layer in stream if isinstance(layer, nn.Linear)] for stream in streams]
    return [(layers[-2], layers[-1]) for layers in dense if len(layers) > 1]


class Revival:
    """A unit is dead once `every` updates in a row have given it no gradient. Reviving it changes no score."""

    def __init__(
        self, network: ScoreNetwork, optimiser: torch.optim.Optimizer, every: int, generator: torch.Generator
    ) -> None:
        self._optimiser, self._every, self._generator = optimiser, every, generator
        self._layers = _last_hidden_layers(network) if every else []
        self._use = [torch.zeros_like(hidden.bias) for hidden, _ in self._layers]
        self._updates = 0

    @torch.no_grad()
    def after_update(self) -> None:
        self._updates += 1
        for (hidden, reader), use in zip(self._layers, self._use, strict=True):
            assert hidden.bias.grad is not None
            use += hidden.bias.grad.abs()
            if self._updates % self._every == 0:
                self._revive(hidden, reader, use)
                use.zero_()

    def _revive(self, hidden: nn.Linear, reader: nn.Linear, use: Tensor) -> None:
        dead = (use == 0).nonzero().squeeze(1)
        if len(dead) in (0, len(use)):
            return
        busy = torch.multinomial(use, len(dead), replacement=True, generator=self._generator)
        # Transposed, the reader's weight too has a row for each unit.
        for parameter in (hidden.weight, hidden.bias, reader.weight):
            moments = self._optimiser.state[parameter]
            values, mean, square = (
                each.T if parameter is reader.weight else each
                for each in (parameter, moments["exp_avg"], moments["exp_avg_sq"])
            )
            values[dead], mean[dead], square[dead] = values[busy], 0, square[busy]
        hidden.weight[dead] *= torch.empty_like(hidden.weight[dead]).normal_(1, _NOISE, generator=self._generator)
        reader.weight[:, dead] = 0
