"""Saving a learner part-way, in one file, so that a kill at any moment leaves a whole checkpoint."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from robustbench_rl.errors import UsageError
from robustbench_rl.specs.migrate import migrated_weights
from robustbench_rl.specs.stored import read_stored_tensors, write_stored_tensors
from robustbench_rl.training.defences.user import optimiser_state, restore_optimiser
from robustbench_rl.training.learner import Learner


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
    """The returns, steps and eps of the best weights, the last good ones, and those last checked or restored."""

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
    defence: dict[str, Tensor] = field(default_factory=dict)  # its optimisers and rollouts; its networks are modules
    guard: GuardRecord | None = None
    good: dict[str, Tensor] = field(default_factory=dict)  # `modules`, as they last were when the guard found them good

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """An empty checkpoint if there is no file."""
        checkpoint = cls()
        if not path.exists():
            return checkpoint
        tensors, metadata = read_stored_tensors("checkpoint", path, remedy := "Delete it to start the run again.")
        try:
            checkpoint.progress = TrainingProgress(**json.loads(metadata["progress"]))
            checkpoint.guard = GuardRecord(**json.loads(metadata["guard"])) if "guard" in metadata else None
            for key, value in tensors.items():
                group, name = key.split("/", 1)
                getattr(checkpoint, group)[name] = value
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged ({error}). {remedy}") from None
        return checkpoint

    def restore(self, learner: Learner[Any]) -> None:
        if not self.modules:
            return
        current = learner.saved.state_dict()
        self.good = self.good and migrated_weights(self.good, current)
        learner.saved.load_state_dict(migrated_weights(self.modules, current))
        learner.envs.episodes = self.progress.episodes
        restore_optimiser(learner.optimiser, self.optimiser)
        if learner.hardening:
            learner.hardening.defence_networks.restore(self.defence, learner.device)

    def write(self, path: Path, learner: Learner[Any]) -> None:
        self.progress.steps, self.progress.episodes = learner.steps, learner.envs.episodes
        groups = {
            "best": self.best,
            "good": self.good,
            "modules": learner.saved.state_dict(),
            "optimiser": optimiser_state(learner.optimiser),
            "defence": learner.hardening.defence_networks.optimisers_and_rollouts() if learner.hardening else {},
        }
        tensors = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
        records: dict[str, Any] = {"progress": self.progress}
        records |= {"guard": self.guard} if self.guard else {}
        write_stored_tensors(
            "checkpoint", path, tensors, {key: json.dumps(asdict(each)) for key, each in records.items()}
        )
