"""A training run: its folder, its resumption and the models that it leaves."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.devices import default_workers, repeatable, tiny_numbers_flushed
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.selection import selection_score
from robustbench_rl.files import claim_folder, read_json, write_json
from robustbench_rl.networks.architecture import NATURE_CONVS, Head
from robustbench_rl.networks.network import Network
from robustbench_rl.schema import differences
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.distill import Distiller
from robustbench_rl.training.dqn import DQN
from robustbench_rl.training.fresh import architecture_for, fresh_network
from robustbench_rl.training.learner import Learner
from robustbench_rl.training.loop import CHECKPOINT_FILE, CurveRow, run_learner
from robustbench_rl.training.parents import parent_network
from robustbench_rl.training.ppo import PPO
from robustbench_rl.training.presets import resolve_settings
from robustbench_rl.training.settings import Settings, learner_name
from robustbench_rl.zoo.cards import Training
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.saving import save_model

TRAIN_FORMAT = 1
MANIFEST = "train.json"
LEARNERS: Mapping[str, type[Learner[Any]]] = {"dqn": DQN, "ppo": PPO, "distill": Distiller}


def settings_for(agent: str, env: EnvSpec, parent: Model | None, chosen: Mapping[str, Any]) -> Settings:
    images = len(describe(env).obs_shape) == 3
    return resolve_settings(agent, env.id, chosen, has_parent=parent is not None, images=images)


@dataclass(frozen=True)
class TrainingRun:
    """A job. Calling it trains, or goes on from the last checkpoint, and yields the learning curve."""

    agent: str
    env: EnvSpec
    settings: Settings
    parent: Model | None
    folder: Path
    command: str  # for the card
    device: torch.device
    threads: int | None = 1  # None: as many as the network can use

    def __call__(self) -> Iterator[CurveRow]:
        with repeatable():
            network = self._first_network()
        large = bool(network.architecture.impala) or network.architecture.convs == NATURE_CONVS
        threads = self.threads or (default_workers(self.device) if large else 1)
        with claim_folder(self.folder, MANIFEST), repeatable(threads), tiny_numbers_flushed():
            self._record_request()
            yield from self._train(network, Checkpoint.read(self.folder / CHECKPOINT_FILE))

    def _train(self, network: Network, checkpoint: Checkpoint) -> Iterator[CurveRow]:
        kind = LEARNERS[learner_name(self.agent, self.settings.plain())]
        learner = kind(network, self.env, self.settings, self.device, checkpoint.progress.steps)
        network = learner.network  # a distilled student need not be the network that was given
        with closing(learner.games):
            checkpoint.restore(learner)
            best_saved = 0
            for row in run_learner(learner, checkpoint, self.folder, self._score):
                if checkpoint.progress.best_steps != best_saved:
                    best_saved = self._save_best(network, checkpoint)
                yield row
        self._save_best(network, checkpoint)
        self._save("model", network, learner.steps)

    def _first_network(self) -> Network:
        if self.parent:
            return parent_network(self.parent, self.agent)
        dueling = self.settings.plain().get("dueling")
        head: Head = "actor-critic" if self.agent == "ppo" else "dueling" if dueling else "plain"
        return fresh_network(architecture_for(self.settings.network, head, self.env), self.env, self.settings)

    def _record_request(self) -> None:
        request = {
            "format": TRAIN_FORMAT,
            "agent": self.agent,
            "env": self.env.plain(),
            "parent": self.parent and self.parent.sha256,
            "settings": self.settings.plain(),
        }
        if stored := read_json(self.folder / MANIFEST, TRAIN_FORMAT):
            stored["settings"]["steps"] = max(stored["settings"]["steps"], self.settings.steps)  # more is welcome
            if changes := differences(stored, request):
                raise UsageError(f"{self.folder} holds another run ({'; '.join(changes)}). Choose another --out.")
        elif (self.folder / "model.toml").exists():
            raise UsageError(
                f"{self.folder} already holds a model, which training would replace. Choose another --out."
            )
        write_json(self.folder / MANIFEST, request)

    def _score(self, network: Network) -> float:
        model = Model(self.folder.name, self.env, ModulePolicy(network), self.agent, "")
        return selection_score(model, self.settings.eval_episodes, self.device)

    def _save_best(self, network: Network, checkpoint: Checkpoint) -> int:
        progress = checkpoint.progress
        if checkpoint.best:
            best = copy.deepcopy(network)
            best.load_state_dict(checkpoint.best)
            self._save("best", best, progress.best_steps, "The weights that scored best in the periodic evaluations.")
        return progress.best_steps

    def _save(self, stem: str, network: Network, steps: int, note: str | None = None) -> None:
        entry = Training(
            command=self.command,
            steps=steps,
            seed=self.settings.seed,
            parent=self.parent.name if self.parent else None,
            note=note,
            settings=self.settings.model_dump(mode="json", exclude_defaults=True, exclude_none=True),
        )
        history = (*(self.parent.history if self.parent else ()), entry)
        save_model(self.folder / f"{stem}.toml", network, self.agent, self.env, history)
