"""The one rollout loop: many episodes at once, each played to its end."""

import hashlib
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import Env, EnvSpec, Observation
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError

LIVE_EPISODES = {"cpu": 32, "cuda": 256}
CACHE_ENTRIES = 250_000  # about 50 MB
_REPORT_SECONDS = 1.0
_CACHED_RUN = 256  # most steps that one episode takes from the cache before the others get a turn

Moments = list[tuple[int, int]]  # each row's episode seed and step, which key its random draws


class Decision(NamedTuple):
    action: int
    flipped: bool = False
    certified: bool = False
    reusable: bool = False  # whether this frame always gives this decision
    regret: float = 0.0  # the clean action's score less this action's, on the true observation


class Decider(Protocol):
    runner: Runner
    repeatable: bool  # whether equal observations and states always give equal decisions

    def decide(self, obs: Tensor, state: State, moments: Moments) -> tuple[list[Decision], State]:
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
    random_total: float | None = None  # what a random player scores on this seed


class InPlay(NamedTuple):
    """Progress: the lengths so far of the unfinished episodes."""

    lengths: list[int]


def trace_of(actions: Sequence[int]) -> str:
    # The letter keeps spreadsheets from reading digits such as 12e45 as a number.
    return "t" + hashlib.sha256(np.array(actions, "<i4").tobytes()).hexdigest()[:12]


def frame_key(obs: Observation) -> bytes:
    return hashlib.sha256(obs.tobytes()).digest()


def group_by_start(env: Env, seeds: Sequence[int], share: bool) -> list[list[int]]:
    """With `share`, seeds that give the same game are grouped, to be played once."""
    groups: dict[Hashable, list[int]] = {}
    for seed in seeds:
        groups.setdefault(env.start_key(seed) if share else seed, []).append(seed)
    return list(groups.values())


@dataclass
class Game:
    env: Env
    seeds: list[int]
    obs: Observation
    state: State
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
            self.result = Episode(self.seeds[0], self.total, *counts, trace_of(self.actions))


def play(
    spec: EnvSpec, decider: Decider, seeds: Sequence[int], max_steps: int, cache: bool
) -> Iterator[Episode | InPlay]:
    """Yield each episode as it ends. Episodes run ahead on cached frames, so batches hold only new ones."""
    runner, envs = decider.runner, [make_env(spec)]
    free, live = list(envs), list[Game]()
    waiting = deque(group_by_start(envs[0], seeds, share=cache and decider.repeatable))
    stepper, reported = Stepper(decider, max_steps, cache), time.monotonic()
    try:
        while waiting or live:
            while waiting and len(live) < LIVE_EPISODES[runner.device.type]:
                if not free:
                    envs.append(make_env(spec))
                    free.append(envs[-1])
                env, group = free.pop(), waiting.popleft()
                live.append(Game(env, group, env.reset(group[0]), runner.initial_state(1)))
            stepper.advance(live, _CACHED_RUN)
            for game in live:
                if game.result:
                    free.append(game.env)
                    yield from (replace(game.result, seed=seed) for seed in game.seeds)
            live = [game for game in live if not game.result]
            if time.monotonic() - reported > _REPORT_SECONDS:
                yield InPlay([len(game.actions) for game in live for _ in game.seeds])
                reported = time.monotonic()
    finally:
        for env in envs:
            env.close()


class Stepper:
    """Moves games on by a decider, remembering the decision for each frame where that changes nothing."""

    def __init__(self, decider: Decider, max_steps: int, cache: bool, share_of_cache: float = 1.0) -> None:
        self._decider, self._max_steps = decider, max_steps
        self._room = int(CACHE_ENTRIES * share_of_cache) if cache and decider.runner.policy.stateless else 0
        self._known = OrderedDict[bytes, Decision]()

    def advance(self, games: list[Game], most: int = 1) -> None:
        """Each game takes at least one step, and up to `most` while its frames are known."""
        if not self._room:
            for game, decision in zip(games, self._decide(games), strict=True):
                game.take(decision, self._max_steps)
            return
        known, asking = self._known, dict[Hashable, tuple[bytes, list[Game]]]()
        for game in games:
            for _ in range(most):
                key = frame_key(game.obs)
                if key not in known:
                    asking.setdefault(key if self._decider.repeatable else id(game), (key, []))[1].append(game)
                    break
                known.move_to_end(key)
                game.take(known[key], self._max_steps)
                if game.result:
                    break
        decisions = self._decide([alike[0] for _, alike in asking.values()])
        for (key, alike), decision in zip(asking.values(), decisions, strict=True):
            if decision.reusable:
                known[key] = decision
            for game in alike:
                game.take(decision, self._max_steps)
        while len(known) > self._room:
            known.popitem(last=False)

    def _decide(self, games: list[Game]) -> list[Decision]:
        if not games:
            return []
        obs = to_tensor(np.stack([game.obs for game in games]), self._decider.runner.device)
        states = [game.state for game in games if game.state is not None]
        moments = [(game.seeds[0], len(game.actions)) for game in games]
        with torch.no_grad():
            decisions, state = self._decider.decide(obs, torch.cat(states) if states else None, moments)
        if state is not None:
            for game, row in zip(games, state.split(1), strict=True):
                game.state = row
        return decisions
