"""The game that an agent was trained on, as a folder or a live model records it, and which of it we can rebuild."""

from dataclasses import dataclass, field
from typing import Any

from robustbench_rl.envs.names import family

Settings = dict[str, str]  # each value as lower-case text

# These change no observation and no action. Returns are the game's own, whatever is done to rewards.
_WITHOUT_BEARING = {
    "Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo",
    "FlattenObservation", "NormalizeReward", "ClipReward", "TransformReward", "ClipRewardEnv", "VecMonitor",
    "VecTransposeImage", "VecCheckNan", "VecVideoRecorder",
}  # fmt: skip
_OUR_ATARI_WRAPPER = {
    "noop_max": "30", "frame_skip": "4", "screen_size": "84", "terminal_on_life_loss": "true",
    "action_repeat_probability": "0",
}  # fmt: skip
_ATARI_PARTS = {"NoopResetEnv", "MaxAndSkipEnv", "EpisodicLifeEnv", "FireResetEnv", "WarpFrame"}


def as_text(settings: dict[str, Any]) -> Settings:
    return {str(key): str(value).lower().removesuffix(".0") for key, value in settings.items()}


@dataclass(frozen=True)
class TrainingGame:
    env_id: str | None  # None if it was not registered
    arguments: Settings = field(default_factory=dict)  # of gymnasium.make
    wrappers: dict[str, Settings] = field(default_factory=dict)  # by the name of the class
    frames: int | None = None  # of a VecFrameStack

    @property
    def has_time_feature(self) -> bool:
        settings = self.wrappers.get("TimeFeatureWrapper")
        return settings is not None and settings.items() <= {"test_mode": "false", "max_steps": "1000"}.items()

    def what_we_lack(self) -> str | None:
        """The first setting or wrapper that changes the game in a way that its id alone does not give."""
        on_atari = family(self.env_id or "") == "atari"
        arguments = {key: value for key, value in self.arguments.items() if key != "render_mode"}
        wrappers = {name: settings for name, settings in self.wrappers.items() if name not in _WITHOUT_BEARING}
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
    """Of a live model."""
    import gymnasium

    wrappers, frames = dict[str, Settings](), None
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
