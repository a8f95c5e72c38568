"""The beam attack: search each episode in copies of the game, and then play the pushes that did the most harm."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.beam.guide import Guide, surveyed
from robustbench_rl.attacks.beam.learning import GuideLearner
from robustbench_rl.attacks.beam.rationed import RationedSearch
from robustbench_rl.attacks.beam.search import BeamSearch, Plan, Stretch, marks_of, perturbing
from robustbench_rl.attacks.choosing import STEERABLE
from robustbench_rl.attacks.director.practice import Practice
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
from robustbench_rl.envs.registry import EnvInfo, can_be_copied
from robustbench_rl.seeds import derive

_WIDTH = 32
_RATIONED = 2  # a factor on it, since copies then also differ in what they have used
_BOX_TRAIN_STEPS = 300_000
_SURVEY_STEPS = 2_000
# Training searches so many games at a time, so far ahead. With short episodes, it ends after so many searches.
_GAMES, _DEPTH, _MOST_SEARCHES = 4, 1_000, 32
# Shares of the training. A guide that comes early keeps the search from ever finding a fall.
_UNGUIDED, _BETWEEN_FITS = 0.43, 0.04
_STEPS_PER_UPDATE = 80
# Under chance a plan is soon stale, so a search looks this far ahead, and two of its stretches are played.
_STEPS_AHEAD, _STRETCHES_PLAYED = 32, 2
_SAME_MARK = 1e-5
_LITTLE_HARM = 0.75  # of what clean play earns by the step limit. An episode left with more is searched again, wider.


@dataclass
class _Progress:
    """An episode's plan, and the step at which it begins."""

    guide: Guide
    meets_chance: bool
    plan: Plan = Plan(np.empty(0), np.empty(0), math.inf)  # noqa: RUF009  (never written to)
    first: int = 0


@dataclass
class Beam(EpisodeAttack):
    width: int = _WIDTH
    train_steps: int | None = None  # by default only with box actions
    steps: int | None = None  # by default as many as the kind of action needs
    deterministic = True
    cost = 100.0
    threats = STEERABLE
    _episodes_at_once = 8

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        return None if can_be_copied(env.spec) else f"It needs copies of the game, and {env.spec.id} cannot be copied."

    def _with_more_effort(self) -> "Beam":
        return replace(self, width=max(2 * self.width, _WIDTH))

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        if trajectories[0].memory is None:
            guide = Guide(simulator.learned)
            for each in trajectories:
                each.memory = _Progress(guide, simulator._is_seen_to_draw)
        marks = marks_of(torch.stack([each.obs for each in trajectories]))
        stale = [each for each, mark in zip(trajectories, marks, strict=True) if _needs_a_plan(each, mark)]
        for meets_chance in (False, True):
            if group := [each for each in stale if each.memory.meets_chance == meets_chance]:
                self._plan(group, simulator, meets_chance)
        pushes = np.array([each.memory.plan.pushes[each.length - each.memory.first] for each in trajectories])
        return simulator.step(trajectories, perturbing(pushes, self.steps))

    def _plan(self, trajectories: Sequence[Trajectory], simulator: Simulator, meets_chance: bool) -> None:
        guide = trajectories[0].memory.guide
        plans = self._plans(trajectories, simulator, _STEPS_AHEAD if meets_chance else simulator._max_steps)
        longest = min(simulator._max_steps, simulator._game.max_steps)
        unharmed = [at for at, plan in enumerate(plans) if plan.total > _LITTLE_HARM * guide.usual_reward * longest]
        if unharmed and guide.has_learnt and not meets_chance:  # a search tends to find a fall or almost nothing
            wider = self._with_more_effort()._plans([trajectories[at] for at in unharmed], simulator, longest)
            for at, plan in zip(unharmed, wider, strict=True):
                plans[at] = min(plans[at], plan, key=attrgetter("total"))
        kept = _STRETCHES_PLAYED * guide.hold if meets_chance else None
        for each, plan in zip(trajectories, plans, strict=True):
            each.memory.plan, each.memory.first = plan._replace(pushes=plan.pushes[:kept]), each.length

    def _plans(self, trajectories: Sequence[Trajectory], simulator: Simulator, steps: int) -> list[Plan]:
        search = self._search(trajectories, simulator, trajectories[0].memory.guide)
        deque(search.run(steps), maxlen=0)
        return [search.plan(at) for at in range(len(trajectories))]

    def _search(
        self, trajectories: Sequence[Trajectory], simulator: Simulator, guide: Guide, exploring: bool = False
    ) -> BeamSearch:
        rngs = [np.random.default_rng(derive(each._seed, each.length, simulator.attack_seed)) for each in trajectories]
        width = self.width * guide.widening
        if _is_rationed(simulator):
            return RationedSearch(
                simulator._copies(trajectories, _RATIONED * width), guide, rngs, self.steps, simulator
            )
        return BeamSearch(simulator._copies(trajectories, width), guide, rngs, self.steps, exploring)

    def train(self, simulator: Simulator) -> Iterator[Mapping[str, Tensor]]:
        """It yields only at its end, since going on would need every tree that it has grown."""
        budget = self.train_steps or (0 if simulator._game.action_space.choices else _BOX_TRAIN_STEPS)
        budget *= not _is_rationed(simulator)  # a guide would not know what is left of the ration
        practice = Practice(simulator, self.steps)
        learned = surveyed(practice, _SURVEY_STEPS)
        guide, trees = Guide(learned), list[list[Stretch]]()
        learner = GuideLearner(guide, len(simulator.effects), simulator.attack_seed)
        steps_at_fit, next_fit = practice.steps, _UNGUIDED
        while practice.steps < budget and len(trees) < _MOST_SEARCHES:
            search = self._search(simulator.start(practice.new_games(_GAMES)), simulator, guide, exploring=True)
            trees.append([])
            for stretch in search.run(_DEPTH):
                trees[-1].append(stretch)
                practice.steps += int(stretch.played.sum()) * guide.hold
                if (done := max(practice.steps / budget, len(trees) / _MOST_SEARCHES)) >= min(next_fit, 1):
                    learner.fit(trees, (practice.steps - steps_at_fit) // _STEPS_PER_UPDATE + 1, done)
                    learned |= learner.networks()
                    guide.take_networks(learned)
                    steps_at_fit, next_fit = practice.steps, done + _BETWEEN_FITS
                if practice.steps >= budget:
                    break
        yield learned


def _needs_a_plan(trajectory: Trajectory, mark: float) -> bool:
    """A game that leaves its plan has drawn at random, and its plans are short from then on."""
    progress: _Progress = trajectory.memory
    if (at := trajectory.length - progress.first) >= len(progress.plan.pushes):
        return True
    if progress.meets_chance or math.isclose(mark, progress.plan.marks[at], rel_tol=_SAME_MARK, abs_tol=_SAME_MARK):
        return False
    progress.meets_chance = True
    return True


def _is_rationed(simulator: Simulator) -> bool:
    return simulator._threat.is_rationed(simulator._game.action_space.name)
