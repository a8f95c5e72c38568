"""One attacked episode as a GIF."""

import io
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.attacks.steering import Lookahead
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import Env
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.episodes import Episode, Game, Moment
from robustbench_rl.evaluation.jobs import Job, UnderAttack
from robustbench_rl.files import write_atomically

_PANEL, _GAP, _TEXT = 168, 6, 20  # pixels
_FRAME_MS, _SHORT_GAME_MS, _LAST_MS = 70, 300, 1500


def write_gif(job: Job, path: Path) -> Episode:
    """The episode is the one that `evaluate` plays with this seed and step limit."""
    if len(describe(job.model.env).obs_shape) != 3:
        raise UsageError(f"{job.model.env.id} shows vectors, so there is nothing to watch.")
    if path.suffix.lower() != ".gif" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write a GIF to {path}. Give --out a name ending in .gif, in a folder that exists.")
    with closing(make_env(job.model.env)) as env, repeatable(), torch.no_grad():
        game = Game(env, list(job.seeds), env.reset(job.seeds[0]), None)
        first, *others = _pictures(job, game)
    pace, file = _SHORT_GAME_MS if len(others) < 30 else _FRAME_MS, io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=[*[pace] * len(others), _LAST_MS], loop=0)
    write_atomically(path, file.getvalue())
    assert game.result
    return game.result


def _pictures(job: Job, game: Game) -> Iterator[Image.Image]:
    assert isinstance(job.method, UnderAttack)
    deciders, env, strategies = job.method.deciders(job), game.env, [0] * job.max_steps
    if isinstance(job.method.attack, Lookahead):
        strategies = next(list(event.strategies) for event in job() if isinstance(event, Episode))
    game.state = deciders[0].runner.initial_state(1)
    while not game.result:
        step, obs = len(game.actions), to_tensor(game.obs[None], job.device)
        (decision,), game.state, seen, clean = deciders[strategies[step]].in_full(
            obs, game.state, [Moment(game.seeds[0], step, job.eps)]
        )
        game.take(decision, job.max_steps)
        change = 0.5 + (seen - obs) * 127.5 / job.eps
        panels = {
            f"true: {env.action_name(int(clean))}": obs,
            f"attacked: {env.action_name(decision.action)}": seen,
            f"perturbation, \u00b1{job.eps:g}/255": change,
        }
        footer = f"{job.model.name}, {job.method.label}    step {step + 1}    return {game.total:g}"
        yield _draw({title: _visible(values[0], env) for title, values in panels.items()}, footer, decision.flipped)


def _visible(obs: Tensor, env: Env) -> Image.Image:
    pixels = np.moveaxis(env.upright(obs.mul(255).round().clamp(0, 255).byte().cpu().numpy()), 0, -1)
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
