"""The format of each kind of stored record, and the migration of older ones. No other module knows a format number."""

import re
import reprlib
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from robustbench_rl import seeds
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.catalogue import LINF, dedicated_learner

Values = dict[str, Any]

# docs/development.md says what each format brought.
NEWEST = {
    "card": 4, "suite": 2, "recipe": 2, "evaluation": 4, "leaderboard": 4, "learned": 1, "train": 3, "checkpoint": 2,
    "rollouts": 1, "verdict": 2, "curriculum": 3, "scores": 1, "study": 1, "study run": 1,
}  # fmt: skip


def stamped(kind: str, values: Mapping[str, Any]) -> Values:
    return {"format": NEWEST[kind], **values}


def migrated(kind: str, stored: Mapping[str, Any], path: Path) -> Values:
    """The record as this release would have written it, without its format number."""
    values = dict(stored)
    found = values.pop("format", 1)
    if type(found) is not int or found < 1:
        raise UsageError(f"{path}: format = {reprlib.repr(found)} is not valid. It must be a whole number from 1.")
    if found > NEWEST[kind]:
        raise UsageError(
            f"{path} has format {found}, and this version reads up to {NEWEST[kind]}. Upgrade robustbench-rl."
        )
    try:
        return _MIGRATIONS[kind](values, found) if kind in _MIGRATIONS else values
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it.") from None


@cache
def _earlier_defaults() -> Values:
    return tomllib.loads(Path(__file__).with_name("earlier_defaults.toml").read_text(encoding="utf-8"))


def _resolved(agent: str, settings: Values) -> Values:
    """Every setting of a training run, of which older records hold only some."""
    tables, learner = _earlier_defaults()["settings"], dedicated_learner(settings.get("robust")) or agent.lower()
    return tables["any"] | tables.get(learner, {}) | settings


def _card(card: Values, found: int) -> Values:
    history = []
    for entry in card.get("history", ()):
        settings = entry.get("settings", {})
        if found < 3 and "FELL SHORT" in str(entry.get("note")):  # only the note held the verdict
            reached = re.search(r"it reached eps (\S+) of", entry["note"])
            entry = entry | {"fell_short_at": reached[1] if reached else settings.get("eps")}
        history.append(entry | {"settings": _resolved(str(card.get("agent")), settings)})
    return card | {"history": history}


def _train(run: Values, found: int) -> Values:
    return {"chosen": [], "fingerprints": {}} | run | {"settings": _resolved(run["agent"], run["settings"])}


def _curriculum(run: Values, found: int) -> Values:
    """An older folder gets the `presets` of its release, from which its phases' `defaults` follow."""
    if found >= 3:
        resolved = {loss: _resolved(run["agent"], values) for loss, values in run["defaults"].items()}
        return run | {"defaults": resolved}
    result = {
        "chosen": [],
        "fingerprints": run.pop("fingerprints", {}),
        "presets": dict(_earlier_defaults()["presets"]),
    }
    result |= {key: run.pop(key) for key in ("parent", "agent", "env")}
    result["presets"]["settings"] = _earlier_defaults()["settings"]
    if found == 1:  # no anchor, pacing or guard, and phases of one length
        falling = {"kappa": 1.0, "kappa_end": 0.5} if run["variant"] in ("at", "ncl") else {}
        result["presets"]["phase"] = {
            "any": {"any": {"steps": 50_000}},
            "dqn": {"at": falling if result["agent"] == "dqn" else {}},
        }
        result["seeds"] = list(seeds.SELECTION[: run["score"]["episodes"]])
    return result | {"recipe": run}


def _evaluation(run: Values, found: int) -> Values:
    precisions = {label: attack.pop("precision", None) for label, attack in run["attacks"].items()}
    users_attacks = {entry["attack"] for entry in run.get("fingerprints", ())}
    for cell in run["cells"]:
        cell.setdefault("threat", LINF)
        cell.setdefault("precision", precisions.get(cell["attack"]))
        if found < 3:
            cell["foresight"] = cell["attack"].startswith("lookahead") or cell["attack"] in users_attacks
    return run


_MIGRATIONS = {"card": _card, "train": _train, "curriculum": _curriculum, "evaluation": _evaluation}


def migrated_weights(stored: Values, current: Mapping[str, Any]) -> Values:
    """A checkpoint's modules, for a learner whose own are `current`."""
    # Runs that did not save a defence's networks did not train them either.
    weights = {key: value for key, value in current.items() if key.startswith("hardening.defence_networks.")} | stored
    if (key := "curiosity.source.observations.moments") in current and key not in stored:
        count, mean, variance = (
            weights.pop(f"curiosity.source.{name}").double() for name in ("count", "mean", "variance")
        )
        weights[key] = moments = current[key].clone()
        moments[0], moments[1], moments[2] = count, count * mean, count * (variance + mean**2)
    return weights
