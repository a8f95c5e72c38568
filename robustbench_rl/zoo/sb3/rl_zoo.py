"""The folders that the RL Zoo writes: ALGO/ENV_1/ENV.zip, with its settings and normaliser in ALGO/ENV_1/ENV/."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustbench_rl.errors import UsageError

_MOST_CONFIG_BYTES = 1 << 16
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs")
_UNSET: tuple[object, ...] = ("", "null", "~", "1", {}, [])


class ZooRun(NamedTuple):
    env_id: str
    normaliser: Path | None
    normalised: bool  # whether its settings say that there was one
    wrappers: list[str]  # the settings that changed the game


def _env_of(folder: Path) -> str | None:
    match = re.fullmatch(r"(.+-v\d+)_\d+(_[0-9a-f-]{36})?", folder.resolve().name)
    return match[1] if match else None


def model_in(folder: Path) -> Path | None:
    env_id = _env_of(folder)
    found = (folder / name for name in (f"{env_id}.zip", "best_model.zip") if env_id)
    return next((path for path in found if path.is_file()), None)


def zoo_run(model: Path) -> ZooRun | None:
    if (env_id := _env_of(model.parent)) is None:
        return None
    folder = model.parent / env_id
    settings = _read_settings(folder / "args.yml") | _read_settings(folder / "config.yml")
    # A periodic checkpoint has statistics of its own.
    own = model.with_name(re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", model.name))
    normaliser = next((path for path in (own, folder / "vecnormalize.pkl") if path != model and path.is_file()), None)
    wrappers = [key for key in _WRAPPER_KEYS if settings.get(key, "") not in _UNSET]
    normalised = str(settings.get("normalize", "false")).lower() != "false"
    normalised &= not re.search(r"norm_obs\W+False", str(settings.get("normalize")), re.IGNORECASE)
    return ZooRun(env_id, normaliser, normalised, wrappers)


def _read_settings(path: Path) -> dict[str, Any]:
    """An OrderedDict's pairs. BaseLoader builds only text, lists and dicts, whatever the tags say."""
    if not path.is_file():
        return {}
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("it is over 64 KiB")
        loaded = yaml.load(path.read_bytes(), yaml.BaseLoader)
        settings = dict(loaded[0] if isinstance(loaded, list) else loaded)
        return {key: _shallow(value) for key, value in settings.items()}
    except (OSError, yaml.YAMLError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise UsageError(f"{path} is not a settings file of the RL Zoo: {error}") from None


def _shallow(value: Any) -> Any:
    """Aliases can make a small file's values huge once they are printed."""
    if isinstance(value, dict):
        return {key: item if isinstance(item, str) else "..." for key, item in value.items()}
    return ["..."] * bool(value) if isinstance(value, list) else value
