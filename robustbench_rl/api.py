"""The functions that the package exports. The commands are thin layers over these."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import pandas as pd

from robustbench_rl.attacks.adversary import LearnedAdversary
from robustbench_rl.attacks.base import AnyAttack
from robustbench_rl.attacks.registry import NamedAttack, resolve_attacks
from robustbench_rl.devices import choose_device
from robustbench_rl.eps import DEFAULT_GRID
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.evaluation.adversaries import load_adversary
from robustbench_rl.evaluation.execute import execute
from robustbench_rl.evaluation.plan import EvaluationPlan, plan_attacks, plan_certificates
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.results.manifest import Manifest, read_manifest
from robustbench_rl.schema import Record
from robustbench_rl.specs.attacks import AttackOptions
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.evaluation import CertifySettings, EvalSettings, Figure, WatchSettings
from robustbench_rl.specs.loading import ActOptions, LoadOptions
from robustbench_rl.threats.base import Threat
from robustbench_rl.threats.registry import resolve_threat
from robustbench_rl.user_code.imports import each_file_run_once
from robustbench_rl.zoo.loading import Source, load, load_models
from robustbench_rl.zoo.model import Model, with_acting
from robustbench_rl.zoo.shared_box import in_shared_boxes

Grid = float | str | Iterable[float | str]
Folder = str | os.PathLike[str]


def load_model(source: Source, *, name: str | None = None, **options: Any) -> Model:
    """Load a zoo model, a checkpoint, a training folder, `file.py:factory`, or a module of your own.

    A live Stable-Baselines3 model will do too. `options` are the flags for loading models and the ways to act,
    such as `env`, `inputs`, `weights` and `eps_unit`.
    """
    _refuse_unknown(options, LoadOptions, ActOptions)
    (model,) = with_acting([load(source, _pick(LoadOptions, options))], _pick(ActOptions, options))
    return model if name is None else load(model, LoadOptions(), name)


@each_file_run_once()
def evaluate(
    model: Source | Iterable[Source] | None = None,
    *,
    attack: str | AnyAttack | Iterable[str | AnyAttack] = "standard",
    eps: Grid | None = None,
    out: Folder | None = None,
    per_episode: bool = False,
    progress: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Play each model clean, and under each attack at each eps.

    eps is in units of 1/255 unless `eps_unit` or a card says otherwise. It defaults to a card's own, or 10, 20 and 25.

    Returns the rows of leaderboard.csv, or with `per_episode` those of episodes.csv. With `out`,
    results are kept in that folder and a repeated call resumes. `settings` are the other flags of
    the `evaluate` command, such as `env`, `episodes`, `seed` and `workers`.
    """
    _refuse_unknown(settings, EvalSettings, AttackOptions, LoadOptions, ActOptions)
    chosen, grid = _pick(EvalSettings, settings), None if eps is None else _many(eps)
    device = choose_device(chosen.device, elsewhere=bool(chosen.cluster))
    threat = resolve_threat(chosen.threat)
    attacks, stored = _attacks(attack, settings, threat.threat), _stored(out)
    models = _models(model, settings, stored, attacks)
    return _run(plan_attacks(models, attacks, grid, chosen, device, threat, stored), out, per_episode, progress)


@each_file_run_once()
def certify(
    model: Source | Iterable[Source] | None = None,
    *,
    figure: str | Iterable[str] = get_args(Figure),
    eps: Grid | None = None,
    out: Folder | None = None,
    per_episode: bool = False,
    progress: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Like `evaluate`, with bounds in place of attacks. Both can write to the same `out`."""
    _refuse_unknown(settings, CertifySettings, LoadOptions, ActOptions)
    chosen, grid = _pick(CertifySettings, settings), None if eps is None else _many(eps)
    figures = list(dict.fromkeys(name.lower() for name in _many(figure)))
    for name in set(figures) - set(get_args(Figure)):
        raise unknown("figure", name, get_args(Figure))
    device = choose_device(chosen.device, elsewhere=bool(chosen.cluster))
    models = _models(model, settings, _stored(out))
    return _run(plan_certificates(models, figures, grid, chosen, device), out, per_episode, progress)


@each_file_run_once()
def watch(model: Source, *, attack: str, out: Path, eps: float | str | None = None, **settings: Any) -> EpisodeResult:
    """Write a GIF of one attacked episode. This serves the `watch` command, and is not exported."""
    from robustbench_rl.evaluation.watch import write_gif

    threat = resolve_threat((chosen := _pick(WatchSettings, settings)).threat)
    attacks = _attacks(attack, settings, threat.threat)
    models, jobs = _models(model, settings, None, attacks), []
    if len(attacks) == len(models) == 1:
        own = models[0].eps or (() if models[0].env.eps_unit else DEFAULT_GRID)
        grid = (own[:1] if threat.label == LINF else ()) or None if eps is None else _many(eps)
        jobs = list(plan_attacks(models, attacks, grid, chosen, choose_device(chosen.device), threat).cells.values())
    if len(jobs) != 2:  # the first is the clean one
        raise UsageError("watch shows one model under one attack, such as pgd or lookahead, at one eps above 0.")
    return write_gif(jobs[1], out)


def _attacks(
    requests: str | AnyAttack | Iterable[str | AnyAttack], settings: Mapping[str, Any], threat: Threat
) -> list[NamedAttack]:
    options = _pick(LoadOptions, settings)
    return resolve_attacks(
        [load_adversary(each, options) for each in _many(requests)], _pick(AttackOptions, settings), threat
    )


def _stored(out: Folder | None) -> Manifest | None:
    return None if out is None else read_manifest(Path(out))


def _models(
    sources: Source | Iterable[Source] | None,
    settings: Mapping[str, Any],
    stored: Manifest | None,
    attacks: Iterable[NamedAttack] = (),
) -> list[Model]:
    options = _pick(LoadOptions, settings)
    models = load_models(_many(sources), options)
    if any(isinstance(each.attack, LearnedAdversary) for each in attacks):  # it was trained in its agent's own box
        games = {model.env.id: {"eps_unit": "std"} for model in models}
    else:
        games = stored.games() if stored else {}
    return with_acting(in_shared_boxes(models, options, games), _pick(ActOptions, settings))


def _run(plan: EvaluationPlan, out: Folder | None, per_episode: bool, progress: bool) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        leaderboard, episodes = execute(plan, Path(scratch if out is None else out), progress, report=out is not None)
    return episodes if per_episode else leaderboard


def _many(value: Any) -> list[Any]:
    if value is None:
        return []
    # nn.Sequential is iterable too, but it is one model.
    several = isinstance(value, Iterable) and not isinstance(value, str) and not callable(value)
    return list(value) if several else [value]


R = TypeVar("R", bound=Record)


def _pick(kind: type[R], settings: Mapping[str, Any]) -> R:
    return kind.parse({key: value for key, value in settings.items() if key in kind.model_fields}, "Settings")


def _refuse_unknown(settings: Mapping[str, Any], *kinds: type[Record]) -> None:
    known = [name for kind in kinds for name in kind.model_fields]
    for key in settings.keys() - set(known):
        raise unknown("setting", key, known)
