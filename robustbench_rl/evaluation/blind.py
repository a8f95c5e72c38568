"""The blind baseline: what a player scores without looking at the game."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat

import numpy as np

from robustbench_rl import seeds
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.play.episodes import Episode, step_together
from robustbench_rl.play.jobs import GAME_STEP_COST
from robustbench_rl.spaces.base import Action

_TRIAL_STEPS = 5000  # shared among the players, each of which finishes at least one episode
_RANDOM_PLAYER_STEPS = 8000  # roughly


@dataclass(frozen=True)
class BlindPlay:
    """A job that plays one blind baseline."""

    env: EnvSpec
    seeds: range
    max_steps: int

    def __call__(self) -> Iterator[dict[str, Sequence[float]]]:
        """Two columns of the clean rows. A random player on the first few seeds gives returns a zero."""
        compared = self.seeds[: max(_RANDOM_PLAYER_STEPS // describe(self.env).typical_steps, 4)]
        with _BlindPlayer(self.env, self.max_steps) as player:
            best = player.best_returns(self.seeds)
            yield {"blind_return": best, "random_return": player.returns(None, compared)}

    @property
    def cost(self) -> float:
        """As a `Job` has it."""
        best_player_steps = len(self.seeds) * min(describe(self.env).typical_steps, self.max_steps)
        return (best_player_steps + _TRIAL_STEPS) * GAME_STEP_COST


@lru_cache(maxsize=16)
def blind_returns(spec: EnvSpec, chosen: tuple[int, ...], max_steps: int) -> tuple[float, ...]:
    with _BlindPlayer(spec, max_steps) as player:
        return tuple(player.best_returns(chosen))


class _BlindPlayer(ExitStack):
    """Holds one action for a whole episode, or with the action None plays at random."""

    def __init__(self, spec: EnvSpec, max_steps: int) -> None:
        super().__init__()
        self._spec, self._max_steps, self._envs, self._space = spec, max_steps, list[Env](), describe(spec).action_space
        self._totals, self._steps = dict[tuple[Action | None, int], float](), 0

    def best_returns(self, chosen: Sequence[int]) -> list[float]:
        """The returns of the best way to play. Where episodes are long, it is chosen on the first few seeds."""
        actions, tried = [None, *self._space.constants()], 0
        while tried < len(chosen) and self._steps <= _TRIAL_STEPS:
            self._play([(action, chosen[tried]) for action in actions])
            tried += 1
        return self.returns(max(actions, key=lambda action: sum(self.returns(action, chosen[:tried]))), chosen)

    def returns(self, action: Action | None, chosen: Sequence[int]) -> list[float]:
        self._play([(action, seed) for seed in chosen if (action, seed) not in self._totals])
        return [self._totals[action, seed] for seed in chosen]

    def _play(self, games: Sequence[tuple[Action | None, int]]) -> None:
        size = describe(self._spec).side_by_side
        while len(self._envs) < min(size, len(games)):
            self._envs.append(self.enter_context(closing(make_env(self._spec))))
            self._envs[-1].disable_rendering()
        for first in range(0, len(games), size):
            some = games[first : first + size]
            players = {
                Episode(env, [seed], env.reset(seed), self._max_steps): self._actions(action, seed)
                for env, (action, seed) in zip(self._envs, some, strict=False)
            }
            while live := [episode for episode in players if not episode.ended]:
                step_together(live, [next(players[episode]) for episode in live])
            self._totals |= {game: episode.total for game, episode in zip(some, players, strict=True)}
            self._steps += sum(episode.length for episode in players)

    def _actions(self, action: Action | None, seed: int) -> Iterator[Action]:
        if action is not None:
            return repeat(action)
        return map(self._space.random, repeat(np.random.default_rng(seeds.derive(seed, "random player"))))
