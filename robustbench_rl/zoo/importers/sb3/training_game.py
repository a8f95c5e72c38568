"""The game that an agent was trained on, as an RL Zoo folder or a live model records it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustbench_rl.envs.names import family
from robustbench_rl.errors import UsageError

TextSettings = dict[str, str]  # each value as lower-case text

# These change no observation and no action. Returns are the game's own, whatever is done to rewards.
_HARMLESS_WRAPPERS = {
    "Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo",
    "FlattenObservation", "NormalizeReward", "ClipReward", "TransformReward", "ClipRewardEnv", "VecMonitor",
    "VecTransposeImage", "VecCheckNan", "VecVideoRecorder",
}  # fmt: skip
_OUR_ATARI_WRAPPER = {
    "noop_max": "30", "frame_skip": "4", "screen_size": "84", "terminal_on_life_loss": "true",
    "action_repeat_probability": "0",
}  # fmt: skip
_ATARI_PARTS = {"NoopResetEnv", "MaxAndSkipEnv", "EpisodicLifeEnv", "FireResetEnv", "WarpFrame"}
_MOST_CONFIG_BYTES = 1 << 16
_MOST_ITEMS = 20
_UNSET: tuple[object, ...] = ("", "null", "~", {}, [])
_READ = ("env", "env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "policy")


def as_text(settings: dict[str, Any]) -> TextSettings:
    return {str(key): str(value).lower().removesuffix(".0") for key, value in settings.items()}


@dataclass(frozen=True)
class TrainingGame:
    env_id: str | None  # None if it was not registered
    arguments: TextSettings = field(default_factory=dict)  # of gymnasium.make
    wrappers: dict[str, TextSettings] = field(default_factory=dict)  # by the name of the class
    frames: int | None = None  # of a VecFrameStack

    @property
    def has_time_feature(self) -> bool:
        settings = self.wrappers.get("TimeFeatureWrapper")
        return settings is not None and settings.items() <= {"test_mode": "false", "max_steps": "1000"}.items()

    def unsupported_change(self) -> str | None:
        """The first setting or wrapper that changes the game in a way that its id alone does not give."""
        on_atari = family(self.env_id or "") == "atari"
        arguments = {key: value for key, value in self.arguments.items() if key != "render_mode"}
        wrappers = {name: settings for name, settings in self.wrappers.items() if name not in _HARMLESS_WRAPPERS}
        if self.has_time_feature:
            del wrappers["TimeFeatureWrapper"]
        if on_atari:
            sticky = str(self.env_id).startswith("ALE/")
            if arguments.pop("frameskip", "4" if sticky else "1") != "1":
                return "the emulator's own frameskip beneath that of AtariWrapper"
            ours = {"repeat_action_probability": "0.25" if sticky else "0", "obs_type": "rgb"} | _OUR_ATARI_WRAPPER
            arguments |= wrappers.pop("AtariWrapper", {})
            arguments = {
                key: value
                for key, value in arguments.items()
                if ours.get(key) != value and key not in ("full_action_space", "clip_reward")
            }
            wrappers = {name: settings for name, settings in wrappers.items() if name not in _ATARI_PARTS}
        lacking = [*(f"{key}={value}" for key, value in arguments.items()), *wrappers]
        return lacking[0] if lacking else None


def training_game_of(vec_env: Any) -> TrainingGame:
    """The game that a live model was trained on, read from its vectorised environment."""
    import gymnasium

    wrappers, frames = dict[str, TextSettings](), None
    while hasattr(type(vec_env), "getattr_recursive"):
        if (name := type(vec_env).__name__) == "VecFrameStack":
            frames = vec_env.stacked_obs.n_stack
        elif name != "VecNormalize":
            wrappers[name] = {}
        vec_env = vec_env.venv
    spec = vec_env.get_attr("spec", 0)[0]
    if spec is None or (registered := gymnasium.registry.get(spec.id)) is None:
        return TrainingGame(None, {}, wrappers, frames)

    def setting(name: str) -> Any:
        return vec_env.get_attr(name, 0)[0]

    wrappers |= {wrapper.name: {} for wrapper in spec.additional_wrappers}
    arguments = {key: value for key, value in spec.kwargs.items() if str(registered.kwargs.get(key)) != str(value)}
    if spec.max_episode_steps != registered.max_episode_steps:
        arguments["max_episode_steps"] = spec.max_episode_steps
    if "TimeFeatureWrapper" in wrappers:
        limit = {} if spec.max_episode_steps else {"max_steps": setting("_max_steps")}
        wrappers["TimeFeatureWrapper"] = as_text({"test_mode": setting("_test_mode"), **limit})
    if family(spec.id) == "atari":
        found = {
            "noop_max": setting("noop_max") if "NoopResetEnv" in wrappers else 0,
            "frame_skip": setting("_skip") if "MaxAndSkipEnv" in wrappers else 1,
            "terminal_on_life_loss": "EpisodicLifeEnv" in wrappers,
        }
        wrappers["AtariWrapper"] = as_text(found)
    return TrainingGame(spec.id, as_text(arguments), wrappers, frames)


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


def _wrappers(listed: Any) -> dict[str, TextSettings]:
    """Each wrapper's settings, by its name. An entry is the path of a class, or a table from that to its settings."""
    found = {}
    for entry in listed if isinstance(listed, list) else [] if listed is None or listed in _UNSET else [listed]:
        for path, settings in entry.items() if isinstance(entry, dict) else [(entry, "")]:
            found[str(path).rpartition(".")[2]] = _table(settings, "settings")
    return found


def _table(value: Any, what: str) -> TextSettings:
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
    """A value cut to a few levels and items, since YAML aliases can make a small file's values huge."""
    if isinstance(value, str) or not depth:
        return value[:200] if isinstance(value, str) else "..."
    if isinstance(value, dict):
        return {key: _shallow(item, depth - 1) for key, item in list(value.items())[:_MOST_ITEMS]}
    return [_shallow(item, depth - 1) for item in value[:_MOST_ITEMS]]
