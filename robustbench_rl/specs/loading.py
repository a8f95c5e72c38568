"""What users can say about how to load a model, and about how it acts."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from robustbench_rl.envs.base import FrameCount, Preprocessing
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import MAX_SIMULATIONS
from robustbench_rl.schema import Record

NO_NORMALISER = "none"

Smooth = Annotated[float, Field(ge=0, le=1e6)]


class LoadOptions(Record):
    env: str | Callable[..., Any] | None = None
    """The game: PongNoFrameskip-v4, ALE/Pong-v5, procgen:fruitbot, Catch, a Gymnasium id or file.py:factory."""
    inputs: Literal["unit", "raw"] | None = None
    """What your own policy takes: [0, 1] with channels first (the default), or what the game gives, as floats."""
    weights: Path | None = None
    """A checkpoint whose tensors go into the module that your factory makes."""
    normaliser: Path | None = None
    """Stable-Baselines3's vecnormalize.pkl, or none to say that the agent's observations were not normalised."""
    library: Literal["cleanrl", "atla"] | None = None
    """Whose code made the checkpoint, where the names of its weights are too common to tell."""
    activation: str | None = None
    """The checkpoint's activation, as torch.nn names it (relu, tanh, leakyrelu), where the file does not tell."""
    masks: bool | None = None
    """Gymnasium: whether your own policy plays only the actions that the game's action mask allows."""
    score: Literal["game", "wrapped"] | None = None
    """Gymnasium: whose rewards count, the game's own (the default) or those of its wrappers."""
    contact_forces: bool | None = None
    """Ant-v2 and Ant-v3: whether the agent saw contact forces in training, where its file does not tell."""
    eps_unit: Literal["255", "raw", "std", "shared"] | None = None
    """eps in 1/255 of the range, the game's own units, the agent's own deviations, or those that all agents share."""
    eps_scale: str | Path | None = None
    """The model whose deviations all agents share. Default: a robot's fixed table, or the folder's first model."""
    channels: Literal["first", "last"] | None = None
    """Gymnasium: observations are images, with their channels on this axis."""
    preprocessing: Preprocessing | None = None
    """Atari frames for your own policy (default: standard) or a new network (default: bcl)."""
    frames: FrameCount | None = None
    """Frames to stack. On Atari: 1 for bcl and v1, 2 for a new DQN or IQN, else 4. Others start with zeros."""
    obs_low: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 0, or one for each entry."""
    obs_high: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 1, or one for each entry."""
    checkpoints: Path | None = None
    """A folder that holds the published checkpoints, to use in place of downloads."""

    @field_validator("eps_unit", mode="before")
    @classmethod
    def _as_text(cls, unit: object) -> object:
        return "255" if unit == 255 else unit

    @model_validator(mode="before")
    @classmethod
    def _scale_implies_its_unit(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("eps_scale")):
            return values
        if str(values.get("eps_unit") or "shared").lower() != "shared":
            raise ValueError(f"--eps-scale is for --eps-unit shared, not for {values['eps_unit']}. Leave one out.")
        return values | {"eps_unit": "shared"}

    @property
    def says_not_normalised(self) -> bool:
        return str(self.normaliser).lower() == NO_NORMALISER

    def as_flags(self, env_id: str) -> dict[str, Any]:
        """The options as flags for a card's command. Cards go to other machines, so paths become names."""
        values = self.model_dump(exclude={"checkpoints"}) | {"env": self.env and env_id}
        return {key: value.name if isinstance(value, Path) else value for key, value in values.items()}


def refuse_options(name: str, options: LoadOptions, *keys: str) -> None:
    if given := [key for key in keys if getattr(options, key)]:
        raise UsageError(f"--{given[0]} does not apply to {name}, which brings all that it needs. Leave it out.")


class ActOptions(Record):
    search: Literal["mcts", "naive", "direct"] = "mcts"
    """MuZero: a tree search, every sequence of three actions, or the policy head alone."""
    simulations: Annotated[int, Field(ge=1, le=MAX_SIMULATIONS)] | None = None
    """MuZero: simulations in each tree search (default: as in training)."""
    quantiles: Literal["even", "sampled"] = "even"
    """IQN: average 32 evenly spaced quantiles, or 32 drawn anew at each step."""
    smooth: Smooth | None = None
    """Add Gaussian noise of this deviation to each new observation, in the unit of eps (default: as in training)."""
