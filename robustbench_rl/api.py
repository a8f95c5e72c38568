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
from robustbench_rl.envs.registry import describe
from robustbench_rl.eps import AUTO
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.evaluation.adversaries import load_adversary, with_source
from robustbench_rl.evaluation.execute import execute
from robustbench_rl.evaluation.plan import EvaluationPlan, Request, plan_attacks, plan_certificates
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.results.manifest import Manifest, read_manifest
from robustbench_rl.schema import Record
from robustbench_rl.specs.attacks import AttackOptions
from robustbench_rl.specs.catalogue import CORRUPTION_THREATS, CORRUPTIONS
from robustbench_rl.specs.evaluation import CertifySettings, EvalSettings, Figure, WatchSettings
from robustbench_rl.specs.loading import ActOptions, LoadOptions
from robustbench_rl.threats.registry import resolve_threat
from robustbench_rl.user_code.imports import each_file_run_once, is_call
from robustbench_rl.zoo.loading import Source, load, load_models
from robustbench_rl.zoo.model import Model, with_acting
from robustbench_rl.zoo.shared_box import in_shared_boxes

Grid = float | str | Iterable[float | str]
Folder = str | os.PathLike[str]

_QUICK_ATTACKS = ("pgd", "greedy", "fixed", "random")  # watch takes the first that works under the threat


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

    eps is in units of 1/255 unless `eps_unit`, a card or the threat says otherwise. It defaults to a card's own, or 10,
    20 and 25. With "auto", the eps at which each model breaks is searched for.

    Returns the rows of leaderboard.csv, or with `per_episode` those of episodes.csv. With `out`,
    results are kept in that folder and a repeated call resumes. `settings` are the other flags of
    the `evaluate` command, such as `env`, `episodes`, `seed` and `workers`.
    """
    return _run(plan_evaluation(model, out, attack=attack, eps=eps, **settings), out, per_episode, progress)


@each_file_run_once()
def plan_evaluation(
    model: Source | Iterable[Source] | None,
    out: Folder | None,
    *,
    attack: str | AnyAttack | Iterable[str | AnyAttack],
    eps: Grid | None,
    **settings: Any,
) -> EvaluationPlan:
    """All that `evaluate` checks before it plays. This serves studies, and is not exported."""
    _refuse_unknown(settings, EvalSettings, AttackOptions, LoadOptions, ActOptions)
    chosen, grid = _pick(EvalSettings, settings), None if eps is None else _many(eps)
    device = choose_device(chosen.device, elsewhere=bool(chosen.cluster))
    if grid is not None and CORRUPTIONS in _threat_names(chosen) and AUTO not in (str(eps).lower() for eps in grid):
        raise UsageError(f"Each of the {CORRUPTIONS} has its own sizes. Leave out --eps, or name one of them.")
    stored = _stored(out)
    models, requests = _models_and_requests(model, attack, chosen, settings, stored)
    return plan_attacks(models, requests, grid, chosen, device, stored)


@each_file_run_once()
def certify(
    model: Source | Iterable[Source] | None = None,
    *,
    figure: str | Iterable[str] | None = None,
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
def watch(
    model: Source, *, out: Path, attack: str | None = None, eps: float | str | None = None, **settings: Any
) -> EpisodeResult:
    """Write a GIF of one attacked episode. This serves the `watch` command, and is not exported."""
    from robustbench_rl.evaluation.watch import write_gif

    chosen, cells = _pick(WatchSettings, settings), {}
    threat = resolve_threat(chosen.threat).threat
    models, (request,) = _models_and_requests(model, attack or _QUICK_ATTACKS, chosen, settings, None)
    if attack is None:
        space = describe(models[0].env).action_space.name
        request = request._replace(attacks=[a for a in request.attacks if a.attack._works_under(threat, space)][:1])
    if len(request.attacks) == len(models) == 1:
        plan = plan_attacks(
            models, [request], None if eps is None else _many(eps), chosen, choose_device(chosen.device)
        )
        cells = {cell: job for cell, job in plan.cells.items() if cell.eps and not plan.seeks_breaking_eps}
    if not cells or (eps is not None and len(cells) > 1):
        raise UsageError("watch shows one model under one attack, such as pgd or lookahead, at one eps above 0.")
    return write_gif(cells[min(cells)], out)


def _threat_names(chosen: EvalSettings) -> list[Any]:
    return [
        each.strip().lower() if isinstance(each, str) and not is_call(each) else each for each in _many(chosen.threat)
    ]


def _models_and_requests(
    sources: Source | Iterable[Source] | None,
    attack: str | AnyAttack | Iterable[str | AnyAttack],
    chosen: EvalSettings,
    settings: Mapping[str, Any],
    stored: Manifest | None,
) -> tuple[list[Model], list[Request]]:
    options, names, requests = _pick(LoadOptions, settings), _threat_names(chosen), dict[str, Request]()
    if not names:
        raise UsageError("Name at least one threat, or leave out --threat.")
    asked = [load_adversary(each, options) for each in _many(attack)]
    for name in names:
        for each in CORRUPTION_THREATS if name == CORRUPTIONS else [name]:
            threat = resolve_threat(each).with_step_share(chosen.step_share)
            attacks = resolve_attacks(asked, _pick(AttackOptions, settings), threat.threat)
            requests[threat.label] = Request(threat, attacks, if_it_fits=name == CORRUPTIONS)
    models = _models(sources, settings, stored, [each for each in asked if isinstance(each, NamedAttack)])
    return models, [
        request._replace(attacks=[with_source(each, models, options) for each in request.attacks])
        for request in requests.values()
    ]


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
