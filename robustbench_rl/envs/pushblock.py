"""PushBlock: push a block into the goal strip along one wall. The only reward is 1, when it gets there.

After the Visual PushBlock task of Unity ML-Agents, with simpler physics and a camera overhead.
"""

import math

import numpy as np

from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.encoding import RawForm

# The arena is a square about the origin, and the goal lies towards +y.
ARENA = 5.0  # half its side
GOAL_LINE = 3.0
AGENT_RADIUS, BLOCK_RADIUS = 0.5, 1.0
STRIDE = 0.5
HEADINGS = 12
# For each action: the moves ahead and to the right, and the turn to the right.
MOVES = ((1, 0, 0), (-1, 0, 0), (0, 0, -1), (0, 0, 1), (0, -1, 0), (0, 1, 0))

SIZE = 64
VIEW = 7.0  # from the agent, in the middle of the picture, to its edge
_RIGHT = ((np.arange(SIZE, dtype=np.float32) + 0.5) / SIZE * 2 - 1) * np.float32(VIEW)
_AHEAD = -_RIGHT[:, None]
_AGENT_PIXELS = np.nonzero(np.hypot(_RIGHT, _AHEAD) <= AGENT_RADIUS)
_FLOOR, _GOAL, _WALL, _BLOCK, _AGENT = range(5)
_COLOURS = (70, 70, 70), (50, 165, 60), (55, 55, 55), (255, 220, 120), (60, 120, 255)
_CHANNEL_TABLES = [bytes(channel).ljust(256, b"\0") for channel in zip(*_COLOURS, strict=True)]


class PushBlock(Env):
    """The picture turns with the agent."""

    actions = len(MOVES)
    action_names = ("forward", "back", "turn left", "turn right", "step left", "step right")
    time_limit = 100
    typical_steps = 60

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        self.extra_inputs = 2 if spec.id.endswith(":extras") else 0
        self.obs_shape = (3 + self.extra_inputs, SIZE, SIZE)
        self.raw = RawForm((SIZE, SIZE, self.obs_shape[0]), channels_last=True)

    def reset(self, seed: int) -> Observation:
        rng = np.random.default_rng(seed)
        self._block = self._agent = complex(rng.uniform(-2.5, 2.5), rng.uniform(-2, 1))
        while abs(self._agent - self._block) < AGENT_RADIUS + BLOCK_RADIUS + STRIDE:
            self._agent = complex(rng.uniform(-4, 4), rng.uniform(-4.5, 1))
        self._heading = int(rng.integers(HEADINGS))
        return self._draw()

    def step(self, action: int) -> Step:
        ahead, right, turn = MOVES[action]
        self._heading = (self._heading + turn) % HEADINGS
        move = _within_walls(self._agent, STRIDE * complex(right, ahead) * self._rotation(), AGENT_RADIUS)
        if abs(self._agent + move - self._block) < AGENT_RADIUS + BLOCK_RADIUS:  # friction makes the two move as one
            move = _within_walls(self._block, move, BLOCK_RADIUS)
            self._block += move
        self._agent += move
        solved = self._block.imag >= GOAL_LINE
        return Step(self._draw(), float(solved), terminated=solved)

    def _rotation(self) -> complex:
        """Takes (right, ahead) to the arena's (x, y)."""
        angle = 2 * math.pi * self._heading / HEADINGS
        return complex(math.cos(angle), -math.sin(angle))

    def _progress_and_distance(self) -> tuple[float, float]:
        """The block's way from the far wall to the goal, and the agent's distance to it, both in [0, 1]."""
        progress = (self._block.imag + ARENA) / (GOAL_LINE + ARENA)
        return min(progress, 1.0), min(abs(self._block - self._agent) / (2 * ARENA), 1.0)

    def potential(self) -> float:
        progress, distance = self._progress_and_distance()
        return progress - distance / 2

    def snapshot(self) -> tuple[complex, complex, int]:
        return self._agent, self._block, self._heading

    def restore(self, snapshot: tuple[complex, complex, int]) -> None:
        self._agent, self._block, self._heading = snapshot

    def _draw(self) -> Observation:
        turn = self._rotation()
        x = (self._agent.real + turn.real * _RIGHT) - turn.imag * _AHEAD
        y = (self._agent.imag + turn.imag * _RIGHT) + turn.real * _AHEAD
        block = (self._block - self._agent) / turn
        things = (y >= GOAL_LINE).view(np.uint8)  # floor or goal
        np.putmask(things, np.maximum(np.abs(x), np.abs(y)) > ARENA, _WALL)
        np.putmask(things, (_RIGHT - block.real) ** 2 + (_AHEAD - block.imag) ** 2 <= BLOCK_RADIUS**2, _BLOCK)
        things[_AGENT_PIXELS] = _AGENT
        obs = np.empty(self.obs_shape, np.uint8)
        colours = b"".join(map(things.tobytes().translate, _CHANNEL_TABLES))  # several times faster than indexing
        obs[:3] = np.frombuffer(colours, np.uint8).reshape(3, SIZE, SIZE)
        for plane, value in zip(obs[3:], self._progress_and_distance(), strict=False):
            plane.fill(round(255 * value))
        return obs


def _within_walls(point: complex, move: complex, radius: float) -> complex:
    """What is left of a move when a disc slides along the walls that it meets."""
    end, limit = point + move, ARENA - radius
    return complex(min(max(end.real, -limit), limit), min(max(end.imag, -limit), limit)) - point
