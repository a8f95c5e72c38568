"""Moving many episodes on by one actor's decisions."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.errors import RunError
from robustbench_rl.evaluation.episodes import Actor, Decision, Episode, TimeStep


class Move(NamedTuple):
    """Decided and announced to the game, which may work on it elsewhere until it is made."""

    episode: Episode
    decision: Decision


def announce(episodes: Sequence[Episode], decisions: Sequence[Decision]) -> list[Move]:
    moves = [Move(*pair) for pair in zip(episodes, decisions, strict=True)]
    for episode, decision in moves:
        episode.env.announce(decision.action)
    return moves


def make(moves: Sequence[Move]) -> None:
    for episode, decision in moves:
        episode.take(decision)


def decide_together(actor: Actor, episodes: Sequence[Episode]) -> list[Decision]:
    """In one batch. The agent's memory moves on."""
    obs = to_tensor(np.stack([episode.obs for episode in episodes]), actor.runner.device)
    states = [episode.state for episode in episodes if episode.state is not None]
    steps = [TimeStep(each.seeds[0], len(each.actions), each.eps, each.other_draws) for each in episodes]
    with torch.no_grad():
        decisions, state = actor.decide(obs, torch.cat(states) if states else None, steps)
    if state is not None:
        for episode, row in zip(episodes, state.split(1), strict=True):
            episode.state = row
    return decisions


class Stepper:
    """Asks the actor only about frames whose decision is not in the cache. Actors that share one differ in `name`."""

    def __init__(self, actor: Actor, cache: FrameCache[Decision] | None, name: Hashable = None) -> None:
        self._actor, self._name = actor, name
        self._cache = cache if actor.runner.policy.stateless else None
        self._largest_batch: int | None = None  # set once memory has run out

    def step(self, episodes: Sequence[Episode]) -> None:
        make(self.choose(episodes))

    def choose(self, episodes: Sequence[Episode], most_cached_steps: int = 1) -> list[Move]:
        """Each episode runs on while its frames are cached. One that meets a new frame gets a move to make."""
        if self._cache is None:
            return announce(episodes, self._decide(episodes))
        at_new_frames = self._run_on_cached_frames(self._cache, episodes, most_cached_steps)
        groups = self._group_equal_frames(at_new_frames)
        decisions = self._decide([group[0] for group in groups])
        moves = []
        for group, decision in zip(groups, decisions, strict=True):
            if decision.reusable:
                self._cache.put(at_new_frames[group[0]], decision)
            moves += announce(group, [decision] * len(group))
        return moves

    def _run_on_cached_frames(
        self, cache: FrameCache[Decision], episodes: Sequence[Episode], most_steps: int
    ) -> dict[Episode, Hashable]:
        """Gives those that stop at a new frame, each with that frame's key."""
        stopped: dict[Episode, Hashable] = {}
        for _ in range(most_steps):
            running, decisions = [], []
            for episode in episodes:
                key = self._name, episode.frame, episode.eps
                if (decision := cache.get(key)) is None:
                    stopped[episode] = key
                else:
                    running.append(episode)
                    decisions.append(decision)
            make(announce(running, decisions))
            if not (episodes := [episode for episode in running if not episode.ended]):
                break
        return stopped

    def _group_equal_frames(self, keys: dict[Episode, Hashable]) -> list[list[Episode]]:
        groups: dict[Hashable, list[Episode]] = {}
        for episode, key in keys.items():
            groups.setdefault(key if self._actor.repeatable else episode, []).append(episode)
        return list(groups.values())

    def _decide(self, episodes: Sequence[Episode]) -> list[Decision]:
        """In smaller batches whenever the GPU's memory runs out. No decision depends on its batch."""
        decisions: list[Decision] = []
        while batch := episodes[len(decisions) :][: self._largest_batch]:
            try:
                decisions += decide_together(self._actor, batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise RunError("The GPU has too little memory for one episode. Try --device cpu.") from None
            self._largest_batch = len(batch) // 2
            self._actor.runner.free_memory()  # only now, since the exception held the batch's tensors
        return decisions
