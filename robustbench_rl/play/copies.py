"""Copies of episodes in games of their own, for attacks that search widely. The real episodes are never touched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.episode import Copies, Perturb
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.base import Env
from robustbench_rl.play.episodes import ScoredEpisode
from robustbench_rl.play.loop import AttackedActor, draws_for
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.ledger import Ledger, TimeStep


class GameCopies(Copies):
    """`envs` have been reset. All the copies of an episode share their draws, so only the attack tells them apart."""

    def __init__(
        self, episodes: Sequence[ScoredEpisode], count: int, envs: Sequence[Env], actor: AttackedActor
    ) -> None:
        self._envs, self._actor, self._runner, self._max_steps = envs, actor, actor.runner, episodes[0].max_steps
        self._fixed: list[tuple[int, float, int]] = []  # for each copy: a seed of its own, eps, and its draws
        for episode in episodes:
            snapshot = episode.env.snapshot()
            draws = episode.draws_to_try(actor.attack_seed)
            for number in range(count):
                envs[len(self._fixed)].restore(snapshot)
                envs[len(self._fixed)].redraw(draws)
                self._fixed.append((episode.seeds[0] * count + number, episode.eps, draws))
        copied = [episode for episode in episodes for _ in range(count)]
        self.obs = to_tensor(np.array([episode.obs for episode in copied]), actor.runner.device)
        self.total = np.array([episode.total for episode in copied])
        self._length = np.array([episode.length for episode in copied])
        self._ledgers = [episode.ledger for episode in copied]
        self.used = np.array(list(map(self._use_in, self._ledgers)), np.float64)
        self.ended, self.truncated = np.zeros((2, len(copied)), bool)
        states = [episode.state for episode in copied if episode.state is not None]
        self._state = torch.cat(states) if states else None
        self.scores = self._runner.scores(self.obs, self._state, actor.places(self._steps(np.arange(len(copied)))))

    def _use_in(self, ledger: Ledger) -> float:
        if not self._actor.is_rationed:
            return 0
        return ledger.spent if self._actor.threat.limits_length else ledger.touched

    def _steps(self, rows: NDArray[np.int64]) -> list[TimeStep]:
        listed = rows.tolist()
        fixed, ledgers = map(self._fixed.__getitem__, listed), map(self._ledgers.__getitem__, listed)
        parts = zip(fixed, self._length[rows].tolist(), ledgers, strict=True)
        return [TimeStep(seed, length, eps, draws, ledger) for (seed, eps, draws), length, ledger in parts]

    @torch.no_grad()
    def step(self, rows: NDArray[np.int64], perturb: Perturb) -> None:
        index, steps = torch.from_numpy(rows).to(self.obs.device), self._steps(rows)
        state, places = None if self._state is None else self._state[index], self._actor.places(steps)
        after = state

        def act(shown: Tensor) -> Tensor:
            nonlocal after
            _, action, after = self._runner.act(shown, state, draws_for(steps, "act", shown.device), places)
            return action

        actor = replace(self._actor, attack=FunctionAttack("beam", perturb), certifier=None)
        turn = actor.take_turn(self.obs[index], state, steps, act, self.scores[index])
        for row, ledger in zip(rows.tolist(), turn.ledgers or (), strict=False):
            self._ledgers[row], self.used[row] = ledger, self._use_in(ledger)
        envs = [self._envs[row] for row in rows.tolist()]
        taken = envs[0].step_all(envs, self._runner.action_space.for_game(turn.action))
        obs, reward, terminated, truncated, _ = map(np.array, zip(*taken, strict=True))
        self.total[rows] += reward
        self._length[rows] += 1
        self.truncated[rows] = ~terminated & (truncated | (self._length[rows] >= self._max_steps))
        self.ended[rows] = terminated | self.truncated[rows]
        self.obs[index] = seen = to_tensor(obs, self.obs.device)
        self.scores[index] = self._runner.scores(seen, after, places)
        if self._state is not None and after is not None:
            self._state[index] = after

    def replace(self, sources: NDArray[np.int64]) -> None:
        moved = np.flatnonzero(sources != np.arange(len(sources)))
        snapshots = {source: self._envs[source].snapshot() for source in set(sources[moved].tolist())}
        for row, source in zip(moved.tolist(), sources[moved].tolist(), strict=True):
            self._envs[row].restore(snapshots[source])
        self.total, self._length, self.used = self.total[sources], self._length[sources], self.used[sources]
        self._ledgers = [self._ledgers[source] for source in sources.tolist()]
        self.ended, self.truncated = self.ended[sources], self.truncated[sources]
        index = torch.from_numpy(sources).to(self.obs.device)
        self.obs, self.scores = self.obs[index], self.scores[index]
        self._state = None if self._state is None else self._state[index]


@dataclass
class FunctionAttack(Attack):
    name: str
    function: Perturb

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return self.function(victim, obs, eps, rng)
