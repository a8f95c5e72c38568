"""The threat that a run trains against: making a user's, and refusing one that the defence or the game cannot have."""

from typing import NamedTuple

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.specs.catalogue import LINF, dedicated_learner, worst_case_from
from robustbench_rl.specs.curriculum import Schedule
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.base import Threat
from robustbench_rl.threats.l2 import L2
from robustbench_rl.threats.linf import Linf
from robustbench_rl.threats.registry import NamedThreat, resolve_threat
from robustbench_rl.user_code.imports import is_call, portable


class ResolvedThreat(NamedTuple):
    setting: str
    flag: str  # as a card's command gives it
    user_threat: NamedThreat | None


def resolve_for_training(request: str | Threat) -> ResolvedThreat:
    named = resolve_threat(request)
    flag = portable(request) if isinstance(request, str) and is_call(request) else named.label
    return ResolvedThreat(named.label, flag, named if named.fingerprint else None)


def threat_of(settings: Settings | Schedule, user_threat: NamedThreat | None) -> NamedThreat:
    return (user_threat or resolve_threat(settings.threat)).with_step_share(settings.step_share)


def refuse_misfit(named: NamedThreat, settings: Settings, env: EnvSpec) -> None:
    if why := named.threat.misfit(describe(env)):
        raise UnsupportedError(f"The threat {named.label} does not fit. {why}")
    if dedicated_learner(settings.robust) and settings.threat != LINF:
        raise UnsupportedError(f"{settings.robust} works only under the threat {LINF}. Use --robust at.")
    if worst_case_from(settings.robust) == "bounds" and not isinstance(named.threat, Linf | L2):
        raise UnsupportedError(f"{settings.robust} needs bounds, which cover only linf and l2. Use --robust at.")
