"""A plan: every cell that a command asks for, checked before anything runs."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from robustbench_rl.agents.policy import SampledPolicy
from robustbench_rl.attacks.registry import GameKind, NamedAttack, suites_under
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.eps import DEFAULT_GRID, parse_grid
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.behaviour import attack_fingerprint, model_fingerprint
from robustbench_rl.evaluation.inputs_trial import with_inputs_checked
from robustbench_rl.evaluation.under_attack import UnderAttack, under_attack
from robustbench_rl.evaluation.under_bounds import UnderBounds, UnderBoxBounds
from robustbench_rl.evaluation.worst_case import UnderSearch
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.results.manifest import Manifest, StoredSuite
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    CERTIFICATES,
    CERTIFICATION_RATE,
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

TypedGrid = Sequence[float | str] | None  # as the user gave it; None is each model's default


@dataclass
class EvaluationPlan:
    settings: PlaySettings
    device: torch.device
    threat: NamedThreat
    cells: dict[Cell, Job] = field(default_factory=dict)  # each job holds all the cell's episodes
    manifest: Manifest = field(default_factory=Manifest)  # what the folder is to record of the request


def plan_attacks(
    models: Sequence[Model],
    attacks: Sequence[NamedAttack],
    grid: TypedGrid,
    settings: EvalSettings,
    device: torch.device,
    threat: NamedThreat,
    stored: Manifest | None = None,
) -> EvaluationPlan:
    """A model that has met an earlier form of `standard` in the `stored` folder goes on with that one."""
    for attack in attacks:
        if attack.label.split(":")[0] in (CLEAN, WORST, *CERTIFICATES):
            raise UsageError(f"The name '{attack.label}' has a meaning in result files. Rename the attack.")
    asked = settings.actions if "actions" in settings.model_fields_set else None
    models = [_acting(with_inputs_checked(model, settings.max_steps), asked) for model in models]
    options = settings.model_dump(include={"precision", "skip_certified", "whole_pixels", "attack_seed"}) | {
        "threat": threat.threat
    }
    seeded = {"attack_seed": settings.attack_seed} if settings.attack_seed else {}
    methods = [
        under_attack(each.label, each.attack, definition=each.definition | seeded, probes=True, **options)
        for each in attacks
    ]
    rules: dict[str, Any] = {"actions": settings.actions}
    if settings.whole_pixels:
        rules["whole_pixels"] = True
        if fractional := [model.name for model in models if not describe(model.env).in_bytes]:
            raise UsageError(
                f"{fractional[0]} does not see whole pixel values even when clean. Leave out --whole-pixels."
            )
    chosen = {id(model): _attacks_on(model, attacks, threat.label, stored or Manifest()) for model in models}

    def methods_for(model: Model) -> list[Method]:
        return [each for each in methods if each.label in chosen[id(model)]]

    plan = _plan(EvaluationPlan(settings, device, threat), models, methods_for, grid, rules)
    own = {each.label: each.fingerprint for each in attacks if each.fingerprint}
    plan.manifest.fingerprints |= {Subject(attack=label): found for label, found in own.items()}
    plan.manifest.fingerprints |= {Subject(threat=threat.label): threat.fingerprint} if threat.fingerprint else {}
    for cell, job in plan.cells.items():
        subject = Subject(cell.env, cell.model, cell.attack)
        if cell.attack in own and subject not in plan.manifest.fingerprints and (found := attack_fingerprint(job)):
            plan.manifest.fingerprints[subject] = found
    return plan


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
    if not (threat := resolve_threat(settings.threat)).threat.has_bounds:
        raise UnsupportedError(f"Bounds do not cover the threat {threat.label}. Attack the agent with evaluate.")
    suffix = "" if settings.bounds == "interval" else f":{settings.bounds}"
    methods: list[Method] = []
    for figure in figures:
        if figure == ABSOLUTE_WORST_CASE:
            budget = settings.budget
            methods.append(UnderSearch(figure + suffix, settings.bounds, budget=budget, definition={"budget": budget}))
        else:
            methods.append(UnderBounds(figure + suffix, settings.bounds, worst=figure == GREEDY_WORST_CASE))

    def methods_for(model: Model) -> list[Method]:
        if describe(model.env).action_space.choices:
            return methods
        rate = UnderBoxBounds(CERTIFICATION_RATE + suffix, settings.bounds)
        asked = [rate if method.label == rate.label else method for method in methods]
        return [rate] if tuple(figures) == CERTIFICATES else asked  # the default asks only for what applies

    greedy = [_acting(with_inputs_checked(model, settings.max_steps), "greedy") for model in models]
    return _plan(EvaluationPlan(settings, device, threat), greedy, methods_for, grid, {"actions": "greedy"})


def _plan(
    plan: EvaluationPlan,
    models: Sequence[Model],
    methods_for: Callable[[Model], Sequence[Method]],
    grid: TypedGrid,
    rules: dict[str, Any],
) -> EvaluationPlan:
    settings, device, threat = plan.settings, plan.device, plan.threat.label
    if "seed" in settings.model_fields_set and any(family(model.env.id) == "procgen" for model in models):
        log.warning("--seed changes nothing on Procgen, where an episode is a level. Use --start-level.")
    grids = [_grid_of(model, grid, threat) if methods_for(model) or grid else [] for model in models]
    refusals, checked_on = plan.manifest.inapplicable, torch.device("cpu") if settings.cluster else device
    for model, sizes in zip(models, grids, strict=True):
        clean = _add_model(plan, model, rules)
        for method in methods_for(model):
            plan.manifest.identity["attacks"][method.label] = method.definition
            try:
                with repeatable():
                    method.check(replace(clean, method=method, grid=tuple(sizes) or (0,), device=checked_on))
            except UnsupportedError as error:
                refusals.append(Inapplicable(model.env.id, model.name, method.label, str(error), threat))
                continue
            for eps in sizes:
                plan.cells[Cell(model.env.id, model.name, method.label, eps, threat)] = replace(
                    clean, method=method, grid=(eps,)
                )
    if refusals and len(refusals) == sum(len(methods_for(model)) for model in models):
        raise UnsupportedError(refusals[0].message)
    for refusal in refusals:
        log.warning(refusal.message)
    plan.manifest.asked = {cell: [settings.episodes] for cell in plan.cells}
    return plan


def _grid_of(model: Model, grid: TypedGrid, threat: str) -> Sequence[float]:
    if grid is not None:
        return [eps for eps in parse_grid(grid, model.env.eps_unit if threat == LINF else "raw") if eps]  # 0 is clean
    if threat != LINF:
        raise UsageError(f"There is no default eps for the threat {threat}. Give --eps.")
    if model.eps is None and model.env.eps_unit:
        raise UsageError(f"With --eps-unit {model.env.eps_unit} there is no default eps for {model.name}. Give --eps.")
    return [float(eps) for eps in model.eps or DEFAULT_GRID]


def _add_model(plan: EvaluationPlan, model: Model, shared_rules: dict[str, Any]) -> Job:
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
    found, subject = model_fingerprint(model), Subject(env.id, model.name)
    same_weights = plan.manifest.identity["models"].setdefault(model_key(model.name, env.id), weights) == weights
    if not same_weights or change_between(plan.manifest.fingerprints.setdefault(subject, found), found):
        raise UsageError(f"Two different models are called {model.name}. Name them, as in --model a=x.pt b=y.pt.")
    if env.source:
        game = env.source.fingerprint
        if change_between(plan.manifest.fingerprints.setdefault(Subject(env.id), game), game):
            raise UsageError(f"Two different games are called {env.id}. Evaluate them apart.")
    held = suites_under(plan.threat.threat, GameKind.of(describe(env)))
    plan.manifest.suites += [StoredSuite(env.id, name, attacks, plan.threat.label) for name, attacks in held.items()]
    about = dict(model.about)
    if env.eps_unit == "std" and env.normaliser:
        about["box"] = hashlib.sha256(repr(env.normaliser.deviation).encode()).hexdigest()[:8]
    plan.manifest.about[model_key(model.name, env.id)] = {
        key: value for key, value in about.items() if value or value == 0
    }
    job = Job(
        model, UnderAttack(), (0,), range(first, first + settings.episodes), max_steps, plan.device, settings.cache
    )
    plan.cells[Cell(env.id, model.name, CLEAN, 0.0, plan.threat.label)] = job
    return job
