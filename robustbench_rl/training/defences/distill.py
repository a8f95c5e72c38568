"""Interval-bound distillation: make the parent's actions provably the only possible ones."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.losses import gaps_to


def distillation_loss(overlap: Tensor, teacher_scores: Tensor, scale: float, gap_floor: float) -> Tensor:
    """Cross-entropy [B] of the teacher's action at the worst-case scores.

    `overlap[b, a]` bounds score(a) - score(teacher's action) from above. A wrong action counts in
    proportion to what the teacher thinks it loses, relative to the batch's mean loss.
    """
    best, action = teacher_scores.max(1, keepdim=True)
    gap = best - teacher_scores
    weight = (gap / gap.mean().clamp(min=1e-12) + gap_floor).scatter(1, action, 1.0)
    return (scale * overlap + weight.log()).logsumexp(1)


@dataclass
class Distill(Defence):
    margin_scale: float
    gap_floor: float

    def loss(self, batch: Minibatch) -> Tensor:
        return self.losses(batch).mean()

    def losses(self, batch: Minibatch) -> Tensor:
        """[B], by which frames are sampled again."""
        assert batch.parent_scores is not None
        action = batch.parent_scores.argmax(1)
        if batch.eps:
            overlap = gaps_to(batch.gap_bounds, action)
        else:  # the same, at half the cost
            overlap = batch.scores - batch.scores.gather(1, action[:, None])
        return distillation_loss(overlap, batch.parent_scores, self.margin_scale, self.gap_floor)
