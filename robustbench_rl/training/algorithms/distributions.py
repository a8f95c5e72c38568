"""How a stochastic policy draws its actions from its scores."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Distribution(ABC):
    std: Tensor | None = None  # [A], of a Gaussian

    @abstractmethod
    def sample(self, scores: Tensor, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        """[B]."""

    @abstractmethod
    def entropy(self, scores: Tensor) -> Tensor:
        """The mean over the rows."""


class Categorical(Distribution):
    """The scores are logits."""

    def sample(self, scores: Tensor, generator: torch.Generator) -> Tensor:
        return torch.multinomial(scores.softmax(1), 1, generator=generator).squeeze(1)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        return scores.log_softmax(1).gather(1, action[:, None]).squeeze(1)

    def entropy(self, scores: Tensor) -> Tensor:
        logs = scores.log_softmax(1)
        return -(logs.exp() * logs).sum(1).mean()


class Gaussian(Distribution):
    """The scores are its mean. Its deviation is learnt, and the same in every state."""

    def __init__(self, log_std: Tensor) -> None:
        self._log_std = log_std

    @property
    def std(self) -> Tensor:  # type: ignore[override]
        return self._log_std.detach().exp()

    def sample(self, scores: Tensor, generator: torch.Generator) -> Tensor:
        return scores + self.std * torch.empty_like(scores).normal_(generator=generator)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        deviations = (action - scores) / self._log_std.exp()
        return -(deviations.square() / 2 + self._log_std + math.log(2 * math.pi) / 2).sum(1)

    def entropy(self, scores: Tensor) -> Tensor:
        return (self._log_std + math.log(2 * math.pi * math.e) / 2).sum()
