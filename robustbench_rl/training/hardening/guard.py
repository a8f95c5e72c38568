"""Noticing that a robust phase has collapsed, and undoing it."""

import copy
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from robustbench_rl.errors import DivergedError
from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.results.noise import beats
from robustbench_rl.training.checkpoint import Checkpoint, GuardRecord
from robustbench_rl.training.hardening.verdict import TOLERATED_LOSS, Baselines
from robustbench_rl.training.learner import Learner

MOST_COLLAPSES = 5  # then the phase ends, with its last good weights
_COLLAPSE = 0.5  # share of the lead over blind play that is lost
_EXPLORATION = 0.02
_GAIN = 0.05  # share of that lead by which the network has outgrown its anchor
_HEADROOM = 0.25  # share of it by which the best episode tops the mean, in an agent that has much left to learn


class Guard:
    """Undoes collapses. Weights are *good* if they play about as well as the best so far, at first the parent's."""

    def __init__(
        self,
        learner: Learner[Any],
        checkpoint: Checkpoint,
        baselines: Baselines,
        play: Callable[[ScoreNetwork, float], Sequence[float]],
    ) -> None:
        """`play` gives a network's returns, with some chance of a random action."""
        self._learner, self._checkpoint, self._baselines, self._play = learner, checkpoint, baselines, play
        if checkpoint.guard is None:
            parent = list(baselines.parent)
            checkpoint.guard = GuardRecord(best_returns=parent, good_returns=parent, returns=parent)
            checkpoint.good = copy.deepcopy(learner.saved.state_dict())
        self.record = checkpoint.guard
        learner.speed = 0.5**self.record.collapses

    @property
    def gave_up(self) -> bool:
        return self.record.collapses >= MOST_COLLAPSES

    def advance(self) -> float | None:
        """Advance the learner. Returns the mean clean return if a check was due."""
        learner, before = self._learner, self._checks_due()
        try:
            learner.advance()
            if due := self._checks_due() > before:
                learner.require_finite(learner.network(learner.tensor(learner.envs.obs)))
        except DivergedError:
            self._undo_collapse()
            return None
        return self._check() if due else None

    def _checks_due(self) -> int:
        settings = self._learner.settings
        start = settings.first_update()
        return max(self._learner.steps - start, 0) * settings.guard_checks // (settings.steps - start)

    def _check(self) -> float:
        learner, record = self._learner, self.record
        assert isinstance(learner.network, ScoreNetwork)
        returns = record.returns = list(self._play(learner.network, 0))
        record.steps, record.eps = learner.steps, learner.eps_reached
        lead = abs(fmean(record.best_returns) - fmean(self._baselines.blind))
        lost = fmean(record.best_returns) - fmean(returns)
        if lost <= TOLERATED_LOSS * lead:
            if -lost > _GAIN * lead and beats(returns, record.best_returns, errors=1):
                record.best_returns = returns
                self._move_anchor(learner.network, loosen=True)
            elif learner.ANCHOR_FOLLOWS and max(record.best_returns) - fmean(record.best_returns) > _HEADROOM * lead:
                self._move_anchor(learner.network, loosen=False)
            record.good_returns, record.good_steps, record.good_eps = returns, record.steps, record.eps
            self._checkpoint.good = copy.deepcopy(learner.saved.state_dict())
        elif self._has_collapsed(returns) and not self._is_stuck_in_a_loop(learner.network):
            self._undo_collapse()
        elif learner.steps >= learner.settings.steps and record.good_eps >= record.eps:
            self._restore_good()  # they score more at no lower eps
        return fmean(returns)

    def _has_collapsed(self, returns: Sequence[float]) -> bool:
        best = self.record.best_returns
        lead = abs(fmean(best) - fmean(self._baselines.blind))
        return fmean(best) - fmean(returns) > _COLLAPSE * lead and beats(best, returns, errors=2)

    def _is_stuck_in_a_loop(self, network: ScoreNetwork) -> bool:
        """In a game without chance, greedy play can repeat one slip for ever, which a later update may well end.

        So before any eps is given up, a few random actions get the chance to break such a loop.
        """
        if self._learner.steps >= self._learner.settings.steps or self.record.good_eps >= self.record.eps:
            return False
        if not self._learner.envs.action_space.choices:
            return False
        return not self._has_collapsed(self._play(network, _EXPLORATION))

    def _move_anchor(self, network: ScoreNetwork, loosen: bool) -> None:
        if self._learner.hardening and (anchor := self._learner.hardening.anchor):
            anchor.move_to(network, loosen)
            self._learner.anchor_moved()

    def _undo_collapse(self) -> None:
        self.record.collapses += 1
        self._learner.speed /= 2
        self._restore_good()

    def _restore_good(self) -> None:
        record = self.record
        self._learner.saved.load_state_dict(self._checkpoint.good)
        self._learner.restart_optimiser()
        record.returns, record.steps, record.eps = record.good_returns, record.good_steps, record.good_eps
