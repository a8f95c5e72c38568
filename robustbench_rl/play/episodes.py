"""An episode in play, the decisions that move it on, and its result."""

import hashlib
import struct
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from robustbench_rl.accel.frame_cache import frame_key
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.seeds import derive
from robustbench_rl.spaces.base import Action, ActionSpace
from robustbench_rl.threats.ledger import Ledger, TimeStep


class Decision(NamedTuple):
    action: Action
    flipped: bool = False
    certified: bool = False
    reusable: bool = False  # whether this frame always gives this decision
    regret: float = 0.0  # see ActionSpace.regret
    record: Any = None  # what a job's recorder made of the step
    clipped: bool = False  # whether a user's attack went beyond eps, and was brought back
    ledger: Ledger | None = None  # after this step, where the threat keeps one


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
    regret: float = 0.0  # summed over the steps
    clipped: int = 0
    touched: int | None = None  # counted only where the threat rations steps or length
    chance: bool = True  # whether the game, the agent or the threat may have drawn at random after the reset
    probe_total: float | None = None  # under the same attack with more effort
    lower_bound: float | None = None  # proved by a search that ran out of budget

    @property
    def physics(self) -> tuple[float, float] | None:
        """The factors of mass and friction that a recorded episode was played with, if a threat changed them."""
        ledger = self.recording[0][0].ledger
        return ledger.physics if ledger else None

    def start_again(self, env: Env) -> Observation:
        """Puts `env` where the recorded episode began, so that its actions repeat it."""
        obs = env.reset(self.seed)
        if self.physics:
            env.change_physics(*self.physics)
        return obs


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
    if not (share and describe(spec).has_few_starts):
        return [[seed] for seed in seeds]
    groups: dict[Hashable, list[int]] = {}
    with closing(make_env(spec)) as env:
        for seed in seeds:
            groups.setdefault(env.start_key(seed), []).append(seed)
    return list(groups.values())


@dataclass(eq=False, slots=True)
class Episode:
    """A game in play, with its return and its step limit."""

    env: Env
    seeds: list[int]  # all that start this game
    obs: Observation
    max_steps: int
    total: float = 0.0
    length: int = 0
    ended: bool = False
    truncated: bool = False
    ledger: Ledger = Ledger()  # noqa: RUF009  (a tuple)

    def enter(self, ledger: Ledger) -> None:
        """Before each step of the game, under a threat that keeps a ledger."""
        if ledger.physics and not self.ledger.physics:
            self.env.change_physics(*ledger.physics)
        self.ledger = ledger

    def record(self, step: Step) -> None:
        self.obs, reward, terminated, truncated, _ = step
        self.total += reward
        self.length += 1
        if terminated or truncated or self.length >= self.max_steps:
            self.ended, self.truncated = True, not terminated


def step_together(episodes: Sequence[Episode], actions: Sequence[Action]) -> list[Step]:
    steps = episodes[0].env.step_all([episode.env for episode in episodes], actions) if episodes else []
    for episode, step in zip(episodes, steps, strict=True):
        episode.record(step)
    return steps


@dataclass(eq=False, kw_only=True, slots=True)
class ScoredEpisode(Episode):
    """An episode that is played for a score. It also keeps the agent's memory, and all that a result row says."""

    frame: bytes  # the key of `obs`
    history: bytes
    state: State
    eps: float
    first_draws: object  # the game's, after the reset
    actions: list[Action] = field(default_factory=list)
    recording: list[tuple[Decision, float]] = field(default_factory=list)
    flips: int = 0
    certified: int = 0
    regret: float = 0.0
    clipped: int = 0
    other_draws: int | None = None  # see TimeStep

    def draws_to_try(self, attack_seed: int) -> int:
        """The seed of the draws that all futures tried from this step share."""
        return derive(self.seeds[0], self.length, "tried", attack_seed)

    @classmethod
    def start(cls, env: Env, seeds: list[int], runner: Runner, eps: float, max_steps: int) -> "ScoredEpisode":
        frame = frame_key(obs := env.reset(seeds[0]))
        state, draws = runner.initial_state(1), env.draws_so_far()
        return cls(env, seeds, obs, max_steps, frame=frame, history=frame, state=state, eps=eps, first_draws=draws)

    def note(self, decision: Decision, reward: float) -> None:
        """Add to the tallies of the step that was just taken."""
        action, flipped, certified, _, regret, record, clipped, _ = decision
        self.frame = frame_key(self.obs)
        self.history = chained(self.history, self.frame, reward)
        self.actions.append(action)
        self.flips += flipped
        self.certified += certified
        self.regret += regret
        self.clipped += clipped
        if record is not None:
            self.recording.append((decision, self.total))

    def copy(self) -> "ScoredEpisode":
        """The copy shares the game, which must be able to go back."""
        return replace(self, actions=list(self.actions), recording=list(self.recording))

    def results(self) -> list[EpisodeResult]:
        counts = self.length, self.truncated, self.flips, self.certified
        trace, recording = trace_of(self.actions, self.env.action_space), tuple(self.recording)
        result = EpisodeResult(0, self.total, *counts, trace, game_of(self.history), eps=self.eps, regret=self.regret)
        chance = self.env.draws_so_far() != self.first_draws
        result = replace(result, clipped=self.clipped, touched=self.ledger.touched, chance=chance)
        return [replace(result, seed=seed, recording=recording) for seed in self.seeds]


def in_play(episodes: Sequence[ScoredEpisode]) -> InPlay:
    return InPlay([episode.length for episode in episodes for _ in episode.seeds])
