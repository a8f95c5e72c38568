"""Playing episodes for an EpisodeAttack. It chooses among continuations, but each was really played here."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count, product
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_rl import seeds
from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import Attack, BuiltInAttack
from robustbench_rl.attacks.episode import Copies, EpisodeAttack, Perturb, Simulator, Trajectory
from robustbench_rl.attacks.registry import step_attack
from robustbench_rl.attacks.timing import has_boundaries
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.base import Env
from robustbench_rl.envs.random_play import effects_of
from robustbench_rl.envs.registry import EnvInfo, describe, make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.play.branches import Branching
from robustbench_rl.play.copies import FunctionAttack, GameCopies
from robustbench_rl.play.episodes import Decision, EpisodeResult, InPlay, ScoredEpisode, group_by_start, in_play
from robustbench_rl.play.jobs import Job
from robustbench_rl.play.loop import AttackedActor
from robustbench_rl.play.rollout import (
    REPORT_SECONDS,
    Stepper,
    batch_episodes,
    decide_together,
    finish_moves,
    start_moves,
)
from robustbench_rl.user_code.imports import user_code


class _Tried(NamedTuple):
    """A step of a future that was tried: the choice that would have changed nothing, and the attack's."""

    idle: Tensor
    choice: Tensor


class JobSimulator(Simulator):
    """`clean` is the job's actor, which gets each step attack in turn."""

    def __init__(self, job: Job, attack: EpisodeAttack, clean: AttackedActor) -> None:
        self._job, self._attack, self._name = job, attack, type(attack).__name__
        self._clean, self._threat, self._eps = replace(clean, is_planned=True), clean.threat, job.eps
        self._has_boundaries = has_boundaries(clean.runner.policy, clean.runner.action_space)
        self._cache = FrameCache[Decision]() if job.cache else None
        self._open, self._envs = ExitStack(), list[Env]()
        self._open_spare, self._spare_envs = ExitStack(), list[Env]()
        self._max_steps, self._is_seen_to_draw = job.max_steps, job.is_seen_to_draw or clean.threat.disturbs
        self._current: list[ScoredEpisode] = []
        self._scoring = False
        self.learned, self.attack_seed = job.learned or {}, clean.attack_seed
        self._has_chance = (
            describe(job.model.env).may_draw or not job.model.policy.deterministic or clean.threat.disturbs
        )

    @property
    def _plays_under_other_draws(self) -> bool:
        """Whether continuations are played under other draws than the real episode's."""
        return self._scoring and self._attack.needs_copies and self._has_chance

    def close(self) -> None:
        self._open.close()
        self._open_spare.close()

    def score(self) -> Iterator[EpisodeResult | InPlay]:
        """The job's episodes, as they end."""
        job, self._scoring, reported = self._job, True, time.monotonic()
        share = job.cache and self._attack.deterministic and self._clean.repeatable
        games, size = (
            list(product(job.grid, group_by_start(job.model.env, job.seeds, share))),
            self._attack._episodes_at_once or batch_episodes(job),
        )
        for first in range(0, len(games), size):
            live = self._start(games[first : first + size])
            while live:
                if self._plays_under_other_draws:
                    self._use_draws(self._current, real=False)
                with user_code(f"The attack {self._name}"):
                    chosen = self._attack.advance(tuple(live), self)
                live = self._keep(live, chosen)
                for episode in self._current:
                    if episode.ended:
                        yield from episode.results()
                self._current = [episode for episode in self._current if not episode.ended]
                if time.monotonic() - reported > REPORT_SECONDS:
                    yield in_play(self._current)
                    reported = time.monotonic()

    @property
    def effects(self) -> tuple[int, ...]:
        return effects_of(self._job.model.env)

    def start(self, games: Sequence[int]) -> list[Trajectory]:
        if self._scoring:
            raise UsageError(f"{self._name} may call simulator.start() only in train().")
        reserved, first = seeds.ATTACK_TRAINING, seeds.derive(self.attack_seed) if self.attack_seed else 0
        return self._start([(self._job.eps, [reserved[(first + game) % len(reserved)]]) for game in games])

    def play(self, trajectories: Sequence[Trajectory], attack: Attack | str | None, steps: int) -> list[Trajectory]:
        attack = step_attack(attack) if isinstance(attack, str) else attack
        stepper = self._stepper(attack)
        running = episodes = self._continued(trajectories)
        for _ in range(steps):
            if not (running := [episode for episode in running if not episode.ended]):
                break
            stepper.step(running)
        plan = (copy.copy(attack),) * min(steps, self._job.max_steps) if self._plays_under_other_draws else ()
        return [_after(before, episode, plan) for episode, before in zip(episodes, trajectories, strict=True)]

    def step(self, trajectories: Sequence[Trajectory], perturb: Perturb) -> list[Trajectory]:
        episodes = self._continued(trajectories)
        if any(episode.ended for episode in episodes):
            raise UsageError(f"{self._name} gave simulator.step() a trajectory that has ended.")
        plans: list[tuple[_Tried, ...]] = [()] * len(episodes)

        def noting(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
            true, shown = victim._threat.idle(obs).clone(), perturb(victim, obs, eps, rng)
            if isinstance(shown, Tensor) and shown.shape == true.shape:  # any other answer is refused next
                plans[:] = [(_Tried(*pair),) for pair in zip(true, shown.detach().to(true, copy=True), strict=True)]
            return shown

        self._step(episodes, noting if self._plays_under_other_draws else perturb)
        return list(map(_after, trajectories, episodes, plans))

    def _step(self, episodes: Sequence[ScoredEpisode], perturb: Perturb) -> None:
        actor = replace(
            self._clean, attack=FunctionAttack(self._name, perturb), certifier=None
        )  # so that no row is skipped
        if episodes:
            finish_moves(start_moves(episodes, decide_together(actor, episodes)))

    @property
    def _game(self) -> EnvInfo:
        return describe(self._job.model.env)

    def _copies(self, trajectories: Sequence[Trajectory], count: int) -> Copies:
        while len(self._spare_envs) < len(trajectories) * count:
            self._spare_envs.append(env := self._open_spare.enter_context(closing(make_env(self._job.model.env))))
            env.reset(0)
        return GameCopies(self._continued(trajectories), count, self._spare_envs, self._clean)

    def clean_totals(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        if not self._attack.needs_copies:
            raise self._needs_copies()
        stepper, totals = self._stepper(None), dict[ScoredEpisode, list[float]]()
        for episode in self._continued(trajectories):
            assert isinstance(episode.env, Branching)
            clean = self._new_episode(episode.env.borrow_game(), episode.eps, episode.seeds)
            if self._plays_under_other_draws:
                clean.other_draws = seeds.derive(clean.seeds[0], "clean play", self.attack_seed)
                clean.env.redraw(clean.other_draws)
            totals[clean] = [0.0]
        while running := [episode for episode in totals if not episode.ended]:
            stepper.step(running)
            for episode in running:
                totals[episode].append(episode.total)
        return list(totals.values())

    def _start(self, games: Sequence[tuple[float, list[int]]]) -> list[Trajectory]:
        if len(games) > len(self._envs):
            self._open.close()
            self._envs = self._open.enter_context(self._job.open_games(len(games)))
            self.has_snapshots = self._envs[0].has_snapshots
        envs = map(Branching, self._envs) if self._attack.needs_copies else self._envs
        self._current = [self._new_episode(env, *game) for game, env in zip(games, envs, strict=False)]
        return [_trajectory(episode, None) for episode in self._current]

    def _new_episode(self, env: Env, eps: float, group: list[int]) -> ScoredEpisode:
        return ScoredEpisode.start(env, group, self._clean.runner, eps, self._job.max_steps)

    def _stepper(self, attack: Attack | None) -> Stepper:
        """A user's attack may have been changed since its last use, so its outcomes are not cached."""
        ours = attack is None or isinstance(attack, BuiltInAttack)
        return Stepper(
            replace(self._clean, attack=attack), self._cache if ours else None, repr(attack) if ours else None
        )

    def _continued(self, trajectories: Sequence[Trajectory]) -> list[ScoredEpisode]:
        """An episode to play on for each, with its game standing where the trajectory ends."""
        episodes: list[ScoredEpisode] = [trajectory._episode for trajectory in trajectories]
        games = set(map(_game_of, episodes))
        if len(games) < len(episodes) or not games <= set(map(_game_of, self._current)):
            raise UsageError(f"{self._name} must give the simulator only episodes in play, each once in a call.")
        for trajectory, episode in zip(trajectories, episodes, strict=True):
            if isinstance(episode.env, Branching):
                episode.env.go_back_to(episode.actions)
            elif trajectory.length != episode.length:
                raise self._needs_copies()
        return [episode.copy() for episode in episodes] if self._attack.needs_copies else episodes

    def _keep(self, before: Sequence[Trajectory], chosen: Sequence[Trajectory]) -> list[Trajectory]:
        """Play the chosen continuations in the real episodes, and return those that have not ended."""
        valid = isinstance(chosen, Sequence) and len(chosen) == len(before) and all(map(_continues, chosen, before))
        if not valid:
            raise UsageError(f"{self._name}.advance must return a longer trajectory for each that it got, in order.")
        self._current = (
            self._really_played(before, chosen) if self._plays_under_other_draws else self._continued(chosen)
        )
        for episode in self._current:
            if isinstance(episode.env, Branching):
                episode.env.keep()
        pairs = zip(self._current, chosen, strict=True)
        return [_trajectory(episode, kept.memory) for episode, kept in pairs if not episode.ended]

    def _use_draws(self, episodes: Sequence[ScoredEpisode], real: bool) -> None:
        """All the futures that are tried from one step share their draws, so that only the attack tells them apart."""
        for episode in episodes:
            assert isinstance(episode.env, Branching)
            episode.other_draws = None if real else episode.draws_to_try(self.attack_seed)
            episode.env.use_draws(episode.other_draws)

    def _really_played(self, before: Sequence[Trajectory], chosen: Sequence[Trajectory]) -> list[ScoredEpisode]:
        """Each episode, after the attacks of its chosen future have been repeated under the real draws."""
        episodes = self._continued(before)
        if any(later._episode.other_draws != now.other_draws for later, now in zip(chosen, episodes, strict=True)):
            raise UsageError("An attack cannot go back to a trajectory that it has left behind.")
        self._use_draws(episodes, real=True)
        for step in count():
            by_attack, tried = defaultdict[int, list[ScoredEpisode]](list), dict[ScoredEpisode, _Tried]()
            attacks: dict[int, Attack | None] = {}
            for episode, future in zip(episodes, chosen, strict=True):
                if step < len(future._plan) and not episode.ended:
                    if isinstance(how := future._plan[step], _Tried):
                        tried[episode] = how
                    else:
                        attacks[id(how)] = how
                        by_attack[id(how)].append(episode)
            if not (by_attack or tried):
                break
            for key, group in by_attack.items():
                self._stepper(attacks[key]).step(group)
            self._step(list(tried), _repeating(list(tried.values())))
        return episodes

    def _needs_copies(self) -> UsageError:
        return UsageError(f"{self._name} goes back in an episode. Set needs_copies = True on it.")


def _trajectory(episode: ScoredEpisode, memory: object) -> Trajectory:
    state = episode.length, episode.total, episode.ended, episode.truncated, episode.regret
    return Trajectory(*state, memory, episode.obs, episode)


def _after(before: Trajectory, episode: ScoredEpisode, plan: tuple[object, ...]) -> Trajectory:
    return replace(_trajectory(episode, before.memory), _plan=before._plan + plan)


def _repeating(tried: Sequence[_Tried]) -> Perturb:
    """Makes the same changes to other observations."""

    def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        true, shown = (torch.stack(part) for part in zip(*tried, strict=True))
        return shown + (victim._threat.idle(obs) - true)

    return perturb


def _game_of(episode: ScoredEpisode) -> object:
    """The same for an episode and its copies, and for nothing else."""
    return episode.env if isinstance(episode.env, Branching) else episode


def _continues(later: object, earlier: Trajectory) -> bool:
    if not isinstance(later, Trajectory):
        return False
    return _game_of(later._episode) is _game_of(earlier._episode) and later.length > earlier.length
