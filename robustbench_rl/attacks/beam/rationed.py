"""The beam search where steps or length are rationed. It is dynamic programming, as far as the copies allow.

A copy survives unless another has done as much harm with less of the ration. While all those fit, nothing is missed.
"""

from collections.abc import Sequence

import numpy as np

from robustbench_rl.attacks.beam.guide import Floats, Guide
from robustbench_rl.attacks.beam.search import SAME_STATE, BeamSearch, Ints
from robustbench_rl.attacks.episode import Copies, Simulator

# Each survivor is left alone, and pushed in three ways. One, or two of different lengths, repeat its last direction.
_BOX_OPTIONS = 4


class RationedSearch(BeamSearch):
    def __init__(
        self,
        copies: Copies,
        guide: Guide,
        rngs: Sequence[np.random.Generator],
        gradient_steps: int | None,
        simulator: Simulator,
    ) -> None:
        super().__init__(copies, guide, rngs, gradient_steps)
        self._effects, self._is_discrete = np.array(simulator.effects), bool(simulator._game.action_space.choices)
        self._targets = np.unique(self._effects, return_index=True)[1]  # an action for each effect
        self._options = len(self._targets) if self._is_discrete else _BOX_OPTIONS
        self._hold = 1 if self._is_discrete else guide.hold
        # A push may use so small a share of the length that is left, that it could go on for twice the episode.
        chooses_length = simulator._threat.limits_length and not simulator._has_boundaries
        self._least_length = (2 * guide.usual_length) ** -0.5 if chooses_length else 1.0

    def _first_generation(self, episode: int) -> None:
        own = episode * self._width + np.arange(self._width)
        self._spread(episode, own, own[:1])

    def _next_generation(self, episode: int, own: Ints, going: Ints, outlook: Floats, features: Floats) -> Ints:
        return self._spread(
            episode, own, going[self._thrifty(outlook[going], self._copies.used[going], features[going])]
        )

    def _spread(self, episode: int, own: Ints, survivors: Ints) -> Ints:
        """The row that each copy goes on from. A survivor's own row is left alone, and its clones are pushed."""
        clones, sources = np.setdiff1d(own, survivors), own.copy()
        sources[clones - own[0]] = parents = np.resize(survivors, len(clones))
        number, rng = np.arange(len(clones)) // len(survivors), self._rngs[episode]
        if self._is_discrete:
            self._maps[own] = 0
            self._maps[clones, self._other_actions(parents, number), 0] = 1
        else:
            self._maps[clones] = self._maps[parents]
            as_before = (number < (1 if self._least_length == 1 else 2)) & bool(self._history)
            self._propose(episode, clones[~as_before] - own[0], guided=0)
        self._lengths[clones] = self._least_length ** rng.random((len(clones), 1))
        self._lengths[survivors], self._trust[own] = 0, 0
        return sources

    def _other_actions(self, parents: Ints, number: Ints) -> Ints:
        """For the clones of one parent, actions with each effect but that of the agent's own."""
        own_effect = self._effects[self._copies.scores[parents].argmax(1).cpu().numpy()]
        first = np.searchsorted(self._effects[self._targets], own_effect) + 1
        return self._targets[(first + number % max(len(self._targets) - 1, 1)) % len(self._targets)]

    def _thrifty(self, outlook: Floats, used: Floats, features: Floats) -> Ints:
        """Those that did most harm for what they used, those that strayed farthest for it, and then the most unlike."""
        count, squares = max(self._width // self._options, 1), np.square(features).sum(1)
        apart = squares[:, None] + squares - 2 * features @ features.T
        order = np.lexsort((outlook, used))
        beaten = np.tril((apart[order][:, order] <= SAME_STATE) & (outlook[order] <= outlook[order, None]), -1)
        order = order[~beaten.any(1)]  # in the same state, another has earned no more and used no more
        if len(order) <= count:
            return order
        strange = _thinned(_front(order, used, -self._guide.strangeness(features).round(6)), used, count // 2)
        chosen = np.union1d(strange, _thinned(_front(order, used, outlook), used, count - len(strange) + 1))[
            :count
        ].tolist()
        gap = apart[chosen][:, order].min(0) + SAME_STATE
        gap[np.isin(order, chosen)] = -1
        while len(chosen) < count:
            chosen.append(order[at := gap.argmax()])
            gap = np.minimum(gap, apart[order[at], order] + SAME_STATE)
            gap[at] = -1
        return np.array(chosen)


def _front(rows: Ints, used: Floats, value: Floats) -> Ints:
    """The rows whose value is lower than that of all which used no more, by rising use."""
    rows = rows[np.lexsort((value[rows], used[rows]))]
    return rows[value[rows] < np.minimum.accumulate(np.append(np.inf, value[rows][:-1]))]


def _thinned(front: Ints, used: Floats, count: int) -> Ints:
    """At most so many of a front, as evenly spaced in their use as they can be."""
    if len(front) <= count:
        return front
    wanted = np.linspace(used[front[0]], used[front[-1]], count)
    return front[np.unique(np.searchsorted(used[front], wanted, "right") - 1)]
