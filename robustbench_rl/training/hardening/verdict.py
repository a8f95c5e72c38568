"""Holding a phase against its parent and against blind play, on the selection seeds."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.evaluation.blind import blind_returns
from robustbench_rl.evaluation.selection import distinct_starts, selection_episodes
from robustbench_rl.evaluation.under_bounds import UnderBounds
from robustbench_rl.results.noise import beats
from robustbench_rl.schema import Record
from robustbench_rl.specs.stored import read_json
from robustbench_rl.specs.training import Settings
from robustbench_rl.zoo.model import Model

log = logging.getLogger(__name__)

VERDICT_FILE = "verdict.json"
TOLERATED_LOSS = 0.1  # of the parent's lead over blind play
_TOLERATED_LOSS_UNDER_ATTACK = 0.2
_LEAST_CERTIFIED = 0.1  # of a RADIAL agent's steps, at eps 1
_CERTIFIED_STEPS = 200


@dataclass(frozen=True)
class Baselines:
    """The returns of the parent and of blind play on the selection seeds."""

    seeds: tuple[int, ...]
    max_steps: int
    parent: tuple[float, ...]
    blind: tuple[float, ...]

    @classmethod
    def measure(cls, parent: Model, settings: Settings, device: torch.device) -> "Baselines":
        env, parent = describe(parent.env), replace(parent, smooth=settings.smooth)
        seeds = distinct_starts(parent.env, settings.guard_episodes or min(max(10_000 // env.typical_steps, 5), 120))
        max_steps = settings.max_steps or env.max_steps
        return cls(
            seeds, max_steps, _returns(parent, seeds, max_steps, device), blind_returns(parent.env, seeds, max_steps)
        )

    def play(self, model: Model, device: torch.device) -> tuple[float, ...]:
        return _returns(model, self.seeds, self.max_steps, device)

    @property
    def parent_has_skill(self) -> bool:
        return beats(self.parent, self.blind)

    def judge(self, returns: tuple[float, ...], eps: float, eps_reached: float, collapses: int) -> "Verdict":
        return Verdict(
            eps=eps,
            eps_reached=round(eps_reached, 9),
            episodes=len(returns),
            clean=fmean(returns),
            parent=fmean(self.parent),
            blind=fmean(self.blind),
            beats_blind=beats(returns, self.blind),
            collapses=collapses,
        )


def _returns(model: Model, seeds: tuple[int, ...], max_steps: int, device: torch.device) -> tuple[float, ...]:
    return tuple(episode.total for episode in selection_episodes(model, seeds, device, max_steps=max_steps))


class Verdict(Record):
    """How a robust phase ended. Returns are means."""

    eps: float
    eps_reached: float
    episodes: int
    clean: float
    parent: float
    blind: float
    beats_blind: bool
    collapses: int
    attacked: float | None = None
    """Under `standard` at `eps`, if that was played."""

    @classmethod
    def read(cls, folder: Path) -> "Verdict | None":
        stored = read_json("verdict", folder / VERDICT_FILE)
        return cls.parse(stored, str(folder / VERDICT_FILE)) if stored else None

    def failures(self) -> list[str]:
        lead = abs(self.parent - self.blind)
        lost_under_attack = 0 if self.attacked is None else self.parent - self.attacked
        found = {
            f"it reached eps {self.eps_reached:.3g} of {self.eps:g}": self.eps_reached < self.eps,
            "it scores below its parent": self.parent - self.clean > TOLERATED_LOSS * lead,
            "it does not withstand standard": lost_under_attack > _TOLERATED_LOSS_UNDER_ATTACK * lead,
            "it does not beat blind play": not self.beats_blind,
        }
        return [text for text, true in found.items() if true]

    def __str__(self) -> str:
        failures = self.failures()
        lines = [
            f"The phase FELL SHORT: {', and '.join(failures)}." if failures else f"The phase reached eps {self.eps:g}.",
            f"Its clean return is {self.clean:.2f}, its parent's {self.parent:.2f} and blind play's {self.blind:.2f}, "
            f"over {self.episodes} selection episodes.",
        ]
        if self.attacked is None:
            lines.append("It was not played under standard.")
        else:
            lines.append(f"Under standard at eps {self.eps:g} it scores {self.attacked:.2f}.")
        if self.collapses:
            lines.append(f"Collapses that the guard undid: {self.collapses}.")
        return " ".join(lines)


def card_note(verdict: Verdict, settings: Settings) -> str:
    used = {"an anchor to the parent": settings.anchor, "a paced eps": settings.pace}
    ours = " and ".join(name for name, on in used.items() if on)
    return f"{verdict} It had {ours}: ours, not the BCL paper's." if ours else str(verdict)


def warn_of_blind_parent(name: str, parent: float, blind: float) -> None:
    log.warning(
        f"{name} does not beat blind play beyond noise: it scores {parent:.2f}, and the best of random and "
        f"constant actions {blind:.2f}. It has no skill to harden. Train it first, without a robust loss."
    )


def warn_if_undefended(parent: Model, presumption: str, device: torch.device) -> None:
    """Warn if settings presume a RADIAL parent and this one looks undefended, unless its card says otherwise."""
    if any(entry.is_robust for entry in parent.history):
        return
    with suppress(UnsupportedError):
        seeds, method = distinct_starts(parent.env, 4), UnderBounds("", "interval")
        played = selection_episodes(parent, seeds, device, method, 1, _CERTIFIED_STEPS)
        if (share := fmean(episode.certified / episode.length for episode in played)) < _LEAST_CERTIFIED:
            log.warning(
                f"{presumption} presumes a RADIAL parent, and {parent.name} looks undefended: bounds certify "
                f"{share:.0%} of its steps at eps 1. Make one first with: train --from {parent.name} --robust radial"
                " --eps 1"
            )
