"""Saving a learner part-way, in one file, so that a kill at any moment leaves a whole checkpoint."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically
from robustbench_rl.schema import check_format
from robustbench_rl.training.learner import Learner
from robustbench_rl.zoo.saving import serialise

CHECKPOINT_FORMAT = 1


@dataclass
class TrainingProgress:
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    best_return: float | None = None
    best_steps: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class GuardRecord:
    """Of the best weights so far, the last good ones, and those that the guard last saw or restored."""

    best_returns: list[float]
    good_returns: list[float]
    returns: list[float]
    good_steps: int = 0
    steps: int = 0
    good_eps: float = 0.0
    eps: float = 0.0
    collapses: int = 0


@dataclass
class Checkpoint:
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights that scored best_return
    modules: dict[str, Tensor] = field(default_factory=dict)
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    guard: GuardRecord | None = None
    good: dict[str, Tensor] = field(default_factory=dict)  # `modules`, as they last were when the guard found them good

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """An empty checkpoint if there is no file."""
        checkpoint = cls()
        if not path.exists():
            return checkpoint
        try:
            with safetensors.safe_open(path, "pt") as file:
                check_format(int(file.metadata()["format"]), CHECKPOINT_FORMAT, path)
                checkpoint.progress = TrainingProgress(**json.loads(file.metadata()["progress"]))
                if guard := file.metadata().get("guard"):
                    checkpoint.guard = GuardRecord(**json.loads(guard))
                for key in file.keys():  # noqa: SIM118  (not a dict)
                    group, name = key.split("/")
                    getattr(checkpoint, group)[name] = file.get_tensor(key).clone()
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Delete it to start the run again.") from None
        return checkpoint

    def restore(self, learner: Learner[Any]) -> None:
        if not self.modules:
            return
        learner.saved.load_state_dict(self.modules)
        learner.envs.episodes = self.progress.episodes
        parameters = learner.optimiser.param_groups[0]["params"]
        for key, value in self.optimiser.items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # Fused Adam walks raw memory, so each moment must be laid out like its parameter.
            like = parameter.detach().clone() if value.ndim else value.to(parameter.device)
            learner.optimiser.state[parameter][name] = like.copy_(value)

    def write(self, path: Path, learner: Learner[Any]) -> None:
        self.progress.steps, self.progress.episodes = learner.steps, learner.envs.episodes
        moments = learner.optimiser.state_dict()["state"]
        groups = {
            "best": self.best,
            "good": self.good,
            "modules": learner.saved.state_dict(),
            "optimiser": {f"{i}.{name}": value for i, state in moments.items() for name, value in state.items()},
        }
        tensors = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
        metadata = {"format": str(CHECKPOINT_FORMAT), "progress": json.dumps(asdict(self.progress))}
        if self.guard:
            metadata["guard"] = json.dumps(asdict(self.guard))
        write_atomically(path, serialise(tensors, metadata))
