"""From the names that users type to attacks."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product, starmap
from pathlib import Path
from typing import Any, NamedTuple

from robustbench_rl.attacks.base import AnyAttack, Attack
from robustbench_rl.envs.registry import EnvInfo, can_be_copied
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.spaces.base import SPACES
from robustbench_rl.specs.attacks import (
    AttackOptions,
    AttackRequest,
    bundled_suites,
    names_a_file,
    read_suite,
    split_options,
    suites,
)
from robustbench_rl.specs.catalogue import ATTACKS
from robustbench_rl.threats.base import Threat
from robustbench_rl.threats.choices import Choice, ObservationChoice
from robustbench_rl.threats.linf import Linf
from robustbench_rl.user_code.fingerprints import Fingerprint, fingerprint
from robustbench_rl.user_code.imports import call_factory, is_call

_PLANNERS = ("beam", "rollout")
_FOR_SETTINGS = ("greedy", "fixed")
_SHORT_EPISODE = 64  # steps


class GameKind(NamedTuple):
    """All that decides which of a suite's attacks a game gets."""

    space: str
    planner: str  # which of _PLANNERS suits it, if any
    is_short: bool = False

    @classmethod
    def of(cls, env: EnvInfo) -> "GameKind":
        """Both go back too often for a game without snapshots. On images, beam costs much more and finds no more."""
        planner = "rollout" if len(env.obs_shape) > 1 and env.action_space.choices else "beam"
        return cls(
            env.action_space.name, planner if can_be_copied(env.spec) else "", env.typical_steps <= _SHORT_EPISODE
        )


_GAME_KINDS = frozenset(starmap(GameKind, product(SPACES, ("", *_PLANNERS), (False, True))))


class NamedAttack(NamedTuple):
    label: str  # as result files show it; includes each setting that is not the default
    attack: AnyAttack
    definition: dict[str, Any]  # changes whenever the same label would mean another attack
    fingerprint: Fingerprint | None = None  # of a user's attack
    games: frozenset[GameKind] = _GAME_KINDS  # fewer where a suite has another list for other games
    only_for_standard: bool = False  # whether nothing but that suite asks for it

    def is_for(self, env: EnvInfo) -> bool:
        return self.games == _GAME_KINDS or GameKind.of(env) in self.games


def resolve_attacks(
    requests: Iterable[str | AnyAttack | NamedAttack],
    options: AttackOptions | None = None,
    threat: Threat | None = None,
) -> list[NamedAttack]:
    """Expand names, suites, suite files and factories. `options` go to each attack that has them."""
    overrides = options.plain() if options else {}
    found: list[NamedAttack] = []
    unused = set(overrides)
    for request in requests:
        is_standard = isinstance(request, str) and request.lower() == "standard"
        for item, games in _expand(request, threat or Linf()):
            named = item if isinstance(item, NamedAttack) else _built_in(item, overrides)
            if isinstance(item, AttackRequest):
                unused -= named.definition.keys()
            twin = next((at for at, other in enumerate(found) if _alike(named, other)), None)
            named = named._replace(games=frozenset(games), only_for_standard=is_standard)
            if twin is None:
                found.append(named)
            else:
                only_for_standard = named.only_for_standard and found[twin].only_for_standard
                found[twin] = named._replace(games=named.games | found[twin].games, only_for_standard=only_for_standard)
    if unused:
        raise UsageError(f"None of these attacks has the setting {min(unused)}. Leave it out.")
    return [_with_distinct_label(named, [other for other in found if other.label == named.label]) for named in found]


def _alike(first: NamedAttack, second: NamedAttack) -> bool:
    return (first.label, first.definition, first.fingerprint) == (second.label, second.definition, second.fingerprint)


def _with_distinct_label(named: NamedAttack, namesakes: list[NamedAttack]) -> NamedAttack:
    """Tell apart attacks of one class, by the settings in which they differ or else by a number."""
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
    """The built-in step attack that a request such as `pgd:steps=10` names."""
    attack = _built_in(AttackRequest.parse(split_options(request), f"Attack {request}"), {}).attack
    if not isinstance(attack, Attack):
        raise UsageError(f"{request} attacks whole episodes, so a simulator cannot play it. Name one such as pgd.")
    if getattr(attack, "source", "") != "":
        raise UsageError(f"{request} needs another model, which only evaluate and watch can load.")
    return attack


def suites_under(threat: Threat, game: GameKind) -> dict[str, tuple[str, ...]]:
    """Under another threat than L-infinity on every step there is only `standard`, with the attacks that apply."""
    found, is_rationed = suites(game.space), threat.is_rationed(game.space)
    # Only beam weighs a strike now against one later, and in a short game it is cheap even on images.
    planner = "beam" if game.planner and game.is_short and (is_rationed or isinstance(threat, Choice)) else game.planner
    standard = tuple(name for name in found["standard"] if name not in _PLANNERS or name == planner)
    if isinstance(threat, Linf) and not is_rationed:
        return found | {"standard": standard}
    if isinstance(threat, Choice):
        too_dear = isinstance(threat, ObservationChoice) and planner != "beam"  # to try every setting in every future
        standard = (*_FOR_SETTINGS, *standard * (not too_dear))
    usable = (name for name in standard if ATTACKS[name].make()._works_under(threat, game.space))
    return {"standard": tuple(usable) or ("random",)}


def _expand(
    request: str | AnyAttack | NamedAttack, threat: Threat
) -> Iterator[tuple[AttackRequest | NamedAttack, Iterable[GameKind]]]:
    """Each attack, with the kinds of game that it is asked for."""
    if isinstance(request, NamedAttack):
        yield request, _GAME_KINDS
    elif isinstance(request, AnyAttack):
        yield _users_attack(request, type(request).__name__, {}), _GAME_KINDS
    elif request.lower() == "standard":
        for game in sorted(_GAME_KINDS, reverse=True):
            yield from ((AttackRequest(name=name), [game]) for name in suites_under(threat, game)["standard"])
    elif path := Path(request) if names_a_file(request, ".toml") else bundled_suites().get(request.lower()):
        suite = read_suite(path)
        yield from (
            (entry, [game]) for game in sorted(_GAME_KINDS, reverse=True) for entry in suite.attacks_for(game.space)
        )
    elif is_call(request) and _normal(request.split(":")[0]) not in ATTACKS:
        made = call_factory(request, AnyAttack, "Attack or EpisodeAttack")
        yield _users_attack(made.value, made.name, {"source": made.source_hash}), _GAME_KINDS
    elif request.lower() != "none":
        yield AttackRequest.parse(split_options(request), f"Attack {request}"), _GAME_KINDS


def _normal(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _built_in(entry: AttackRequest, overrides: dict[str, Any]) -> NamedAttack:
    name, written = _normal(entry.name), entry.plain()
    if name not in ATTACKS:
        raise unknown("attack", entry.name, [*ATTACKS, *bundled_suites()])
    default = ATTACKS[name].make()
    settable = [key for key in AttackOptions.model_fields if hasattr(default, key)]
    if extra := written.keys() - {"name", *settable}:
        raise UsageError(f"The attack {name} has no setting {min(extra)}. Leave it out.")
    values = {key: (overrides | written).get(key, getattr(default, key)) for key in settable}
    texts = {key: value if isinstance(value, str) else f"{value or 0:.10g}" for key, value in values.items()}
    changed = [f"{key}={texts[key]}" for key, value in values.items() if value != getattr(default, key)]
    return NamedAttack(":".join([name, *changed]), dataclasses.replace(default, **values), values)


def _users_attack(attack: AnyAttack, fallback_label: str, definition: dict[str, Any]) -> NamedAttack:
    arguments = re.search(r":\w+=.*", fallback_label)
    label = f"{attack.name}{arguments[0] if arguments else ''}" if hasattr(attack, "name") else fallback_label
    if _normal(label.split(":")[0]) in (*ATTACKS, *bundled_suites()):
        label = f"own-{label}"  # never to be mistaken for the benchmark's attack of that name
    settings = {key: repr(value) for key, value in vars(attack).items() if isinstance(value, int | float | str)}
    return NamedAttack(label, attack, settings | definition, fingerprint(attack))
