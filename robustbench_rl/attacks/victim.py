"""The agent as an attack sees it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import Places, places_of_rows
from robustbench_rl.accel.cuda_graphs import in_a_graph
from robustbench_rl.accel.early_exit import LONGEST_GRAPH
from robustbench_rl.accel.packed import Chain
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner, nan_if_broken
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.random_play import effects_of
from robustbench_rl.spaces.base import ActionSpace, Loss
from robustbench_rl.spaces.losses import KnownLoss
from robustbench_rl.threats.base import Ball, Searchable
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Linf


@dataclass(frozen=True)
class Victim:
    """What an attack may know and ask about the agent, for one batch of observations.

    Members that start with an underscore are for the attacks of this package, and are not public.
    """

    clean_scores: Tensor
    """[B, A], on the true observations."""
    possible: Tensor
    """[B, A]; False where bounds prove that no perturbation leads to the action."""
    _runner: Runner
    _state: State
    _env: EnvSpec | None = None
    _threat: Searchable = field(default_factory=Linf)
    _attack_seed: int = 0
    _places: Places = None
    _steps: Sequence[TimeStep] = ()  # only under a Choice, which cannot be applied without them
    # Sums that stay on the device and are looked at after the attack, so that a GPU never has to wait.
    _nan_check: list[Tensor] = field(default_factory=list)

    @property
    def _space(self) -> ActionSpace:
        return self._runner.action_space

    @property
    def action(self) -> Tensor:
        """The best-scored action on the true observations: [B], or for box actions [B, A]."""
        return self._space.greedy(self.clean_scores)

    @property
    def effects(self) -> Tensor:
        """[A], a number for each action that is equal for actions which do the same in the game."""
        numbers = effects_of(self._env) if self._env else range(self.clean_scores.shape[1])
        return torch.tensor(numbers, device=self.clean_scores.device)

    def scores(self, obs: Tensor) -> Tensor:
        """The agent's float32 scores [B, A] for these observations."""
        scores = self._exact_scores(self._threat.obs_range.as_shown(obs))
        if in_a_graph():
            self._watch_for_nan(nan_if_broken(scores))
        return scores

    def gradient(self, obs: Tensor, loss: Loss) -> Tensor:
        """The gradient of `loss(scores)`, one value a row, with respect to `obs`.

        This is the fast path: `loss` sees scores that may be in reduced precision and shifted by a
        constant for each row.
        """
        return self.scores_and_gradient(obs, loss)[1]

    def scores_and_gradient(self, obs: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """The scores that `loss` saw, and the gradient that `gradient` gives."""
        point = self._threat.obs_range.as_shown(obs).detach()
        if isinstance(loss, KnownLoss) and (chain := self._chain):
            scores, way_back = chain.run(point)
            gradient = way_back(loss.gradient(scores))
        else:
            search = partial(self._runner.search_scores, state=self._state, places=self._places)
            scores, gradient = scores_and_input_gradient(search, loss, point)
        self._watch_for_nan(gradient)
        return scores, gradient

    def rows(self, index: Tensor) -> "Victim":
        """The victim for some of the rows. Repeat an index to try several candidates at once."""
        state, places, steps = None if self._state is None else self._state[index], self._places, self._steps
        if places is not None or steps:
            listed = torch.arange(len(self.possible), device=self.possible.device)[index].tolist()
            places, steps = places and places_of_rows(places, listed), steps and [steps[row] for row in listed]
        scores, possible = self.clean_scores[index], self.possible[index]
        return replace(self, clean_scores=scores, possible=possible, _state=state, _places=places, _steps=steps)

    @property
    def _is_rationed(self) -> bool:
        return self._threat.is_rationed(self._space.name)

    @torch.no_grad()
    def _scores_under(self, obs: Tensor, choice: Tensor) -> Tensor:
        shown = self._threat.shown(obs, choice, self._steps)
        return self.clean_scores if shown is obs else self.scores(shown)

    def _exact_scores(self, obs: Tensor) -> Tensor:
        return self._runner.scores(obs, self._state, self._places)

    @cached_property
    def _chain(self) -> Chain | None:
        return self._runner.search_chain(len(self.clean_scores), self._state, self._places)

    def _watch_for_nan(self, values: Tensor) -> None:
        self._nan_check.append(values.sum())


Search = Callable[..., Tensor]  # from a victim, a ball and other tensors of as many rows, to a point for each


def raise_if_nan_was_seen(victim: Victim) -> None:
    if victim._nan_check:
        victim._runner.refuse_nan(_saw_nan(victim), "gradients or attacked scores")


def _saw_nan(victim: Victim) -> Tensor:
    return torch.stack(victim._nan_check).sum().isnan()


def run_search(key: Hashable, search: Search, victim: Victim, ball: Ball, *others: Tensor) -> Tensor:
    """`search(victim, ball, *others)`, padded to a fixed batch size only once, and on a GPU as one CUDA graph.

    The search must draw nothing, and in a graph never look at a tensor's values. Equal keys must mean the same search.
    """
    # A graph keeps the search, which must not keep the runner that keeps the graph.
    blank = replace(victim, _runner=weakref.proxy(victim._runner))
    has_state, kind, (*ball_tensors, norm) = victim._state is not None, type(ball), ball
    ball_size = len(ball_tensors)

    def on_fixed_batch(places: Places, clean_scores: Tensor, *tensors: Tensor) -> Tensor:
        state, tensors = (tensors[0], tensors[1:]) if has_state else (None, tensors)
        anything = torch.ones_like(clean_scores, dtype=torch.bool)
        padded = replace(
            blank, clean_scores=clean_scores, possible=anything, _state=state, _places=places, _nan_check=[]
        )
        point = search(padded, kind._make([*tensors[:ball_size], norm]), *tensors[ball_size:])
        return point.masked_fill_(_saw_nan(padded), torch.nan)

    state = [] if victim._state is None else [victim._state]
    name: Any = key, kind, victim._threat.obs_range
    rows = victim.clean_scores, *state, *ball[:-1], *others
    point = victim._runner.search_loop(name, on_fixed_batch, *rows, places=victim._places)
    victim._watch_for_nan(point)
    return point


def run_search_with_exits(
    key: Hashable, steps: int, search: Search, victim: Victim, ball: Ball, *others: Tensor
) -> Tensor:
    """As `run_search`, for a search whose rows stop early through an `EarlyExit`."""
    if victim._runner.uses_graphs and steps <= LONGEST_GRAPH:
        return run_search((key, steps), search, victim, ball, *others)
    return search(victim, ball, *others)


def input_gradient(scores: Callable[[Tensor], Tensor], loss: Loss, obs: Tensor) -> Tensor:
    return scores_and_input_gradient(scores, loss, obs)[1]


def scores_and_input_gradient(scores: Callable[[Tensor], Tensor], loss: Loss, obs: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        obs = obs.detach().requires_grad_()
        found = scores(obs)
        return found.detach(), torch.autograd.grad(loss(found).sum(), obs)[0]
