"""Reading and writing stored records. Each carries the format of its kind, and is migrated as it is read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.files import write_atomically
from robustbench_rl.schema import read_toml
from robustbench_rl.specs.migrate import migrated, stamped

if TYPE_CHECKING:
    from torch import Tensor


def write_json(kind: str, path: Path, values: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(stamped(kind, values), indent=2) + "\n")


def read_json(kind: str, path: Path) -> dict[str, Any] | None:
    """The migrated record, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        values["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or choose another --out.") from None
    return migrated(kind, values, path)


def read_stored_toml(kind: str, path: Path, names_in: str = "") -> dict[str, Any]:
    return migrated(kind, read_toml(path, names_in), path)


def read_recipe(reference: str, bundled: Mapping[str, Path]) -> dict[str, Any]:
    """The unvalidated contents of a bundled recipe or a file, to which flags may still be added."""
    path = bundled.get(reference.lower(), Path(reference))
    if not path.suffix and not path.is_file():
        raise unknown("recipe", reference, bundled)
    return read_stored_toml("recipe", path)


def serialise(tensors: "Mapping[str, Tensor]", metadata: dict[str, str] | None = None) -> bytes:
    """The tensors in the safetensors format. Tied weights are stored once for each name."""
    from safetensors.torch import save

    return save({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}, metadata)


def write_stored_tensors(kind: str, path: Path, tensors: "Mapping[str, Tensor]", metadata: Mapping[str, Any]) -> None:
    write_atomically(path, serialise(tensors, {key: str(value) for key, value in stamped(kind, metadata).items()}))


def read_stored_tensors(kind: str, path: Path, remedy: str) -> "tuple[dict[str, Tensor], dict[str, str]]":
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = migrated(kind, file.metadata() | {"format": int(file.metadata()["format"])}, path)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, metadata  # noqa: SIM118  (not a dict)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). {remedy}") from None
