"""The folders that the RL Zoo writes: ALGO/ENV_1/ENV.zip, with its settings and normaliser in ALGO/ENV_1/ENV/."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.sb3.training_game import Settings, TrainingGame, as_text

_MOST_CONFIG_BYTES = 1 << 16
_MOST_ITEMS = 20
_UNSET: tuple[object, ...] = ("", "null", "~", {}, [])
_READ = ("env", "env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "policy")


class ZooRun(NamedTuple):
    game: TrainingGame
    normaliser: Path | None
    normalised: bool | None  # whether its settings say that there was one; None without settings
    has_settings: bool


def _name_of(folder: Path) -> str | None:
    """The game's id, with a dash for any slash."""
    match = re.fullmatch(r"(.+-v\d+)_\d+(_[0-9a-f-]{36})?", folder.resolve().name)
    return match[1] if match else None


def is_in_rl_zoo(model: Path) -> bool:
    return _name_of(model.parent) is not None


def model_in(folder: Path) -> Path | None:
    name = _name_of(folder)
    found = (folder / file for file in (f"{name}.zip", "best_model.zip") if name)
    return next((path for path in found if path.is_file()), None)


def zoo_run(model: Path) -> ZooRun | None:
    if (name := _name_of(model.parent)) is None:
        return None
    folder = model.parent / name
    arguments, config = _read_settings(folder / "args.yml"), _read_settings(folder / "config.yml")
    # A periodic checkpoint has statistics of its own.
    own = model.with_name(re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", model.name))
    normaliser = next((path for path in (own, folder / "vecnormalize.pkl") if path != model and path.is_file()), None)
    normalize = str(config.get("normalize", "false"))
    normalised = normalize.lower() != "false" and not re.search(r"norm_obs\W+False", normalize, re.IGNORECASE)
    # Only an id that the folder is named for is believed, since a longer one could name a module to import.
    env_id = arguments["env"] if str(arguments.get("env")).replace("/", "-") == name else re.sub("^ALE-", "ALE/", name)
    if ":" in env_id:
        env_id = env_id.rpartition(":")[2]
    wrappers = _wrappers(config.get("env_wrapper")) | _wrappers(config.get("vec_env_wrapper"))
    stack = str(config.get("frame_stack") or wrappers.pop("VecFrameStack", {}).get("n_stack", "1"))
    make = _table(config.get("env_kwargs"), "env_kwargs") | _table(arguments.get("env_kwargs"), "env_kwargs")
    game = TrainingGame(env_id, make, wrappers, int(stack) if stack.isdecimal() and 1 < int(stack[:3]) <= 16 else None)
    return ZooRun(game, normaliser, normalised if config else None, bool(config or arguments))


def _wrappers(listed: Any) -> dict[str, Settings]:
    """Each is the path of a class, or a table from that to its settings."""
    found = {}
    for entry in listed if isinstance(listed, list) else [] if listed is None or listed in _UNSET else [listed]:
        for path, settings in entry.items() if isinstance(entry, dict) else [(entry, "")]:
            found[str(path).rpartition(".")[2]] = _table(settings, "settings")
    return found


def _table(value: Any, what: str) -> Settings:
    if value is None or value in _UNSET:
        return {}
    return as_text(value if isinstance(value, dict) else {what: value})


def _read_settings(path: Path) -> dict[str, Any]:
    """An OrderedDict's pairs. BaseLoader builds only text, lists and dicts, whatever the tags say."""
    if not path.is_file():
        return {}
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("it is over 64 KiB")
        loaded = yaml.load(path.read_bytes(), yaml.BaseLoader)
        settings = dict(loaded[0] if isinstance(loaded, list) else loaded)
        return {key: _shallow(value) for key, value in settings.items() if key in _READ}
    except (OSError, yaml.YAMLError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise UsageError(f"{path} is not a settings file of the RL Zoo: {error}") from None


def _shallow(value: Any, depth: int = 3) -> Any:
    """Aliases can make a small file's values huge once they are printed."""
    if isinstance(value, str) or not depth:
        return value[:200] if isinstance(value, str) else "..."
    if isinstance(value, dict):
        return {key: _shallow(item, depth - 1) for key, item in list(value.items())[:_MOST_ITEMS]}
    return [_shallow(item, depth - 1) for item in value[:_MOST_ITEMS]]
