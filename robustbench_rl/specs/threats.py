"""The names of threats as users type them and result files show them, and what eps means under each."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from robustbench_rl.eps import EpsRule, as_typed, format_eps, parse_grid
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.specs.catalogue import CORRUPTIONS, LINF, THREATS, help_for

THREAT_HELP = f"What the attacker may do. {help_for(THREATS)} Or file.py:Class."
_SHARE_MARK = ":step-share="

StepShare = Annotated[
    float, Field(gt=0, le=1, description="The attacker may touch at most this share of an episode's steps so far.")
]


def labelled(name: str, step_share: float) -> str:
    """A limit on the steps is part of the threat, so that such rows are never ranked with others."""
    return name if step_share == 1 else f"{name}{_SHARE_MARK}{format_eps(step_share)}"


def name_of(label: str) -> str:
    return label.partition(_SHARE_MARK)[0]


def as_flags(label: str) -> dict[str, str | None]:
    """The flags that ask for this threat."""
    name, _, share = label.partition(_SHARE_MARK)
    return {"threat": None if name == LINF else name, "step_share": share or None}


def known_threat(name: str) -> str:
    if name.endswith(")"):  # how a threat of the user's own is recorded: Mine(weight=2)
        return name
    if (ours := name.strip().lower()) == CORRUPTIONS:
        raise UsageError(
            f"{CORRUPTIONS} stands for several threats, which only evaluate can take. Name one, such as noise."
        )
    if ours not in THREATS:
        raise unknown("threat", name, THREATS, f"Choose {', '.join(THREATS)} or file.py:Class.")
    return ours


def eps_rule(label: str) -> EpsRule:
    """Under a user's threat, eps is a plain number."""
    return THREATS[name].eps if (name := name_of(label)) in THREATS else EpsRule("")


def parse_sizes(values: Iterable[str | float], label: str, eps_unit: str | None) -> list[float]:
    rule = eps_rule(label)
    grid = parse_grid(values, eps_unit if rule.unit is None else "raw", rule.most)
    for eps in grid:
        if eps > rule.most_in(eps_unit) or (rule.whole and not eps.is_integer()):
            raise UsageError(
                f"Under the threat {name_of(label)}, eps is in {rule.unit}. It must be a {'whole ' * rule.whole}number "
                f"up to {format_eps(rule.most)}, not {format_eps(eps)}."
            )
    return grid


def typed_size(eps: float, label: str, eps_unit: str | None) -> str:
    """The text with which a command asks for this eps."""
    return as_typed(eps, eps_unit if eps_rule(label).unit is None else "raw")
