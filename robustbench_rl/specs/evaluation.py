"""Every evaluation setting, with its default and its help text. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, StringConstraints, model_validator

from robustbench_rl import seeds
from robustbench_rl.envs.names import family
from robustbench_rl.schema import Record, UpToABillion, UpToAThousand
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.threats import THREAT_HELP, StepShare

MAX_EPISODES = 1_000_000
MAX_WATCHED_STEPS = 3000
Backend = Literal["interval", "lirpa-ibp", "crown-ibp", "crown"]
Figure = Literal["certification-rate", "greedy-worst-case", "absolute-worst-case", "certified-return"]


class Hardware(Record):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: UpToAThousand | None = None
    """Worker processes (default: one for each core, or for each GPU)."""
    cluster: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """A Dask scheduler whose workers run the jobs, as tcp://host:8786. --device is then theirs, and auto is cpu."""

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.cluster and self.workers:
            raise ValueError("a cluster has its own workers. Leave out --workers.")
        return self


class PlaySettings(Hardware):
    """What `evaluate` and `certify` share."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 20
    """Episodes for each model, attack and eps. certified-return takes up to 10,000 unless this is given."""
    seed: NonNegativeInt = 0
    """Seed of the first episode; the others count up from it."""
    start_level: NonNegativeInt = 100_000
    """Procgen: level of the first episode. The published agents trained on 0 to 199."""
    threat: Annotated[Any, Field(description=THREAT_HELP)] = LINF
    max_steps: UpToABillion | None = None
    """Cut episodes off after this many steps (default: the game's own limit, or 10000)."""
    cache: bool = True
    """Reuse the outcome for frames, starts and states seen before. Never changes a row."""

    @model_validator(mode="after")
    def _unreserved(self) -> Self:
        reserved = seeds.SELECTION
        for name, first, end in (
            ("seed", self.seed, seeds.TRAINING.start),
            ("start_level", self.start_level, 2**31 - 1),
        ):
            last = first + self.episodes - 1
            if last >= end or (first < reserved.stop and last >= reserved.start):
                raise ValueError(f"{name} {first} reaches seeds kept for training and selection. Use a lower one.")
        return self

    def first_seed(self, env_id: str) -> tuple[str, int]:
        """The setting that numbers this game's episodes, and its value."""
        return ("start_level", self.start_level) if family(env_id) == "procgen" else ("seed", self.seed)


class EvalSettings(PlaySettings):
    step_share: StepShare = 1
    actions: Literal["greedy", "sampled"] = "greedy"
    """Take the best-scored action, or sample from the softmax of the scores. A card may choose the second."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of the attack's search. The agent always acts in float32."""
    attack_seed: Annotated[int, Field(ge=0, le=10**9)] = 0
    """Seed of what the attacks draw and learn. Rows with different ones are ranked together."""
    skip_certified: bool = True
    """Skip the attack on steps that interval bounds prove safe. Never changes a row."""
    whole_pixels: bool = False
    """Keep perturbed frames to whole pixel values, as a real screen would."""


class WatchSettings(EvalSettings):
    episodes: Literal[1] = 1
    max_steps: Annotated[int, Field(ge=1, le=MAX_WATCHED_STEPS)] = 300
    """Cut the episode off after this many steps."""
    skip_certified: bool = False


class CertifySettings(PlaySettings):
    bounds: Backend = "interval"
    """Our interval bounds, or one of auto_LiRPA's methods."""
    budget: UpToABillion = 20_000
    """Most emulator steps that the absolute worst case may search in one episode."""
    least_return: FiniteFloat | None = None
    """For certified-return: the least that an episode can score, on a game where we do not know that."""
