"""Any Gymnasium environment with discrete or box actions."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.envs import robots
from robustbench_rl.envs.base import Env, EnvSpec, Observation, Repeats, Step
from robustbench_rl.envs.encoding import NEVER_VARIED, Encoding, RawForm
from robustbench_rl.envs.gym_frames import Frames
from robustbench_rl.envs.gym_games import SeededGame, nearest_allowed, step_games
from robustbench_rl.envs.gym_sources import find_source, has_snapshots
from robustbench_rl.errors import UnboundedError, UsageError
from robustbench_rl.spaces.base import Action, ActionSpace
from robustbench_rl.spaces.box import Box
from robustbench_rl.spaces.discrete import Discrete

# CartPole leaves its velocities unbounded; these limits hold what it reaches before it falls.
_CARTPOLE_LIMITS = (2.4, 4.0, 0.21, 4.0)
_UNBOUNDED = 1e30  # some spaces write "no bound" as the largest float32


class Gym(Env):
    """Images are put channels first, and anything else is flattened. An image is uint8, unless `channels` is given."""

    may_draw = True  # a few steps of trial could miss a draw that comes late
    side_by_side = 32

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec.model_copy(update={"source": (source := spec.source or find_source(spec.id))}))
        self._game = SeededGame(spec.id, source, contact_forces=spec.contact_forces is None)
        env = self._game.env
        if source.reshaped_by and spec.score is None:
            raise UsageError(
                f"The wrappers of {spec.id} ({source.reshaped_by}) give other rewards than the game beneath them. "
                "If that is shaping, pass --score game. If they define the task, pass --score wrapped."
            )
        self._their_actions, self._first_action = env.action_space, int(np.min(getattr(env.action_space, "start", 0)))
        self._action_space, self.actions = _action_space(spec, env.action_space)
        if env.spec and env.spec.max_episode_steps:
            self.time_limit = self.typical_steps = env.spec.max_episode_steps
        self._frames = (
            Frames(spec, env.observation_space, self.time_limit) if spec.frames or spec.time_feature else None
        )
        self.space = self._frames.space if self._frames else env.observation_space
        could_be_image = isinstance(self.space, spaces.Box) and len(self.space.shape) in (2, 3)
        if spec.channels and not could_be_image:
            raise UsageError(f"--channels is for images, and {spec.id} observes {self.space}. Leave it out.")
        self._is_image = could_be_image and (self.space.dtype == np.uint8 or spec.channels is not None)
        self.raw, self.encoding = self._as_image() if self._is_image else self._as_vector()
        self._encode = self.encoding.encoder()
        self._in_bytes = self._is_image and self.space.dtype == np.uint8 and self.encoding == Env.encoding
        self.obs_shape = self._convert(self.space.sample()).shape if self._is_image else (spaces.flatdim(self.space),)
        self._is_plain_vector = type(self.space) is spaces.Box and not (self._is_image or self._frames or spec.masks)
        self.has_physics = robots.simulation_of(env.unwrapped) is not None
        if self._frames and not spec.masks and self._frames.stacks_whole(self._is_image, self.raw.channels_last):
            self.stacked = spec.frames or 1
        if spec.masks:
            if self._is_image or not self._action_space.choices:
                raise UsageError(
                    f"Action masks need discrete actions and vector observations, and {spec.id} lacks them."
                )
            self.obs_shape = (self.obs_shape[0] + self.actions,)

    @property
    def action_space(self) -> ActionSpace:
        return self._action_space

    def _as_image(self) -> tuple[RawForm, Encoding]:
        shape, spec = self.space.shape or (), self.spec
        last = len(shape) == 2 or (spec.channels == "last" if spec.channels else shape[2] <= shape[0])
        if spec.channels is None:
            return RawForm(shape, last), Env.encoding
        low, high = self._unit_range(*self._bounds())
        raw = RawForm(shape, last, (min(low),), (max(high),))
        if (raw.low, raw.high) != ((0,), (255,)):
            self.spec = spec.model_copy(update={"low": raw.low, "high": raw.high})
        return raw, Encoding.to_unit(raw.low, raw.high)

    def _as_vector(self) -> tuple[RawForm, Encoding]:
        spec, (low, high) = self.spec, self._bounds()
        raw = RawForm(self.space.shape if isinstance(self.space, spaces.Box) else (len(low),), False, low, high)
        if spec.normaliser and len(low) not in (size := len(spec.normaliser.mean), size * (spec.frames or 1)):
            raise UsageError(f"The normaliser has {len(spec.normaliser.mean)} values, but {spec.id} has {len(low)}.")
        normalised = spec.normaliser.repeated_to(len(low)).encoding if spec.normaliser else Encoding()
        if spec.eps_unit == "std":
            return raw, normalised
        if spec.eps_unit == "shared":
            deviations = (*(spec.eps_scale or ()), *[NEVER_VARIED] * bool(spec.time_feature)) * (spec.frames or 1)
            if len(deviations) != len(low):
                raise UsageError(f"The shared deviations do not fit {spec.id}, which observes {len(low)} values.")
            return raw, normalised.measured_in(deviations)
        if spec.eps_unit == "raw":
            return raw, Encoding()
        low, high = self._unit_range(low, high)
        self.spec = spec.model_copy(update={"low": low, "high": high})
        # A policy that reads the game's own values must get them, even beyond the range that eps is measured by.
        return raw, Encoding.to_unit(low, high).unclipped() if spec.inputs == "raw" else Encoding.to_unit(low, high)

    def _bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return _flat_bounds(self.space)

    def unit_encoding(self) -> Encoding:
        return self.encoding if self._is_image else Encoding.to_unit(*self._unit_range(*self._bounds()))

    def _unit_range(self, low: Any, high: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The values that map to 0 and to 1."""
        name, size = self.spec.id, len(low)
        game = self._game.env.unwrapped
        if self.spec.low is not None and self.spec.high is not None:
            low, high = self.spec.low, self.spec.high
        elif type(game).__name__ == "CartPoleEnv" and self._game.env.observation_space == game.observation_space:
            time_left = [(0.0, 1.0)] if self.spec.time_feature else []
            low, high = np.transpose(([(-end, end) for end in _CARTPOLE_LIMITS] + time_left) * (self.spec.frames or 1))
        if not {len(low), len(high)} <= {1, size}:
            raise UsageError(f"{name} observes {size} values. Give one limit, or one for each.")
        low, high = (np.broadcast_to(np.asarray(limit, np.float64), size) for limit in (low, high))
        if not (np.abs([low, high]) < _UNBOUNDED).all():
            raise UnboundedError(
                f"{name} has unbounded observations, which cannot be mapped to [0, 1]. Give --obs-low and --obs-high. "
                "Or, for a policy that takes the game's own values: --inputs raw --eps-unit raw"
            )
        if (low > high).any():
            raise UsageError("--obs-low is above --obs-high. Swap them.")
        return tuple(low.tolist()), tuple(np.where(high > low, high, low + 1).tolist())

    def _convert(self, obs: Any) -> Observation:
        if self._is_image:
            values = np.atleast_3d(obs).transpose(2, 0, 1) if self.raw.channels_last else np.asarray(obs)
            if self._in_bytes:
                return np.array(values, np.uint8, order="C")
        else:
            is_box = type(self.space) is spaces.Box  # a robot takes millions of steps, and `flatten` is slow
            values = (
                np.asarray(obs, self.space.dtype).ravel() if is_box else np.asarray(spaces.flatten(self.space, obs))
            )
        return self._encoded(values)

    def _encoded(self, values: NDArray[Any]) -> NDArray[np.float32]:
        if np.isnan(encoded := self._encode(values).astype(np.float32, order="C")).any():
            raise UsageError(f"{self.spec.id} gave an observation with NaN, so no episode in play was scored.")
        return encoded

    def reset(self, seed: int) -> Observation:
        obs = self._game.reset(seeds.in_31_bits(seed))
        return self._observed(self._frames.first(obs) if self._frames else obs)

    def step(self, action: Action) -> Step:
        if self.spec.masks:
            action = nearest_allowed(action, self.allowed)
        obs, reward, terminated, truncated = self._game.step(self._in_their_form([action])[0])
        seen = self._observed(self._frames.next(obs) if self._frames else obs)
        return Step(seen, self._game.wrapped_reward if self.spec.score == "wrapped" else reward, terminated, truncated)

    @staticmethod
    def step_all(envs: Sequence["Gym"], actions: Sequence[Action]) -> list[Step]:
        if not (first := envs[0])._is_plain_vector:
            return Env.step_all(envs, actions)
        games = [env._game for env in envs]
        obs, rewards, terminated, truncated = step_games(games, first._in_their_form(actions))
        if first.spec.score == "wrapped":
            rewards = [game.wrapped_reward for game in games]
        seen = first._encoded(np.asarray(obs, first.space.dtype).reshape(len(envs), -1))
        return list(map(Step._make, zip(seen, rewards, terminated, truncated, repeat(False))))

    def _observed(self, obs: Any) -> Observation:
        self.raw_obs = obs  # in the game's own form, for a check against another library
        if not self.spec.masks:
            return self._convert(obs)
        self.allowed = self._game.allowed_actions()
        if len(self.allowed) != self.actions:
            raise UsageError(f"{self.spec.id} has {self.actions} actions, but a mask of {len(self.allowed)}.")
        return np.concatenate([self._convert(obs), self.allowed], dtype=np.float32)

    def random_action(self, rng: np.random.Generator) -> Action:
        action = super().random_action(rng)
        return nearest_allowed(action, self._game.allowed_actions()) if self._game.source.has_masks else action

    def reward_to_learn_from(self, reward: float) -> float:
        return self._game.wrapped_reward

    def change_physics(self, mass: float, friction: float) -> None:
        self._game.change_physics(mass, friction)

    def redraw(self, seed: int) -> None:
        self._game.redraw(seed)

    def draws_so_far(self) -> object:
        return object() if self._game.source.repeats == Repeats.NEVER else self._game.draws_so_far()

    @property
    def has_snapshots(self) -> bool:
        return has_snapshots(self.spec.id, self._game.source)

    def snapshot(self) -> Any:
        if not self.has_snapshots:
            return super().snapshot()
        return self._game.snapshot(), self._frames and self._frames.snapshot()

    def restore(self, snapshot: Any) -> None:
        self._game.restore(snapshot[0])
        if self._frames:
            self._frames.restore(snapshot[1])
        if self.spec.masks:
            self.allowed = self._game.allowed_actions()

    def _in_their_form(self, actions: Sequence[Action]) -> Any:
        space: Any = self._their_actions
        if isinstance(space, spaces.Discrete):
            return [self._first_action + action for action in actions]
        if not np.isfinite(vectors := np.array(actions, space.dtype)).all():
            raise UsageError(f"{self.spec.id} got an action of NaN or infinity, so no episode in play was scored.")
        return vectors.reshape(len(actions), *space.shape)

    def outline(self) -> list[tuple[float, float, float, float, float]]:
        return robots.outline(self._game.env.unwrapped)

    def close(self) -> None:
        self._game.close()


def _action_space(spec: EnvSpec, theirs: spaces.Space[Any]) -> tuple[ActionSpace, int]:
    """Our action space for Gymnasium's, and the number of scores that a policy gives in it."""
    if isinstance(theirs, spaces.Discrete):
        return Discrete(int(theirs.n)), int(theirs.n)
    if isinstance(theirs, spaces.Box) and theirs.dtype is not None and theirs.dtype.kind == "f":
        return Box(*_flat_bounds(theirs), clips=not spec.unclipped_actions), spaces.flatdim(theirs)
    raise UsageError(f"{spec.id} has the actions {theirs}. Only Discrete ones and a Box of floats are supported.")


def _flat_bounds(space: spaces.Space[Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    flat: Any = space if type(space) is spaces.Box else spaces.flatten_space(space)
    low, high = (np.where(np.abs(end) < _UNBOUNDED, end, np.copysign(np.inf, end)) for end in (flat.low, flat.high))
    return tuple(low.ravel().tolist()), tuple(high.ravel().tolist())
