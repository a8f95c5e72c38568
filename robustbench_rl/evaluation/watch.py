"""One attacked episode as a GIF. Vectors and robots are sketched, which needs no graphics driver."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from robustbench_rl.envs.base import Env
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.files import write_atomically
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job
from robustbench_rl.spaces.base import Action
from robustbench_rl.spaces.observations import to_pixels
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.threats import name_of
from robustbench_rl.threats.linf import Linf

_GAP, _TEXT = 6, 20  # pixels
_FRAME_MS, _SHORT_GAME_MS, _LAST_MS = 70, 300, 1500
PANEL = 168  # pixels
_PAPER, _INK, _FAINT = "#f2f4f8", "#1a55a8", "#99a"
_METRES = 2.4  # across a side view
_GROUND = 0.9 * PANEL


class _View(NamedTuple):
    true: NDArray[Any]
    attacked: NDArray[Any]
    perturbation: NDArray[Any]
    clean_action: Action


def write_gif(job: Job, path: Path) -> EpisodeResult:
    """The episode is the one that `evaluate` plays with this seed and step limit."""
    if path.suffix.lower() != ".gif" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write a GIF to {path}. Give --out a name ending in .gif, in a folder that exists.")
    assert isinstance(job.method, UnderAttack)
    with closing(make_env(job.model.env)) as env:
        threat = job.method.threat.on(job.model.env)
        radius = threat.radius(job.eps) if isinstance(threat, Linf) else None
        recorded = replace(job.method, recorder=partial(_view, env, radius))
        (result,) = (event for event in replace(job, method=recorded)() if isinstance(event, EpisodeResult))
        first, *others = _pictures(job, job.method.threat_label, result, env)
    pace, file = _SHORT_GAME_MS if len(others) < 30 else _FRAME_MS, io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=[*[pace] * len(others), _LAST_MS], loop=0)
    write_atomically(path, file.getvalue())
    return result


def _view(env: Env, radius: float | None, obs: Tensor, seen: Tensor, clean_action: Action) -> _View:
    """Without a radius, each perturbation is stretched by its own largest value."""
    radius = radius or float((seen - obs).abs().max()) or 1
    if obs.ndim == 1:
        return _View(obs.cpu().numpy(), seen.cpu().numpy(), ((seen - obs) / radius).cpu().numpy(), clean_action)
    stretched = 0.5 + (seen - obs) / (2 * radius)
    true, attacked, perturbation = (
        env.upright(to_pixels(each).cpu().numpy()).copy() for each in (obs, seen, stretched)
    )
    return _View(true, attacked, perturbation, clean_action)


def _pictures(job: Job, threat: str, result: EpisodeResult, env: Env) -> Iterator[Image.Image]:
    size = f"\u00b1{job.eps:g}" + (f" {job.model.env.eps_unit}" if job.model.env.eps_unit else "/255")
    change = f"perturbation, {size}" if threat == LINF else f"change, {name_of(threat)} {job.eps:g}"
    largest = max(float(np.abs(decision.record.true).max()) for decision, _ in result.recording) or 1
    result.start_again(env)
    if result.physics:
        change = "masses x {:.2f}, friction x {:.2f}".format(*result.physics)
    for step, (decision, total) in enumerate(result.recording, start=1):
        view: _View = decision.record
        if view.true.ndim == 1:
            panels = _vector_panels(view, decision.action, env, largest) | {change: bars(view.perturbation)}
            env.step(decision.action)
        else:
            panels = {
                f"true: {env.action_name(view.clean_action)}": _enlarged(view.true),
                f"attacked: {env.action_name(decision.action)}": _enlarged(view.attacked),
                change: _enlarged(view.perturbation),
            }
        footer = f"{job.model.name}, {job.method.label}    step {step}    return {total:g}"
        yield _draw(panels, footer, decision.flipped)


def _vector_panels(view: _View, action: Action, env: Env, largest: float) -> dict[str, Image.Image]:
    """The panels for a game that shows vectors. `env` must have been played up to this step."""
    state = side_view(strokes) if (strokes := env.outline()) else bars(view.true / largest)
    if env.action_space.choices:
        attacked = bars(view.attacked / largest)
        return {f"true: {env.action_name(view.clean_action)}": state, f"attacked: {env.action_name(action)}": attacked}
    taken, clean = map(env.action_space.as_bars, (action, view.clean_action))
    return {"true state": state, "action; black is clean": bars(taken, marks=clean)}


def _enlarged(channels_first: NDArray[np.uint8]) -> Image.Image:
    pixels = np.moveaxis(channels_first, 0, -1)
    image = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0]).convert("RGB")
    scale = PANEL / max(image.size)
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.NEAREST)


def _draw(panels: dict[str, Image.Image], footer: str, flipped: bool) -> Image.Image:
    picture = Image.new("RGB", (3 * PANEL + 4 * _GAP, PANEL + 2 * _TEXT), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for index, (title, image) in enumerate(panels.items()):
        left = _GAP + index * (PANEL + _GAP)
        picture.paste(image, (left, _TEXT))
        pen.text((left, 2), title, "red" if flipped and index == 1 else "black", font)
    pen.text((_GAP, _TEXT + PANEL + 2), footer, "black", font)
    return picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)


def bars(values: NDArray[Any], marks: NDArray[Any] | None = None) -> Image.Image:
    """A bar chart of values from -1 to 1, each perhaps with a mark to compare it with."""
    picture = Image.new("RGB", (PANEL, PANEL), _PAPER)
    pen, width, middle = ImageDraw.Draw(picture), PANEL / len(values), PANEL / 2

    def height(value: float) -> float:
        return middle * (1 - 0.95 * min(max(value, -1), 1))

    pen.line((0, middle, PANEL, middle), _FAINT)
    for at, value in enumerate(values.tolist()):
        left, right, (top, bottom) = (at + 0.15) * width, (at + 0.85) * width, sorted([middle, height(value)])
        pen.rectangle((left, top, right, bottom), _INK)
        if marks is not None:
            pen.line((at * width, height(marks[at]), (at + 1) * width, height(marks[at])), "black", 2)
    return picture


def side_view(strokes: Sequence[tuple[float, float, float, float, float]]) -> Image.Image:
    """A picture of an `Env.outline`. The view follows the robot, and the ground has a tick for each metre."""
    picture = Image.new("RGB", (PANEL, PANEL), _PAPER)
    pen, scale, centre = ImageDraw.Draw(picture), PANEL / _METRES, (strokes[0][0] + strokes[0][2]) / 2

    def place(x: float, y: float) -> tuple[float, float]:
        return PANEL / 2 + (x - centre) * scale, _GROUND - y * scale

    pen.line((0, _GROUND, PANEL, _GROUND), _FAINT)
    for metre in range(math.floor(centre - _METRES), math.ceil(centre + _METRES)):
        pen.line((place(metre, 0), place(metre, -0.1)), _FAINT)
    for x, y, other_x, other_y, radius in strokes:
        pen.line((place(x, y), place(other_x, other_y)), _INK, round(2 * radius * scale))
        for end in (place(x, y), place(other_x, other_y)):
            pen.circle(end, radius * scale, _INK)
    return picture
