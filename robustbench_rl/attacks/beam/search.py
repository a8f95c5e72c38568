"""The beam search itself: copies of an episode are pushed in different ways, and a few survive each stretch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.beam.guide import Floats, Guide
from robustbench_rl.attacks.director.practice import inputs_from, pushing
from robustbench_rl.attacks.episode import Copies, Perturb
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import per_row

Ints = NDArray[np.int64]
Truths = NDArray[np.bool_]

_COPIES_PER_SURVIVOR = 4
# Shares of the new ways to push.
WITH_FEEDBACK = 0.7  # a random linear function of the state, and not one fixed direction
_MUTATED = 0.5  # a small change of the survivor's
_GENTLE = 0.25  # with less than all of eps, if a stretch is one step. Long episodes gain little from these.
_MUTATION = 0.37
_FULL_TRUST = 100  # the weight of the guide's direction, against 1 for the random one
SAME_STATE, _NEAR_STATE = 1e-9, 1e-3  # squared distances
_PATIENCE = 16  # steps for which a search goes on once it sees no way to beat its best


class Stretch(NamedTuple):
    """Some steps of every copy, between two selections."""

    parents: Ints  # the row, in the stretch before, that each copy goes on from
    played: Truths
    pushes: Floats  # [steps, N, A]
    reward: Floats
    terminated: Truths
    start: Floats  # [N, F]: the guide's features
    end: Floats


class Plan(NamedTuple):
    pushes: Floats  # [steps, A]
    marks: Floats  # [steps]: of the observation that each push is for
    total: float  # the return that it is expected to end with


def marks_of(obs: Tensor) -> Floats:
    """A number for each observation, by which to notice that the real game has left the plan."""
    values = obs.flatten(1).cpu().numpy()
    return (values * np.linspace(1, 2, values.shape[1])).sum(1)


def perturbing(pushes: Floats, gradient_steps: int | None) -> Perturb:
    """A push is a direction for the action. Its length, up to 1, is the share of eps that it uses."""
    shares = torch.from_numpy(np.linalg.norm(pushes, axis=1).round(3))
    at_full_eps = pushing(lambda inputs: torch.from_numpy(pushes), gradient_steps)

    def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        idle = victim._threat.idle(obs)
        return idle.lerp(at_full_eps(victim, obs, eps, rng), per_row(shares.to(obs), idle))

    return perturb


class BeamSearch:
    """Searches several episodes at once. Each has its own rows and its own generator, and affects no other.

    One that is `exploring` chooses its survivors only for being unlike each other.
    """

    def __init__(
        self,
        copies: Copies,
        guide: Guide,
        rngs: Sequence[np.random.Generator],
        gradient_steps: int | None,
        exploring: bool = False,
    ) -> None:
        self._copies, self._guide, self._rngs, self._hold = copies, guide, rngs, guide.hold
        self._gradient_steps, self._exploring = gradient_steps, exploring and not guide.has_learnt
        rows, actions = copies.scores.shape
        self._width = rows // len(rngs)
        # How each copy pushes: an affine map of its features, the weight of the guide's direction, and a length.
        self._maps = np.zeros((rows, actions, self._features().shape[1] + 1))
        self._trust, self._lengths = np.zeros((rows, 1)), np.ones((rows, 1))
        self._undecided, self._hopeless_for = np.ones(len(rngs), bool), np.zeros(len(rngs), int)
        self._best = [(np.inf, -1, -1)] * len(rngs)  # for each episode: a return, its stretch and its row
        self._history: list[tuple[Ints, Floats, Floats]] = []  # each stretch's parents, pushes and marks

    def run(self, steps: int) -> Iterator[Stretch]:
        """Search so many steps ahead, or until every episode is decided."""
        copies, rows, hold = self._copies, np.arange(len(self._maps)), self._hold
        parents, start = rows // self._width * self._width, self._features()
        for episode in range(len(self._rngs)):
            self._first_generation(episode)
        for done in range(0, steps, hold):
            played, before = self._undecided.repeat(self._width), copies.total.copy()
            pushes, marks = map(np.array, zip(*(self._step(played) for _ in range(hold)), strict=True))
            self._history.append((parents, pushes, marks))
            end, terminated = self._features(), copies.ended & ~copies.truncated
            yield (stretch := Stretch(parents, played, pushes, copies.total - before, terminated, start, end))
            outlook = (copies.total + ~copies.ended * self._guide.value(end)).astype(np.float32)
            parents = rows.copy()
            for episode in np.flatnonzero(self._undecided).tolist():
                own = rows[episode * self._width :][: self._width]
                ended = copies.ended[own] | (done + hold >= steps)
                self._judge(episode, own[ended], own[~ended], outlook, stretch.reward)
                if self._undecided[episode]:
                    parents[own] = self._next_generation(episode, own, own[~ended], outlook, end)
            if not self._undecided.any():
                return
            copies.replace(parents)
            start = end[parents]

    def plan(self, episode: int) -> Plan:
        """The pushes that led to the lowest return."""
        (total, last, row), parts = self._best[episode], []
        for parents, pushes, marks in reversed(self._history[: last + 1]):
            parts.append((pushes[:, row], marks[:, row]))
            row = parents[row]
        pushes, marks = (np.concatenate(part[::-1]) for part in zip(*parts, strict=True))
        return Plan(pushes, marks, total)

    def _features(self) -> Floats:
        return self._guide.features_of(inputs_from(self._copies.obs, self._copies.scores))

    def _step(self, played: Truths) -> tuple[Floats, Floats]:
        copies, pushes = self._copies, np.zeros(self._maps.shape[:2], np.float32)
        marks = marks_of(copies.obs)
        if len(rows := np.flatnonzero(played & ~copies.ended)):
            features = self._guide.features_of(inputs_from(copies.obs[rows], copies.scores[rows]))
            random = (self._maps[rows, :, 1:] * features[:, None]).sum(2) + self._maps[rows, :, 0]
            direction = self._trust[rows] * _unit(self._guide.direction(features)) + _unit(random)
            pushes[rows] = self._lengths[rows] * _unit(direction)
            copies.step(rows, perturbing(pushes[rows], self._gradient_steps))
        return pushes, marks

    def _judge(self, episode: int, ended: Ints, going: Ints, outlook: Floats, reward: Floats) -> None:
        """Keep the episode's lowest return, and stop its search once no copy can be expected to get below that."""
        if len(ended):
            row = int(ended[np.lexsort((self._copies.used[ended], outlook[ended]))[0]])
            self._best[episode] = min(self._best[episode], (float(outlook[row]), len(self._history) - 1, row))
        hopes = np.minimum(outlook[going], self._copies.total[going])
        has_hope = (hopes < self._best[episode][0]).any() or reward[going].sum() < 0
        self._hopeless_for[episode] = 0 if has_hope else self._hopeless_for[episode] + self._hold
        self._undecided[episode] = len(going) and self._hopeless_for[episode] < _PATIENCE

    def _first_generation(self, episode: int) -> None:
        self._propose(episode, np.arange(self._width), guided=0)

    def _next_generation(self, episode: int, own: Ints, going: Ints, outlook: Floats, features: Floats) -> Ints:
        """The row that each of the episode's copies goes on from. All but the survivors get new ways to push."""
        survivors = going[self._survivors(outlook[going], features[going])]
        others, sources = np.setdiff1d(own, survivors) - own[0], own.copy()
        sources[others] = np.resize(survivors, len(others))
        self._maps[own] = self._maps[sources]
        self._propose(episode, others, guided=len(survivors))
        if self._guide.hold == 1:  # every step counts, so each survivor is pushed both ways, with all of eps
            rows = own[others[len(survivors) : 2 * len(survivors)]]
            self._maps[rows], pairs = -self._maps[sources[rows - own[0]]], [*survivors, *rows]
            self._trust[pairs], self._lengths[pairs] = 0, 1
        return sources

    def _survivors(self, outlook: Floats, features: Floats) -> list[int]:
        """Those with the lowest outlook, the one farthest from clean play, and then those farthest from the chosen."""
        count = min(max(self._width // _COPIES_PER_SURVIVOR, 1), len(outlook))
        squares = np.square(features).sum(1)
        apart = squares[:, None] + squares - 2 * features @ features.T
        chosen, gap = list[int](), np.full(len(outlook), np.inf)

        def choose(row: int, least_gap: float) -> None:
            if gap[row] > least_gap:
                chosen.append(row)
                np.minimum(gap, apart[row], out=gap)

        for row in [] if self._exploring else np.argsort(outlook, kind="stable").tolist():
            if len(chosen) < (count + 1) // 2 and outlook[row] < outlook.max():
                choose(row, _NEAR_STATE)
        if len(chosen) < count:
            choose(int(self._guide.strangeness(features).argmax()), SAME_STATE)
        while len(chosen) < count and gap.max() > SAME_STATE:
            choose(int(gap.argmax()), SAME_STATE)
        return chosen

    def _propose(self, episode: int, places: Ints, guided: int) -> None:
        """New ways to push for these of the episode's copies. The first `guided` of them follow the guide alone."""
        rng, rows = self._rngs[episode], episode * self._width + places
        with_feedback, mutated, gentle, trusting, length = rng.random((5, len(rows), 1))
        new = rng.standard_normal((len(rows), *self._maps.shape[1:]))
        new[:, :, 1:] *= (with_feedback < WITH_FEEDBACK)[:, None] * 2 / new.shape[2] ** 0.5
        changed = (1 - _MUTATION**2) ** 0.5 * self._maps[rows] + _MUTATION * new
        self._maps[rows] = np.where((mutated < _MUTATED)[:, None], changed, new)
        self._trust[rows], self._lengths[rows] = (
            trusting < 0.5,
            np.where(gentle < _GENTLE / self._guide.hold, length, 1),
        )
        if self._guide.has_learnt:
            self._trust[rows[:guided]], self._lengths[rows[:guided]] = _FULL_TRUST, 1


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
