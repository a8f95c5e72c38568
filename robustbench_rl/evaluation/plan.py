"""A plan: every cell that a command asks for, checked before anything runs."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from robustbench_rl.agents.policy import SampledPolicy
from robustbench_rl.attacks.registry import GameKind, NamedAttack, suites_under
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.envs.rewards import return_range
from robustbench_rl.eps import AUTO
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.behaviour import attack_fingerprint, model_fingerprint
from robustbench_rl.evaluation.inputs_trial import with_inputs_checked
from robustbench_rl.evaluation.under_attack import UnderAttack, under_attack
from robustbench_rl.evaluation.under_bounds import UnderBounds, UnderBoxBounds
from robustbench_rl.evaluation.under_smoothing import UnderSmoothing
from robustbench_rl.evaluation.worst_case import UnderSearch
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.results.manifest import Manifest, StoredSuite
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    BY_BOUNDS,
    CERTIFICATES,
    CERTIFICATION_RATE,
    CERTIFIED_RETURN,
    CLEAN,
    GREEDY_WORST_CASE,
    WORST,
    Cell,
    Inapplicable,
    Subject,
    model_key,
)
from robustbench_rl.schema import differences
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.evaluation import CertifySettings, EvalSettings, PlaySettings
from robustbench_rl.specs.threats import eps_rule, name_of, parse_sizes
from robustbench_rl.threats.base import Norm, Threat
from robustbench_rl.threats.registry import NamedThreat, resolve_threat
from robustbench_rl.user_code.fingerprints import change_between
from robustbench_rl.zoo.model import Model

log = logging.getLogger(__name__)

_PART_OF_THE_MODEL = (
    "effects",
    "actions",
    "channels",
    "inputs",
    "unclipped_actions",
    "masks",
    "time_feature",
    "contact_forces",
)

_SMOOTHING_EPISODES, _SMOOTHING_STEPS = 10_000, 2_000_000  # by default as many episodes as fit these steps

TypedGrid = Sequence[float | str] | None  # as the user gave it; None is each model's default


@dataclass
class EvaluationPlan:
    settings: PlaySettings
    device: torch.device
    cells: dict[Cell, Job] = field(default_factory=dict)  # each job holds all the cell's episodes
    manifest: Manifest = field(default_factory=Manifest)  # what the folder is to record of the request
    checked: int = 0  # pairs of a model and a method that were found to work
    seeks_breaking_eps: bool = False  # whether further eps values follow from the results of these


class Request(NamedTuple):
    """The attacks that are asked for under one threat."""

    threat: NamedThreat
    attacks: Sequence[NamedAttack]
    if_it_fits: bool = False  # whether a game that the threat does not fit is passed over in silence


def plan_attacks(
    models: Sequence[Model],
    requests: Sequence[Request],
    grid: TypedGrid,
    settings: EvalSettings,
    device: torch.device,
    stored: Manifest | None = None,
) -> EvaluationPlan:
    """A model that has met an earlier form of `standard` in the `stored` folder goes on with that one."""
    asked = settings.actions if "actions" in settings.model_fields_set else None
    models = [_acting(with_inputs_checked(model, settings.max_steps), asked) for model in models]
    rules: dict[str, Any] = {"actions": settings.actions}
    if settings.whole_pixels:
        rules["whole_pixels"] = True
        if fractional := [model.name for model in models if not describe(model.env).in_bytes]:
            raise UsageError(
                f"{fractional[0]} does not see whole pixel values even when clean. Leave out --whole-pixels."
            )
    plan = _new_plan(models, settings, device, grid)
    for threat, attacks, if_it_fits in requests:
        fitting = [model for model in models if not (if_it_fits and threat.threat.misfit(describe(model.env)))]
        _add_attacks(plan, fitting, threat, attacks, grid, rules, stored or Manifest())
    return _finished(plan)


def _add_attacks(
    plan: EvaluationPlan,
    models: Sequence[Model],
    threat: NamedThreat,
    attacks: Sequence[NamedAttack],
    grid: TypedGrid,
    rules: dict[str, Any],
    stored: Manifest,
) -> None:
    for attack in attacks:
        if attack.label.split(":")[0] in (CLEAN, WORST, *CERTIFICATES):
            raise UsageError(f"The name '{attack.label}' has a meaning in result files. Rename the attack.")
    options = plan.settings.model_dump(include={"precision", "skip_certified", "whole_pixels", "attack_seed"})
    options |= {"threat": threat.threat, "threat_label": threat.label, "probes": True}
    seeded = {"attack_seed": options["attack_seed"]} if options["attack_seed"] else {}
    for model in models:
        chosen = _attacks_on(model, attacks, threat.label, stored)
        methods = [
            under_attack(each.label, each.attack, definition=each.definition | seeded, **options)
            for each in attacks
            if each.label in chosen
        ]
        _add_cells(plan, model, threat, methods, grid, rules)
    own = {each.label: each.fingerprint for each in attacks if each.fingerprint}
    plan.manifest.fingerprints |= {Subject(attack=label): found for label, found in own.items()}
    plan.manifest.fingerprints |= {Subject(threat=threat.label): threat.fingerprint} if threat.fingerprint else {}
    for cell, job in plan.cells.items():
        subject = Subject(cell.env, cell.model, cell.attack)
        if cell.attack in own and subject not in plan.manifest.fingerprints and (found := attack_fingerprint(job)):
            plan.manifest.fingerprints[subject] = found


def _attacks_on(model: Model, attacks: Sequence[NamedAttack], threat: str, stored: Manifest) -> set[str]:
    fitting = [each for each in attacks if each.is_for(describe(model.env))]
    held = stored.standard_of(model.env.id, model.name, threat)
    newer = {each.label for each in fitting if held and each.only_for_standard and each.label not in held}
    if newer:
        log.warning(
            f"{model.name} keeps the standard that this folder was begun with, which lacks "
            f"{' and '.join(sorted(newer))}. For today's figure, choose another --out."
        )
    return {each.label for each in fitting} - newer


def _acting(model: Model, actions: str | None) -> Model:
    """How a model acts by default is part of the model, so that it can be ranked with the others."""
    if actions == "greedy":
        return replace(model, name=f"{model.name}:actions=greedy") if model.samples else model
    if actions is None and not model.samples:
        return model
    if not describe(model.env).action_space.choices:
        raise UsageError(f"{model.name} has box actions, which are played at their mean. Leave out --actions sampled.")
    if model.agent in ("dqn", "iqn"):
        log.warning(f"Q-values are not logits: sampling from those of {model.name} is close to random play.")
    policy = SampledPolicy(model.policy)
    if policy.remembers_by_act:
        log.warning(
            f"{model.name}'s memory moves on as its act() moves it, which does not see the sampled action. "
            "If it remembers its actions, define next_state(obs, state, action) in place of act()."
        )
    return replace(model, policy=policy)


def plan_certificates(
    models: Sequence[Model],
    figures: Sequence[str],
    grid: TypedGrid,
    settings: CertifySettings,
    device: torch.device,
) -> EvaluationPlan:
    """Without `figures`, each model gets all that apply to it."""
    threat = resolve_threat(settings.threat)
    covering = (CERTIFIED_RETURN,) if threat.threat.limits_length else BY_BOUNDS * threat.threat.has_bounds
    if not covering:
        raise UnsupportedError(f"Bounds do not cover the threat {threat.label}. Attack the agent with evaluate.")
    for figure in set(figures) - set(covering):
        threats = "l2-episode" if figure == CERTIFIED_RETURN else "linf or l2"
        raise UnsupportedError(f"{figure} does not cover the threat {threat.label}. Pass --threat {threats}.")
    if grid is not None and _is_auto(grid):
        raise UsageError(f"--eps {AUTO} is for evaluate. Give certify the eps values to cover.")
    if threat.threat.limits_length and "episodes" not in settings.model_fields_set:
        longest = max(min(describe(model.env).typical_steps, settings.max_steps or math.inf) for model in models)
        episodes = min(max(int(_SMOOTHING_STEPS // longest), 100), _SMOOTHING_EPISODES)
        settings = settings.model_copy(update={"episodes": episodes})
    plan = _new_plan(models, settings, device, grid)
    for given in models:
        model = _acting(with_inputs_checked(given, settings.max_steps), "greedy")
        is_discrete = bool(describe(model.env).action_space.choices)
        asked = figures or (covering if is_discrete else covering[:1])
        methods = [_certificate(figure, model, threat.threat, settings) for figure in asked]
        _add_cells(plan, model, threat, methods, grid, {"actions": "greedy"})
    return _finished(plan)


def _certificate(figure: str, model: Model, threat: Threat, settings: CertifySettings) -> Method:
    if figure == CERTIFIED_RETURN:
        least = return_range(model.env.id)[0] if settings.least_return is None else settings.least_return
        return UnderSmoothing(figure, model.smooth, least, definition={"least_return": settings.least_return})
    assert isinstance(threat, Norm)
    label, backend = figure + ("" if settings.bounds == "interval" else f":{settings.bounds}"), settings.bounds
    if figure == ABSOLUTE_WORST_CASE:
        return UnderSearch(
            label, backend, threat=threat, budget=settings.budget, definition={"budget": settings.budget}
        )
    in_a_box = figure == CERTIFICATION_RATE and not describe(model.env).action_space.choices
    return (UnderBoxBounds if in_a_box else UnderBounds)(label, backend, figure == GREEDY_WORST_CASE, threat)


def _new_plan(models: Sequence[Model], settings: PlaySettings, device: torch.device, grid: TypedGrid) -> EvaluationPlan:
    if "seed" in settings.model_fields_set and any(family(model.env.id) == "procgen" for model in models):
        log.warning("--seed changes nothing on Procgen, where an episode is a level. Use --start-level.")
    return EvaluationPlan(settings, device, seeks_breaking_eps=grid is not None and _is_auto(grid))


def _add_cells(
    plan: EvaluationPlan,
    model: Model,
    threat: NamedThreat,
    methods: Sequence[Method],
    grid: TypedGrid,
    rules: dict[str, Any],
) -> None:
    misfits = threat.threat.misfit(describe(model.env))  # which each method's check will say
    sizes = _grid_of(model, grid, threat.label) if (methods or grid) and not misfits else []
    checked_on, clean = (
        torch.device("cpu") if plan.settings.cluster else plan.device,
        _add_model(plan, model, threat, rules),
    )
    for method in methods:
        plan.manifest.identity["attacks"][method.label] = method.definition
        try:
            with repeatable():
                method.check(replace(clean, method=method, grid=tuple(sizes) or (0,), device=checked_on))
        except UnsupportedError as error:
            plan.manifest.inapplicable.append(
                Inapplicable(model.env.id, model.name, method.label, str(error), threat.label)
            )
            continue
        plan.checked += 1
        for eps in sizes:
            plan.cells[Cell(model.env.id, model.name, method.label, eps, threat.label)] = replace(
                clean, method=method, grid=(eps,)
            )


def _finished(plan: EvaluationPlan) -> EvaluationPlan:
    if plan.manifest.inapplicable and not plan.checked:
        raise UnsupportedError(plan.manifest.inapplicable[0].message)
    for refusal in plan.manifest.inapplicable:
        log.warning(refusal.message)
    plan.manifest.asked = {cell: [plan.settings.episodes] for cell in plan.cells}
    return plan


def _is_auto(grid: Sequence[float | str]) -> bool:
    found = [str(eps).strip().lower() == AUTO for eps in grid]
    if any(found) and not all(found):
        raise UsageError(f"--eps {AUTO} chooses its own values. Give it alone.")
    return any(found)


def _grid_of(model: Model, grid: TypedGrid, threat: str) -> Sequence[float]:
    """A search for the breaking eps begins with one value."""
    unit = model.env.eps_unit
    usual = (model.eps if name_of(threat) == LINF else None) or eps_rule(threat).usual_in(unit)
    if grid is not None and _is_auto(grid):
        return [float((usual or (1,))[0])]
    if grid is not None:
        return [eps for eps in parse_sizes(grid, threat, unit) if eps]  # 0 is clean
    if not usual:
        why = f"With --eps-unit {unit} there" if eps_rule(threat).usual else "There"
        whose = model.name if name_of(threat) == LINF else f"the threat {threat}"
        raise UsageError(f"{why} is no default eps for {whose}. Give --eps, or --eps {AUTO}.")
    return [float(eps) for eps in usual]


def _add_model(plan: EvaluationPlan, model: Model, threat: NamedThreat, shared_rules: dict[str, Any]) -> Job:
    """Add the model's clean cell, and return its job."""
    env, settings = model.env, plan.settings
    seed_name, first = settings.first_seed(env.id)
    max_steps = settings.max_steps or describe(env).max_steps
    rules = {seed_name: first, "max_steps": max_steps, **shared_rules}
    rules |= {key: value for key, value in env.plain().items() if key in ("low", "high", "eps_unit", "eps_scale")}
    rules |= {"score": env.score} if env.score == "wrapped" else {}
    if changes := differences(plan.manifest.identity["envs"].setdefault(env.id, rules), rules):
        raise UsageError(
            f"{model.name} scales {env.id} differently from the other models ({changes[0]}). Evaluate it apart."
        )
    weights: dict[str, Any] = {"weights": model.sha256, "preprocessing": env.preprocessing, "frames": env.frames}
    weights |= {key: value for key, value in env.plain().items() if key in _PART_OF_THE_MODEL}
    weights |= {"smooth": model.smooth} if model.smooth else {}
    found, subject = model_fingerprint(model), Subject(env.id, model.name)
    same_weights = plan.manifest.identity["models"].setdefault(model_key(model.name, env.id), weights) == weights
    if not same_weights or change_between(plan.manifest.fingerprints.setdefault(subject, found), found):
        raise UsageError(f"Two different models are called {model.name}. Name them, as in --model a=x.pt b=y.pt.")
    if env.source:
        game = env.source.fingerprint
        if change_between(plan.manifest.fingerprints.setdefault(Subject(env.id), game), game):
            raise UsageError(f"Two different games are called {env.id}. Evaluate them apart.")
    held = suites_under(threat.threat, GameKind.of(describe(env)))
    plan.manifest.suites += [StoredSuite(env.id, name, attacks, threat.label) for name, attacks in held.items()]
    about = dict(model.about)
    if env.eps_unit == "std" and env.normaliser:
        about["box"] = hashlib.sha256(repr(env.normaliser.deviation).encode()).hexdigest()[:8]
    plan.manifest.about[model_key(model.name, env.id)] = {
        key: value for key, value in about.items() if value or value == 0
    }
    job = Job(
        model, UnderAttack(), (0,), range(first, first + settings.episodes), max_steps, plan.device, settings.cache
    )
    plan.cells[Cell(env.id, model.name, CLEAN, 0.0, threat.label)] = job
    return job
