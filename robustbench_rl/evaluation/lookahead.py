"""The attack on the return: trying each way to steer the agent, and keeping the one that hurts most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.branching import Branching
from robustbench_rl.envs.helpers import open_envs
from robustbench_rl.evaluation.episodes import Decider, Episode, Game, InPlay, group_by_start
from robustbench_rl.evaluation.rollout import BATCH_EPISODES
from robustbench_rl.evaluation.stepper import Stepper

# Where going back means replaying the game, a stretch lasts at least this share of it, so that the cost stays linear.
_LEAST_SHARE = 1 / 16


@dataclass
class _Attempt:
    env: Branching
    game: Game
    clean_totals: list[float]  # after each step of clean play
    strategies: list[int] = field(default_factory=list)  # one for each step so far


class Planner:
    """Every action comes from a decider, so the result is a game that the agent really plays under attack."""

    def __init__(self, strategies: Sequence[Decider], horizon: int, max_steps: int, cache: bool) -> None:
        """The last strategy must be clean play."""
        self._runner, self._horizon = strategies[0].runner, horizon
        self._share_starts = cache and all(decider.repeatable for decider in strategies)
        self._steppers = [Stepper(decider, max_steps, cache, 1 / len(strategies)) for decider in strategies]

    def play(
        self, spec: EnvSpec, grid: Sequence[float], seeds: Sequence[int], helpers: int = 0
    ) -> Iterator[Episode | InPlay]:
        groups = list(product(grid, group_by_start(spec, seeds, self._share_starts)))
        size = BATCH_EPISODES[self._runner.device.type]
        with open_envs(spec, min(size, len(groups)), helpers) as envs:
            for first in range(0, len(groups), size):
                batch = groups[first : first + size]
                yield from self._play_together(envs[: len(batch)], batch)

    def _play_together(self, envs: list[Env], groups: list[tuple[float, list[int]]]) -> Iterator[Episode | InPlay]:
        def start(env: Env, eps: float, group: list[int]) -> Game:
            return Game(env, group, env.reset(group[0]), self._runner.initial_state(1), eps)

        clean = [(start(env, *group), [0.0]) for env, group in zip(envs, groups, strict=True)]
        while playing := [(game, totals) for game, totals in clean if not game.result]:
            self._steppers[-1].advance([game for game, _ in playing])
            for game, totals in playing:
                totals.append(game.total)
        live = [
            _Attempt(tree, start(tree, game.eps, game.seeds), totals)
            for game, totals in clean
            for tree in [Branching(game.env)]
        ]
        while live:
            self._play_a_stretch(live)
            for attempt in live:
                if result := attempt.game.result:
                    strategies = tuple(attempt.strategies)
                    yield from (replace(result, seed=seed, strategies=strategies) for seed in attempt.game.seeds)
            live = [attempt for attempt in live if not attempt.game.result]
            yield InPlay([len(attempt.game.actions) for attempt in live for _ in attempt.game.seeds])

    def _play_a_stretch(self, live: list[_Attempt]) -> None:
        played = len(live[0].game.actions)
        length = max(self._horizon, int(played * _LEAST_SHARE)) if live[0].env.replays else self._horizon
        options: list[list[tuple[tuple[float, ...], int, Game]]] = [[] for _ in live]
        for strategy, stepper in enumerate(self._steppers):
            for attempt in live:
                attempt.env.rewind()
            steered = _go_on([attempt.game for attempt in live], stepper, length)
            left_alone = _go_on(steered, self._steppers[-1], self._horizon)
            for found, attempt, game, later in zip(options, live, steered, left_alone, strict=True):
                found.append((self._outlook(later, attempt.clean_totals), strategy, game))
        for attempt, found in zip(live, options, strict=True):
            _, strategy, attempt.game = min(found)
            attempt.env.keep(path := tuple(attempt.game.actions[played:]))
            attempt.strategies += [strategy] * len(path)

    def _outlook(self, game: Game, clean_totals: list[float]) -> tuple[float, ...]:
        """Lower is worse for the agent. A game that goes on is credited with what clean play still earns by then."""
        to_come = 0.0 if game.result else clean_totals[-1] - clean_totals[min(len(game.actions), len(clean_totals) - 1)]
        return game.total + to_come, game.total, not game.result, -game.regret


def _go_on(games: list[Game], stepper: Stepper, steps: int) -> list[Game]:
    """Copies of the games, some steps later."""
    games = [replace(game, actions=list(game.actions)) for game in games]
    for _ in range(steps):
        stepper.advance([game for game in games if not game.result])
    return games
