"""train.json: what a run's folder was started with, so that nothing else goes on in it."""

from pathlib import Path
from typing import Any

from robustbench_rl.errors import UsageError
from robustbench_rl.files import read_json
from robustbench_rl.fingerprints import Fingerprint, changes_between
from robustbench_rl.schema import differences
from robustbench_rl.training.settings.options import TRAIN_FORMAT
from robustbench_rl.training.settings.shared import Settings

MANIFEST = "train.json"


def stored_format(folder: Path | None) -> int | None:
    """That of the run which the folder holds."""
    stored = read_json(folder / MANIFEST, TRAIN_FORMAT) if folder else None
    return stored["format"] if stored else None


def checked_manifest(
    folder: Path, identity: dict[str, Any], settings: Settings, fingerprints: dict[str, Fingerprint]
) -> dict[str, Any]:
    """The manifest to write. Raises UsageError if the folder holds another run or model."""
    request = identity | {"settings": settings.plain()}
    if stored := read_json(folder / MANIFEST, TRAIN_FORMAT):
        unset = {key: field.default for key, field in type(settings).model_fields.items()}
        stored["settings"] = unset | stored["settings"]  # an older run lacks the newer keys
        stored["settings"]["steps"] = max(stored["settings"]["steps"], settings.steps)  # more is welcome
        edited = changes_between(stored.pop("fingerprints", {}), fingerprints)
        if changes := differences(stored, request) or edited:
            raise UsageError(f"{folder} holds another run ({'; '.join(changes)}). Choose another --out.")
    elif (folder / "model.toml").exists():
        raise UsageError(f"{folder} already holds a model, which training would replace. Choose another --out.")
    return request | {"fingerprints": fingerprints}
