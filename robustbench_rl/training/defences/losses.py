"""The penalty on an error in a Q-value, and RADIAL's hinge (Oikarinen et al., 2021).

The hinge keeps a worse action from coming within half its gap of a better one. Throughout, `overlap[b, y]` is the
most that score(y) - score(action) becomes under attack.
"""

import torch
from torch import Tensor

_MOST_LOGIT_MARGIN = 1.0


def penalty(error: Tensor) -> Tensor:
    """The penalty on an error in a Q-value: its square if it is small, and its size if it is large."""
    return torch.minimum(error.square(), error.abs())


def gaps_to(gaps: Tensor, action: Tensor) -> Tensor:
    """[B, A, A] to [B, A]: each action's gap to `action`."""
    return gaps.take_along_dim(action[:, None, None], 2).squeeze(2)


def q_gaps(q: Tensor, action: Tensor) -> Tensor:
    """[B, A]: how much worse than `action` each action is, as a constant."""
    return (q.gather(1, action[:, None]) - q).detach().clamp(min=0)


def q_hinge(q: Tensor, overlap: Tensor, action: Tensor) -> Tensor:
    gap = q_gaps(q, action)
    return (gap * (overlap + gap / 2).clamp(min=0)).sum(1).mean()


def policy_hinge(logits: Tensor, overlap: Tensor, action: Tensor) -> Tensor:
    """Each action counts by its gap in probability, since the logit of one that is never taken can be anything."""
    margin = (q_gaps(logits, action) / 2).clamp(max=_MOST_LOGIT_MARGIN)
    return (q_gaps(logits.softmax(1), action) * (overlap + margin).clamp(min=0)).sum(1).mean()
