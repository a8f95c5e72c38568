"""An episode in play, the decisions that move it on, and its result."""

import hashlib
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import Env, EnvSpec, Observation
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError


class Moment(NamedTuple):
    """Where a row stands. Its seed and step key its random draws."""

    seed: int
    step: int
    eps: float  # in 1/255


class Decision(NamedTuple):
    action: int
    flipped: bool = False
    certified: bool = False
    reusable: bool = False  # whether this frame always gives this decision
    regret: float = 0.0  # the clean action's score less this action's, on the true observation


class Decider(Protocol):
    runner: Runner
    repeatable: bool  # whether equal observations and states always give equal decisions

    def decide(self, obs: Tensor, state: State, moments: list[Moment]) -> tuple[list[Decision], State]:
        """What happens at each row's step, and the agent's next state."""


@dataclass(frozen=True)
class Episode:
    seed: int
    total: float = 0.0
    length: int = 0
    truncated: bool = False
    flips: int = 0
    certified: int = 0
    trace: str = ""  # a fingerprint of the action sequence
    complete: bool = True  # False if a search ran out of budget
    strategies: tuple[int, ...] = ()  # lookahead's choice at each step
    flags: str = ""
    eps: float = 0.0  # in 1/255
    random_total: float | None = None  # what a random player scores on this seed


class InPlay(NamedTuple):
    """Progress: the lengths so far of the unfinished episodes."""

    lengths: list[int]


def trace_of(actions: Sequence[int]) -> str:
    # The letter keeps spreadsheets from reading digits such as 12e45 as a number.
    return "t" + hashlib.sha256(np.array(actions, "<i4").tobytes()).hexdigest()[:12]


def frame_key(obs: Observation) -> bytes:
    return hashlib.sha256(obs.tobytes()).digest()


def group_by_start(spec: EnvSpec, seeds: Sequence[int], share: bool) -> list[list[int]]:
    """With `share`, seeds that give the same game are grouped, to be played once."""
    if not share:
        return [[seed] for seed in seeds]
    groups: dict[Hashable, list[int]] = {}
    with closing(make_env(spec)) as env:
        for seed in seeds:
            groups.setdefault(env.start_key(seed), []).append(seed)
    return list(groups.values())


@dataclass
class Game:
    env: Env
    seeds: list[int]
    obs: Observation
    state: State
    eps: float = 0.0  # in 1/255
    actions: list[int] = field(default_factory=list)
    total: float = 0.0
    flips: int = 0
    certified: int = 0
    regret: float = 0.0
    result: Episode | None = None

    def take(self, decision: Decision, max_steps: int) -> None:
        self.obs, reward, terminated, truncated = self.env.step(decision.action)
        self.actions.append(decision.action)
        self.total += reward
        self.flips += decision.flipped
        self.certified += decision.certified
        self.regret += decision.regret
        if terminated or truncated or len(self.actions) >= max_steps:
            if not np.isfinite(self.total):
                raise UsageError(f"{self.env.spec.id} gave a reward that is not a finite number.")
            counts = len(self.actions), not terminated, self.flips, self.certified
            self.result = Episode(self.seeds[0], self.total, *counts, trace_of(self.actions), eps=self.eps)
