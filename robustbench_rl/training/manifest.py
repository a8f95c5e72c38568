"""train.json: what a run's folder was started with, so that nothing else goes on in it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustbench_rl.errors import UsageError
from robustbench_rl.files import read_json
from robustbench_rl.fingerprints import Fingerprint, changes_between
from robustbench_rl.schema import differences
from robustbench_rl.training.settings.options import TRAIN_FORMAT
from robustbench_rl.training.settings.shared import Settings

MANIFEST = "train.json"
_NEVER_PRESET = ("seed", "robust", "eps", "eps_start")


def stored_format(folder: Path | None) -> int | None:
    """That of the run which the folder holds."""
    stored = read_json(folder / MANIFEST, TRAIN_FORMAT) if folder else None
    return stored["format"] if stored else None


def as_stored(folder: Path, settings: Settings, chosen: Collection[str]) -> Settings:
    """`settings`, with the defaults that the folder's run was started with. The user's choices stay, to be compared."""
    stored = read_json(folder / MANIFEST, TRAIN_FORMAT)
    if not stored or not stored["settings"].keys() <= type(settings).model_fields.keys():
        return settings
    choices = {*chosen, *stored.get("chosen", ()), *_NEVER_PRESET} & type(settings).model_fields.keys()
    with suppress(UsageError):  # it is another run, which `checked_manifest` will say
        return settings.parse(stored["settings"] | {key: getattr(settings, key) for key in choices}, MANIFEST)
    return settings


def checked_manifest(
    folder: Path,
    identity: dict[str, Any],
    settings: Settings,
    chosen: Collection[str],
    fingerprints: dict[str, Fingerprint],
) -> dict[str, Any]:
    """The manifest to write. Raises UsageError if the folder holds another run or model."""
    request = identity | {"settings": settings.plain()}
    if stored := read_json(folder / MANIFEST, TRAIN_FORMAT):
        unset = {key: field.default for key, field in type(settings).model_fields.items()}
        stored["settings"] = unset | stored["settings"]  # an older run lacks the newer keys
        stored["settings"]["steps"] = max(stored["settings"]["steps"], settings.steps)  # more is welcome
        chosen = {*chosen, *stored.pop("chosen", ())}
        edited = changes_between(stored.pop("fingerprints", {}), fingerprints)
        if changes := differences(stored, request) or edited:
            raise UsageError(f"{folder} holds another run ({'; '.join(changes)}). Choose another --out.")
    elif (folder / "model.toml").exists():
        raise UsageError(f"{folder} already holds a model, which training would replace. Choose another --out.")
    return request | {"chosen": sorted(chosen), "fingerprints": fingerprints}
