"""One attacked episode as a GIF."""

import io
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from robustbench_rl.envs.action_space import Action
from robustbench_rl.envs.base import Env
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.episodes import EpisodeResult
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.files import write_atomically
from robustbench_rl.threat_model import to_pixels

_PANEL, _GAP, _TEXT = 168, 6, 20  # pixels
_FRAME_MS, _SHORT_GAME_MS, _LAST_MS = 70, 300, 1500


class _View(NamedTuple):
    true: NDArray[np.uint8]
    attacked: NDArray[np.uint8]
    perturbation: NDArray[np.uint8]
    clean_action: Action


def write_gif(job: Job, path: Path) -> EpisodeResult:
    """The episode is the one that `evaluate` plays with this seed and step limit."""
    info = describe(job.model.env)
    if len(info.obs_shape) != 3:
        raise UsageError(f"{job.model.env.id} shows vectors, so there is nothing to watch.")
    if path.suffix.lower() != ".gif" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write a GIF to {path}. Give --out a name ending in .gif, in a folder that exists.")
    assert isinstance(job.method, UnderAttack)
    with closing(make_env(job.model.env)) as env:
        recorded = replace(job.method, recorder=partial(_view, env, info.threat.radius(job.eps)))
        (result,) = (event for event in replace(job, method=recorded)() if isinstance(event, EpisodeResult))
        first, *others = _pictures(job, result, env)
    pace, file = _SHORT_GAME_MS if len(others) < 30 else _FRAME_MS, io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=[*[pace] * len(others), _LAST_MS], loop=0)
    write_atomically(path, file.getvalue())
    return result


def _view(env: Env, radius: float, obs: Tensor, seen: Tensor, clean_action: Action) -> _View:
    stretched = 0.5 + (seen - obs) / (2 * radius)
    true, attacked, perturbation = (
        env.upright(to_pixels(each).cpu().numpy()).copy() for each in (obs, seen, stretched)
    )
    return _View(true, attacked, perturbation, clean_action)


def _pictures(job: Job, result: EpisodeResult, env: Env) -> Iterator[Image.Image]:
    for step, (decision, total) in enumerate(result.recording, start=1):
        view: _View = decision.record
        panels = {
            f"true: {env.action_name(view.clean_action)}": view.true,
            f"attacked: {env.action_name(decision.action)}": view.attacked,
            f"perturbation, \u00b1{job.eps:g}/255": view.perturbation,
        }
        footer = f"{job.model.name}, {job.method.label}    step {step}    return {total:g}"
        yield _draw({title: _enlarged(pixels) for title, pixels in panels.items()}, footer, decision.flipped)


def _enlarged(channels_first: NDArray[np.uint8]) -> Image.Image:
    pixels = np.moveaxis(channels_first, 0, -1)
    image = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0]).convert("RGB")
    scale = _PANEL / max(image.size)
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.NEAREST)


def _draw(panels: dict[str, Image.Image], footer: str, flipped: bool) -> Image.Image:
    picture = Image.new("RGB", (3 * _PANEL + 4 * _GAP, _PANEL + 2 * _TEXT), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for index, (title, image) in enumerate(panels.items()):
        left = _GAP + index * (_PANEL + _GAP)
        picture.paste(image, (left, _TEXT))
        pen.text((left, 2), title, "red" if flipped and index == 1 else "black", font)
    pen.text((_GAP, _TEXT + _PANEL + 2), footer, "black", font)
    return picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
