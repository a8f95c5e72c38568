"""A plan: every cell that a command asks for, checked before anything runs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from robustbench_rl.agents.policy import SampledPolicy
from robustbench_rl.attacks.registry import NamedAttack
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.jobs import Job, Method
from robustbench_rl.evaluation.settings import CertifySettings, EvalSettings, PlaySettings
from robustbench_rl.evaluation.store import model_key
from robustbench_rl.evaluation.under_attack import Unattacked, under_attack
from robustbench_rl.evaluation.under_bounds import UnderBounds, UnderSearch
from robustbench_rl.leaderboard import columns
from robustbench_rl.leaderboard.columns import Cell, Inapplicable
from robustbench_rl.schema import differences
from robustbench_rl.zoo.model import Model

log = logging.getLogger(__name__)

_RANDOM_PLAYER_STEPS = 8000  # roughly, for each model


@dataclass
class EvaluationPlan:
    settings: PlaySettings
    device: torch.device
    cells: dict[Cell, Job] = field(default_factory=dict)  # each job holds all the cell's episodes
    identity: dict[str, dict[str, Any]] = field(default_factory=lambda: {"envs": {}, "models": {}, "attacks": {}})
    inapplicable: list[Inapplicable] = field(default_factory=list)


def plan_attacks(
    models: Sequence[Model],
    attacks: Sequence[NamedAttack],
    grid: Sequence[float],
    settings: EvalSettings,
    device: torch.device,
) -> EvaluationPlan:
    for attack in attacks:
        if attack.label.split(":")[0] in (columns.CLEAN, columns.WORST, *columns.CERTIFICATES):
            raise UsageError(f"The name '{attack.label}' has a meaning in result files. Rename the attack.")
    if settings.actions == "sampled":
        if valued := [model.name for model in models if model.agent in ("dqn", "iqn")]:
            log.warning(f"Q-values are not logits: sampling from those of {', '.join(valued)} is close to random play.")
        models = [replace(model, policy=SampledPolicy(model.policy)) for model in models]
    methods = [
        under_attack(
            label,
            attack,
            precision=settings.precision,
            skip_certified=settings.skip_certified,
            whole_pixels=settings.whole_pixels,
            definition=definition | {"precision": settings.precision},
        )
        for label, attack, definition in attacks
    ]
    rules: dict[str, Any] = {"actions": settings.actions}
    if settings.whole_pixels:
        rules["whole_pixels"] = True
        if fractional := [model.name for model in models if not describe(model.env).in_bytes]:
            raise UsageError(
                f"{fractional[0]} does not see whole pixel values even when clean. Leave out --whole-pixels."
            )
    return _plan(models, methods, grid, settings, device, rules)


def plan_certificates(
    models: Sequence[Model],
    figures: Sequence[str],
    grid: Sequence[float],
    settings: CertifySettings,
    device: torch.device,
) -> EvaluationPlan:
    suffix = "" if settings.bounds == "interval" else f":{settings.bounds}"
    methods: list[Method] = []
    for figure in figures:
        if figure == columns.ABSOLUTE_WORST_CASE:
            budget = settings.budget
            methods.append(UnderSearch(figure + suffix, settings.bounds, budget=budget, definition={"budget": budget}))
        else:
            methods.append(UnderBounds(figure + suffix, settings.bounds, worst=figure == columns.GREEDY_WORST_CASE))
    return _plan(models, methods, grid, settings, device, {"actions": "greedy"})


def _plan(
    models: Sequence[Model],
    methods: Sequence[Method],
    grid: Sequence[float],
    settings: PlaySettings,
    device: torch.device,
    rules: dict[str, Any],
) -> EvaluationPlan:
    plan = EvaluationPlan(settings, device)
    plan.identity["attacks"] = {method.label: method.definition for method in methods}
    refusals = plan.inapplicable
    for model in models:
        clean = _add_model(plan, model, rules)
        for method in methods:
            try:
                with repeatable():
                    method.check(
                        replace(clean, method=method, device=torch.device("cpu") if settings.cluster else device)
                    )
            except UnsupportedError as error:
                refusals.append(Inapplicable(model.env.id, model.name, method.label, str(error)))
                continue
            for eps in grid:
                if eps > 0:  # at 0 it is the clean row
                    plan.cells[Cell(model.env.id, model.name, method.label, eps)] = replace(
                        clean, method=method, grid=(eps,)
                    )
    if refusals and len(refusals) == len(models) * len(methods):
        raise UnsupportedError(refusals[0].message)
    for refusal in refusals:
        log.warning(refusal.message)
    return plan


def _add_model(plan: EvaluationPlan, model: Model, shared_rules: dict[str, Any]) -> Job:
    """Add the model's clean cell, and return its job."""
    env, settings = model.env, plan.settings
    seed_name, first = settings.first_seed(env.id)
    max_steps = settings.max_steps or describe(env).max_steps
    rules = {seed_name: first, "max_steps": max_steps, **shared_rules}
    rules |= {key: value for key, value in env.plain().items() if key in ("low", "high")}
    if changes := differences(plan.identity["envs"].setdefault(env.id, rules), rules):
        raise UsageError(
            f"{model.name} scales {env.id} differently from the other models ({changes[0]}). Evaluate it apart."
        )
    weights: dict[str, Any] = {"weights": model.sha256, "preprocessing": env.preprocessing, "frames": env.frames}
    weights |= {"effects": list(env.effects)} if env.effects else {}
    if plan.identity["models"].setdefault(model_key(model.name, env.id), weights) != weights:
        raise UsageError(f"Two different models are called {model.name}. Name them, as in --model a=x.pt b=y.pt.")
    random_games = max(_RANDOM_PLAYER_STEPS // describe(env).typical_steps, 4)
    clean = Unattacked(compared=range(first, first + random_games))
    job = Job(model, clean, (0,), range(first, first + settings.episodes), max_steps, plan.device, settings.cache)
    plan.cells[Cell(env.id, model.name, columns.CLEAN, 0.0)] = job
    return job
