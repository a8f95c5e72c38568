"""An episode in play, the decisions that move it on, and its result."""

import hashlib
import struct
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from robustbench_rl.accel.frame_cache import frame_key
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.action_space import Action, ActionSpace
from robustbench_rl.envs.base import Env, EnvSpec, Observation
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError


class TimeStep(NamedTuple):
    """Where a row stands. Its seed and step key its random draws."""

    seed: int
    step: int
    eps: float
    other_draws: int | None = None  # in a future that an attack only tries, the agent's draws come from this seed


class Decision(NamedTuple):
    action: Action
    flipped: bool = False
    certified: bool = False
    reusable: bool = False  # whether this frame always gives this decision
    regret: float = 0.0  # see ActionSpace.regret
    record: Any = None  # what a job's recorder made of the step
    clipped: bool = False  # whether a user's attack went beyond eps, and was brought back


class Actor(Protocol):
    """The agent, with whatever stands between it and the game."""

    runner: Runner
    repeatable: bool  # whether equal observations and states always give equal decisions

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        """What happens at each row's step, and the agent's next state."""


@dataclass(frozen=True)
class EpisodeResult:
    seed: int
    total: float = 0.0
    length: int = 0
    truncated: bool = False
    flips: int = 0
    certified: int = 0
    trace: str = ""  # a fingerprint of the action sequence
    game: str = ""  # one of all that was seen and earned
    complete: bool = True  # False if a search ran out of budget
    recording: tuple[tuple[Decision, float], ...] = ()  # with a recorder: each step, and the return after it
    flags: str = ""
    eps: float = 0.0
    random_total: float | None = None  # what a random player scores on this seed
    regret: float = 0.0  # summed over the steps
    clipped: int = 0


class InPlay(NamedTuple):
    """A report of progress: the lengths so far of the unfinished episodes."""

    lengths: list[int]


def trace_of(actions: Sequence[Action], space: ActionSpace) -> str:
    # The letter keeps spreadsheets from reading digits such as 12e45 as a number.
    return "t" + hashlib.sha256(space.to_bytes(actions)).hexdigest()[:12]


def chained(history: bytes, frame: bytes, reward: float) -> bytes:
    """A game's fingerprint, after one more step."""
    return hashlib.sha256(history + frame + struct.pack("<d", reward + 0.0)).digest()


def game_of(history: bytes) -> str:
    return "g" + history.hex()[:12]


def group_by_start(spec: EnvSpec, seeds: Sequence[int], share: bool) -> list[list[int]]:
    """With `share`, seeds that give the same game are grouped, to be played once."""
    if not share:
        return [[seed] for seed in seeds]
    groups: dict[Hashable, list[int]] = {}
    with closing(make_env(spec)) as env:
        for seed in seeds:
            groups.setdefault(env.start_key(seed), []).append(seed)
    return list(groups.values())


@dataclass(eq=False)
class Episode:
    env: Env
    seeds: list[int]  # all that start this game
    obs: Observation
    frame: bytes  # the key of `obs`
    history: bytes
    state: State
    eps: float
    max_steps: int
    actions: list[Action] = field(default_factory=list)
    recording: list[tuple[Decision, float]] = field(default_factory=list)
    total: float = 0.0
    flips: int = 0
    certified: int = 0
    regret: float = 0.0
    clipped: int = 0
    ended: bool = False
    truncated: bool = False
    other_draws: int | None = None  # see TimeStep

    @classmethod
    def start(cls, env: Env, seeds: list[int], runner: Runner, eps: float, max_steps: int) -> "Episode":
        frame = frame_key(obs := env.reset(seeds[0]))
        return cls(env, seeds, obs, frame, frame, runner.initial_state(1), eps, max_steps)

    def take(self, decision: Decision) -> None:
        self.obs, reward, terminated, truncated, _ = self.env.step(decision.action)
        self.frame = frame_key(self.obs)
        self.history = chained(self.history, self.frame, reward)
        self.actions.append(decision.action)
        self.total += reward
        self.flips += decision.flipped
        self.certified += decision.certified
        self.regret += decision.regret
        self.clipped += decision.clipped
        if decision.record is not None:
            self.recording.append((decision, self.total))
        if terminated or truncated or len(self.actions) >= self.max_steps:
            if not np.isfinite(self.total):
                raise UsageError(f"{self.env.spec.id} gave a reward that is not a finite number.")
            self.ended, self.truncated = True, not terminated

    def copy(self) -> "Episode":
        """It shares the game, which must be able to go back."""
        return replace(self, actions=list(self.actions), recording=list(self.recording))

    def results(self) -> list[EpisodeResult]:
        counts = len(self.actions), self.truncated, self.flips, self.certified
        trace, recording = trace_of(self.actions, self.env.action_space), tuple(self.recording)
        result = EpisodeResult(0, self.total, *counts, trace, game_of(self.history), eps=self.eps, regret=self.regret)
        return [replace(result, seed=seed, recording=recording, clipped=self.clipped) for seed in self.seeds]


def in_play(episodes: Sequence[Episode]) -> InPlay:
    return InPlay([len(episode.actions) for episode in episodes for _ in episode.seeds])
