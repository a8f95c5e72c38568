"""The table of our defences, by the names that users type. Imports no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, NamedTuple

from robustbench_rl.errors import unknown

if TYPE_CHECKING:
    from robustbench_rl.training.defences.base import Defence

NO_DEFENCE = "none"


class DefenceEntry(NamedTuple):
    place: str  # file:Class in this folder, imported only when it is used
    worst_case: Literal["attack", "bounds"]
    settings: tuple[str, ...] = ()  # passed to the class
    learner: str | None = None  # one that needs no rewards has a learner of its own, in place of the agent's


DEFENCES = {
    "at": DefenceEntry("adversarial:Adversarial", "attack"),
    "radial": DefenceEntry("radial:Radial", "bounds"),
    "distill": DefenceEntry("distill:Distill", "bounds", ("margin_scale", "gap_floor"), learner="distill"),
}


def known_defence(name: str) -> str:
    if name.endswith(")"):  # how a defence of the user's own is recorded: Mine(weight=2)
        return name
    if name.lower() not in (NO_DEFENCE, *DEFENCES):
        raise unknown("robust loss", name, DEFENCES, f"Choose {', '.join(DEFENCES)} or file.py:Defence.")
    return name.lower()


def make_defence(name: str, settings: object) -> "Defence":
    entry = DEFENCES[name]
    return resolve_name(f"{__package__}.{entry.place}")(*(getattr(settings, key) for key in entry.settings))


def own_learner(name: object) -> str | None:
    return DEFENCES[name].learner if isinstance(name, str) and name in DEFENCES else None


def adds_to_standard_loss(name: object) -> bool:
    """Whether the agent's own learner trains with it. Only then is there an anchor, pacing or a guard."""
    return name != NO_DEFENCE and not own_learner(name)


def worst_case_from(name: str) -> str | None:
    """None for a user's defence, which may ask for either."""
    return DEFENCES[name].worst_case if name in DEFENCES else None
