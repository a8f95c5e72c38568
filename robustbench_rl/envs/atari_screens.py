"""The ways of turning Atari screens into observations that published checkpoints expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

cv2.setNumThreads(0)  # a thread pool only slows 84x84 images down

Image = NDArray[Any]
BCL_CROP_SHIFT = {"pong": 10, "road_runner": 20}
# The first row, the end row, and the height on the way to 80.
V1_CROPS = {
    "asteroids": (16, 194, 94), "beam_rider": (20, 180, 80), "boxing": (30, 190, 80), "centipede": (36, 216, 90),
    "ms_pacman": (2, 170, 84), "qbert": (12, 200, 94), "seaquest": (30, 190, 80), "space_invaders": (8, 196, 94),
    "video_pinball": (42, 220, 89),
}  # fmt: skip


def _bcl_frame(screen: Image, rom: str) -> Image:
    top = 21 + BCL_CROP_SHIFT.get(rom, 0)
    grey = cv2.cvtColor(screen[top : top + 168], cv2.COLOR_RGB2GRAY)
    square = cv2.copyMakeBorder(grey, 0, 0, 4, 4, cv2.BORDER_CONSTANT, value=0)
    return cv2.transpose(cv2.resize(square, (84, 84), interpolation=cv2.INTER_AREA))


def _v1_frame(screen: Image, rom: str) -> Image:
    # These networks were trained on unrounded means, so the frame stays in float32.
    first, end, height = V1_CROPS.get(rom, (34, 194, 80))
    grey = screen[first:end].sum(axis=2, dtype=np.float32) / np.float32(3 * 255)
    return cv2.resize(cv2.resize(grey, (80, height), interpolation=cv2.INTER_LINEAR), (80, 80))


def _standard_frame(screen: Image, rom: str) -> Image:
    return cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)


def _grey_first_frame(screen: Image, rom: str) -> Image:
    return _standard_frame(cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY), rom)


def _cleanrl_frame(screen: Image, rom: str) -> Image:
    return cv2.cvtColor(_standard_frame(screen, rom), cv2.COLOR_RGB2GRAY)


@dataclass(frozen=True)
class Pipeline:
    frame: Callable[[Image, str], Image]
    obs_shape: tuple[int, int, int]  # the first number is how many frames are stacked
    colour: bool = True  # whether `frame` takes RGB or the emulator's own grey
    pooled: int = 2  # a frame is the maximum of this many screens
    fire: bool = True  # whether to press actions 1 and 2 at the start, in games with FIRE
    actions: Mapping[str, int] = field(default_factory=dict)  # games cut to their first actions
    transposed: bool = False
    blank_start: bool = False  # whether the first stack is filled with zeros, not with the first frame
    restarts_lives: bool = False  # whether a lost life brings an idle step, FIRE and a new stack, as in training


PIPELINES = {
    "bcl": Pipeline(_bcl_frame, (1, 84, 84), actions={"pong": 4, "bank_heist": 6, "road_runner": 6}, transposed=True),
    "v1": Pipeline(_v1_frame, (1, 80, 80), pooled=3, restarts_lives=True),
    "standard": Pipeline(_standard_frame, (4, 84, 84), colour=False, fire=False),
    "pfrl": Pipeline(_grey_first_frame, (4, 84, 84), fire=False),
    "sb3": Pipeline(_grey_first_frame, (4, 84, 84), blank_start=True, restarts_lives=True),
    "cleanrl": Pipeline(_cleanrl_frame, (4, 84, 84), restarts_lives=True),
}
