"""From the names that users type to attacks."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from robustbench_rl import factories
from robustbench_rl.attacks import apgd
from robustbench_rl.attacks.apgd import APGD
from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.critic import CriticAttack
from robustbench_rl.attacks.director.attack import Director
from robustbench_rl.attacks.episode import EpisodeAttack
from robustbench_rl.attacks.lookahead import Lookahead
from robustbench_rl.attacks.mad import MAD
from robustbench_rl.attacks.noise import UniformNoise
from robustbench_rl.attacks.options import AttackOptions, Entry, bundled_suites, read_suite, split_options
from robustbench_rl.attacks.pgd import PGD, RI_FGSM_STEP
from robustbench_rl.attacks.restarts import lowest_scored_action
from robustbench_rl.attacks.square import Square
from robustbench_rl.attacks.steering import Steer
from robustbench_rl.envs.action_space import ActionSpace, Box, Discrete
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.fingerprints import Fingerprint, fingerprint
from robustbench_rl.user_code import is_reference

AnyAttack = Attack | EpisodeAttack

_RI_FGSM = PGD(steps=1, step_size=RI_FGSM_STEP, relative=False, clean_start=False)

ATTACKS: dict[str, Any] = {
    "fgsm": PGD(steps=1, step_size=1.0),
    "pgd": PGD(steps=30, step_size=0.1),
    "ri-fgsm": _RI_FGSM,
    "ri-fgsm-multi": dataclasses.replace(_RI_FGSM, restarts=1000),
    "ri-fgsm-multi-t": dataclasses.replace(_RI_FGSM, restarts=1000, merit=lowest_scored_action),
    "random": UniformNoise(),
    "apgd-ce": APGD(goal=apgd.against_action),
    "apgd-margin": APGD(goal=apgd.by_margin),
    "apgd-t": APGD(goal=apgd.to_target, merit=lowest_scored_action),
    "minbest": APGD(goal=apgd.against_action, clean_start=True),
    "minq": APGD(goal=apgd.by_regret, clean_start=True, merit=lowest_scored_action),
    "square": Square(),
    "effect": Steer(),
    "lookahead": Lookahead(),
    "mad": MAD(),
    "critic": CriticAttack(),
    "director": Director(),
}


class NamedAttack(NamedTuple):
    label: str  # as result files show it; includes each setting that is not the default
    attack: AnyAttack
    definition: dict[str, Any]  # changes whenever the same label would mean another attack
    fingerprint: Fingerprint | None = None  # of a user's attack
    only_for: type[ActionSpace] | None = None  # where a suite has another list for other actions

    def is_for(self, actions: ActionSpace) -> bool:
        return self.only_for is None or isinstance(actions, self.only_for)


def resolve_attacks(
    requests: Iterable[str | AnyAttack | NamedAttack], options: AttackOptions | None = None
) -> list[NamedAttack]:
    """Expand names, suites, suite files and factories. `options` go to each attack that has them."""
    overrides = options.plain() if options else {}
    found: list[NamedAttack] = []
    unused = set(overrides)
    for request in requests:
        for item, only_for in _expand(request):
            named = item if isinstance(item, NamedAttack) else _built_in(item, overrides)
            if isinstance(item, Entry):
                unused -= named.definition.keys()
            twin = next((at for at, other in enumerate(found) if _alike(named, other)), None)
            if twin is None:
                found.append(named._replace(only_for=only_for))
            elif found[twin].only_for is not only_for:
                found[twin] = found[twin]._replace(only_for=None)
    if unused:
        raise UsageError(f"None of these attacks has the setting {min(unused)}. Leave it out.")
    return [_told_apart(named, [other for other in found if other.label == named.label]) for named in found]


def _alike(first: NamedAttack, second: NamedAttack) -> bool:
    return (first.label, first.definition, first.fingerprint) == (second.label, second.definition, second.fingerprint)


def _told_apart(named: NamedAttack, namesakes: list[NamedAttack]) -> NamedAttack:
    """Attacks of one class get the settings in which they differ, or failing that a number."""
    if len(namesakes) == 1:
        return named
    settings = [_simple_settings(each.attack) for each in namesakes]
    differing = [key for key in settings[0] if len({each.get(key) for each in settings}) > 1]
    marks = [":".join(f"{key}={each.get(key)}" for key in differing) for each in settings]
    if len(set(marks)) < len(marks):
        marks = [str(number) for number in range(1, len(marks) + 1)]
    mark = next(mark for mark, each in zip(marks, namesakes, strict=True) if each is named)
    return named._replace(label=f"{named.label}:{mark}")


def _simple_settings(attack: AnyAttack) -> dict[str, str]:
    numbers = {key: value for key, value in vars(attack).items() if getattr(value, "ndim", None) == 0}
    plain = {key: value for key, value in vars(attack).items() if isinstance(value, int | float | str)}
    return {key: f"{float(value):.6g}" for key, value in numbers.items()} | {key: ascii(v) for key, v in plain.items()}


@cache
def step_attack(request: str) -> Attack:
    """One of ours by its name and settings, for an episode attack to use."""
    attack = _built_in(Entry.parse(split_options(request), f"Attack {request}"), {}).attack
    if not isinstance(attack, Attack):
        raise UsageError(f"{request} attacks whole episodes, so a simulator cannot play it. Name one such as pgd.")
    return attack


def _expand(request: str | AnyAttack | NamedAttack) -> Iterator[tuple[Entry | NamedAttack, type[ActionSpace] | None]]:
    if isinstance(request, NamedAttack):
        yield request, None
    elif isinstance(request, AnyAttack):
        yield _own(request, type(request).__name__, {}), None
    elif path := Path(request) if request.lower().endswith(".toml") else bundled_suites().get(request.lower()):
        suite = read_suite(path)
        yield from ((entry, Discrete if suite.box_attacks else None) for entry in suite.attacks)
        yield from ((entry, Box) for entry in suite.box_attacks or ())
    elif is_reference(request) and _normal(request.split(":")[0]) not in ATTACKS:
        made = factories.call_factory(request)
        if not isinstance(made.value, AnyAttack):
            raise UsageError(
                f"{request} gave a {type(made.value).__name__}. It must be a robustbench_rl.Attack or EpisodeAttack."
            )
        yield _own(made.value, made.name, {"source": made.source_hash}), None
    elif request.lower() != "none":
        yield Entry.parse(split_options(request), f"Attack {request}"), None


def _normal(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _built_in(entry: Entry, overrides: dict[str, Any]) -> NamedAttack:
    name, written = _normal(entry.name), entry.plain()
    if name not in ATTACKS:
        raise unknown("attack", entry.name, [*ATTACKS, *bundled_suites()])
    default = ATTACKS[name]
    settable = [key for key in AttackOptions.model_fields if hasattr(default, key)]
    if extra := written.keys() - {"name", *settable}:
        raise UsageError(f"The attack {name} has no setting {min(extra)}. Leave it out.")
    values = {key: (overrides | written).get(key, getattr(default, key)) for key in settable}
    changed = [f"{key}={value:.10g}" for key, value in values.items() if value != getattr(default, key)]
    return NamedAttack(":".join([name, *changed]), dataclasses.replace(default, **values), values)


def _own(attack: AnyAttack, fallback_label: str, definition: dict[str, Any]) -> NamedAttack:
    label = str(getattr(attack, "name", fallback_label))
    if _normal(label.split(":")[0]) in (*ATTACKS, *bundled_suites()):
        label = f"own-{label}"  # never to be mistaken for the benchmark's attack of that name
    settings = {key: repr(value) for key, value in vars(attack).items() if isinstance(value, int | float | str)}
    return NamedAttack(label, attack, settings | definition, fingerprint(attack))
