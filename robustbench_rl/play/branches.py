"""An episode in which several futures can be tried before one is kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from robustbench_rl.envs.base import Env, Observation, Step
from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.base import Action, ActionSpace

Branch = tuple[Action, ...]  # actions since the last `keep`


class Branching(Env):
    """A game that can go back. It uses snapshots if the game has them, and otherwise replays it from its seed."""

    def __init__(self, env: Env) -> None:
        super().__init__(env.spec)
        self._env = env

    @property
    def action_space(self) -> ActionSpace:
        return self._env.action_space

    def reset(self, seed: int) -> Observation:
        obs = self._env.reset(seed)
        self._seed, self._kept = seed, list[Action]()
        self._tried: dict[Branch, tuple[Step, Any]] = {(): self._with_snapshot(Step(obs, 0.0, False))}
        self._branch: Branch = ()
        self._real: Branch | None = ()  # where the game itself stands; None if on no branch that is left
        self._other_draws: int | None = None
        return obs

    def use_draws(self, seed: int | None) -> None:
        """Go back to the last `keep`. From there the game draws from this seed, or with None its own draws again."""
        self._branch = ()
        if not self._env.may_draw:
            return
        unspoilt = self._real == () and self._other_draws is None
        self._tried, self._other_draws, self._real = {(): self._tried[()]}, seed, () if unspoilt else None
        if unspoilt:
            self._redraw()

    def _redraw(self) -> None:
        if self._other_draws is not None:
            self._env.redraw(self._other_draws)

    def step_async(self, action: Action) -> None:
        if (*self._branch, action) not in self._tried:
            self._bring_game_to(self._branch)
            self._env.step_async(action)

    def step(self, action: Action) -> Step:
        before, self._branch = self._branch, (*self._branch, action)
        if self._branch not in self._tried:
            self._bring_game_to(before)
            self._tried[self._branch], self._real = self._with_snapshot(self._env.step(action)), self._branch
        return self._tried[self._branch][0]

    def draws_so_far(self) -> object:
        if self._env.may_draw:
            self._bring_game_to(self._branch)
        return self._env.draws_so_far()

    def go_back_to(self, actions: Sequence[Action]) -> None:
        """Return to the state after these actions, counted from the start of the episode."""
        kept = len(self._kept)
        if list(actions[:kept]) != self._kept:
            raise UsageError("An attack cannot go back to a trajectory that it has left behind.")
        self._branch = tuple(actions[kept:])

    def keep(self) -> None:
        """Forget every branch that does not go on from here."""
        branch, cut = self._branch, len(self._branch)
        self._kept += branch
        self._tried = {key[cut:]: value for key, value in self._tried.items() if key[:cut] == branch}
        self._real = self._real[cut:] if self._real is not None and self._real[:cut] == branch else None
        self._branch = ()

    def borrow_game(self) -> Env:
        """The game itself, for any use until the next step here."""
        self._real = None
        return self._env

    def _with_snapshot(self, step: Step) -> tuple[Step, Any]:
        return step, self._env.snapshot() if self._env.has_snapshots else None

    def _bring_game_to(self, branch: Branch) -> None:
        if self._real == branch:
            return
        (expected, snapshot), self._real = self._tried[branch], branch
        if self._env.has_snapshots:
            self._env.restore(snapshot)
            if not branch:  # later snapshots hold the other draws already
                self._redraw()
            return
        obs = self._env.reset(self._seed)
        for action in self._kept:
            obs = self._env.step(action).obs
        self._redraw()
        for action in branch:
            obs = self._env.step(action).obs
        if not np.array_equal(obs, expected.obs):
            raise UsageError(
                f"{self.spec.id} plays differently from the same seed and actions, so an attack cannot look "
                "ahead in it. Make it draw only from the generator that reset(seed=...) seeds."
            )
