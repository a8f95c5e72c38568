"""A training run: its folder, its resumption and the models that it leaves."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.devices import count_cores, repeatable, tiny_numbers_flushed
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.files import claim_folder, read_json, write_json
from robustbench_rl.networks.architecture import NATURE_CONVS
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.schema import differences
from robustbench_rl.training.agent_settings import learner_name
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.distill import Distiller
from robustbench_rl.training.dqn import DQN
from robustbench_rl.training.fresh import fresh_network
from robustbench_rl.training.iqn import IQN
from robustbench_rl.training.learner import Learner, Setup
from robustbench_rl.training.loop import CHECKPOINT_FILE, CurveRow, run_learner
from robustbench_rl.training.muzero import MuZero
from robustbench_rl.training.parents import parent_network
from robustbench_rl.training.periodic import periodic_score
from robustbench_rl.training.ppo import PPO
from robustbench_rl.training.presets import resolve_settings
from robustbench_rl.training.rnd import RNDPPO
from robustbench_rl.training.settings import Settings
from robustbench_rl.training.world_model.learner import WorldModel
from robustbench_rl.zoo.cards import Training
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.saving import save_model

TRAIN_FORMAT = 1
MANIFEST = "train.json"
LEARNERS: Mapping[str, type[Learner[Any]]] = {
    "dqn": DQN,
    "ppo": PPO,
    "iqn": IQN,
    "rnd-ppo": RNDPPO,
    "muzero": MuZero,
    "world-model": WorldModel,
    "distill": Distiller,
}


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
    threads: int | None = 1  # None: as many as the network can use, and the other cores for the games

    def __call__(self) -> Iterator[CurveRow]:
        with repeatable():
            network = parent_network(self.parent, self.agent) if self.parent else fresh_network(self.env, self.settings)
        large = bool(network.architecture.impala) or len(network.architecture.convs) >= len(NATURE_CONVS)
        threads = self.threads or (count_cores() if large and self.device.type == "cpu" else 1)
        helpers = 0 if self.threads else count_cores() - threads  # a core that also computes only slows both
        with claim_folder(self.folder, MANIFEST), repeatable(threads), tiny_numbers_flushed():
            request, checkpoint = self._checked_request(), Checkpoint.read(self.folder / CHECKPOINT_FILE)
            kind = LEARNERS[learner_name(self.agent, self.settings.plain())]
            learner = kind(network, self.settings, Setup(self.env, self.device, checkpoint.progress.steps, helpers))
            with closing(learner.games):
                write_json(self.folder / MANIFEST, request)  # only now, so that a refused run leaves no trace
                yield from self._train(learner, checkpoint)

    def _train(self, learner: Learner[Any], checkpoint: Checkpoint) -> Iterator[CurveRow]:
        network, best_saved = learner.network, 0  # a distilled student need not be the network that was given
        checkpoint.restore(learner)
        learner.open(self.folder)
        for row in run_learner(learner, checkpoint, self.folder, self._score):
            if checkpoint.progress.best_steps != best_saved:
                best_saved = self._save_best(network, checkpoint)
            yield row
        learner.finish()
        self._save_best(network, checkpoint)
        self._save("model", network, learner.steps)

    def _checked_request(self) -> dict[str, Any]:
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
        return request

    def _score(self, network: CardNetwork) -> float:
        model = Model(self.folder.name, self.env, policy_of(network), self.agent, "")
        return periodic_score(model, self.settings, self.device)

    def _save_best(self, network: CardNetwork, checkpoint: Checkpoint) -> int:
        progress = checkpoint.progress
        if checkpoint.best:
            best = copy.deepcopy(network)
            best.load_state_dict(checkpoint.best)
            self._save("best", best, progress.best_steps, "The weights that scored best in the periodic evaluations.")
        return progress.best_steps

    def _save(self, stem: str, network: CardNetwork, steps: int, note: str | None = None) -> None:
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
