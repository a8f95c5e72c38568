"""A training run: its folder, its resumption and the models that it leaves."""

import copy
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import ExploringPolicy
from robustbench_rl.devices import count_cores, denormals_flushed, repeatable
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.evaluation.progress import redraw_seconds
from robustbench_rl.evaluation.selection import standard_score
from robustbench_rl.files import claim_folder
from robustbench_rl.learning.normalising import with_frozen_normaliser
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.play.training_games import Start
from robustbench_rl.specs.cards import Training
from robustbench_rl.specs.learners import learner_name
from robustbench_rl.specs.stored import read_json, write_json
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training.algorithms.distillation.learner import Distiller
from robustbench_rl.training.algorithms.dqn import DQN
from robustbench_rl.training.algorithms.iqn import IQN
from robustbench_rl.training.algorithms.muzero import MuZero
from robustbench_rl.training.algorithms.ppo import PPO
from robustbench_rl.training.algorithms.rnd import RNDPPO
from robustbench_rl.training.algorithms.world_model.learner import WorldModel
from robustbench_rl.training.attacked_starts import attacked_starts, start_method
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.fresh import calibrate_batch_norm, fresh_network
from robustbench_rl.training.hardening.guard import Guard
from robustbench_rl.training.hardening.verdict import VERDICT_FILE, Baselines, Verdict, card_note
from robustbench_rl.training.learner import Learner, Setup
from robustbench_rl.training.loop import CHECKPOINT_FILE, CurveFiles, CurveRow, periodic_score, run_learner
from robustbench_rl.training.manifest import MANIFEST, checked_manifest, fingerprints
from robustbench_rl.training.parents import parent_network
from robustbench_rl.training.resources import Resources, require_room
from robustbench_rl.training.threats import threat_of
from robustbench_rl.zoo.model import Model, save_model

log = logging.getLogger(__name__)

LEARNERS: Mapping[str, type[Learner[Any]]] = {
    "dqn": DQN,
    "ppo": PPO,
    "iqn": IQN,
    "rnd-ppo": RNDPPO,
    "muzero": MuZero,
    "world-model": WorldModel,
    "distill": Distiller,
}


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
    _: KW_ONLY
    precision: str = "auto"
    defence: Defence | None = None  # the user's own
    user_threat: NamedThreat | None = None
    tensorboard: bool = False
    chosen: tuple[str, ...] = ()  # the settings that the user gave
    final_attack: bool = False
    untrained: bool = False  # whether the parent only lends its layers
    baselines: Baselines | None = None  # if they have been measured already

    @property
    def threat(self) -> NamedThreat:
        return threat_of(self.settings, self.user_threat)

    def __call__(self) -> Generator[CurveRow]:
        require_room(self.env, self.settings)
        network = self.network()
        resources = self.resources(network)
        with claim_folder(self.folder, MANIFEST), repeatable(resources.threads), denormals_flushed():
            request = self._manifest()
            checkpoint = Checkpoint.read(self.folder / CHECKPOINT_FILE)
            run = self._with_baselines(checkpoint)
            steps = checkpoint.progress.steps
            learner = run.learner(network, steps, resources, run._starts(steps))
            with closing(learner.envs):
                write_json("train", self.folder / MANIFEST, request)  # only now, so that a refused run leaves no trace
                with closing(CurveFiles(self.folder, self.tensorboard)) as curves:
                    yield from run._train(learner, checkpoint, curves)

    def _manifest(self) -> dict[str, Any]:
        if stored := read_json("train", self.folder / MANIFEST):
            stored["settings"]["steps"] = max(stored["settings"]["steps"], self.settings.steps)  # more is welcome
        request = {
            "agent": self.agent,
            "env": self.env.plain(),
            "parent": self.parent and self.parent.sha256,
            "settings": self.settings.plain(),
            "chosen": sorted(self.chosen),
            "fingerprints": fingerprints(self.env, self.settings, self.parent, self.defence, self.user_threat),
        }
        return checked_manifest(self.folder, stored, request, "run")

    def run_to_completion(self, show_progress: bool) -> None:
        total, interval = self.settings.steps, redraw_seconds()
        with ExitStack() as stack:
            bar = None
            for row in stack.enter_context(closing(self())):
                step = min(row["step"], total)
                if bar is None:  # only now is it known where a resumed run stands
                    bar = tqdm(
                        total=total, initial=step, unit=" steps", mininterval=interval, disable=not show_progress
                    )
                    stack.enter_context(bar)
                bar.set_postfix({"return": row["return"]} | ({"eps": row["eps"]} if row["eps"] else {}), refresh=False)
                bar.update(step - bar.n)

    def network(self) -> CardNetwork:
        """The network that training starts from."""
        with repeatable():
            network = parent_network(self.parent, self.agent) if self.parent else fresh_network(self.env, self.settings)
            if self.untrained:
                calibrate_batch_norm(network, self.env, self.settings)
        return network

    def resources(self, network: CardNetwork) -> Resources:
        best = Resources.best(network, self.settings, self.env, self.device, count_cores())
        chosen = best._replace(threads=self.threads, emulator_processes=0) if self.threads else best
        return chosen._replace(bfloat16=best.bfloat16 and self.precision == "auto")

    def learner(
        self, network: CardNetwork, steps: int, resources: Resources, starts: Sequence[Start] = ()
    ) -> Learner[Any]:
        if self.parent and self.settings.start_share and not starts:  # so that a dry run refuses it too
            start_method(self.parent, self.settings, self.threat, self.device)
        kind = LEARNERS[learner_name(self.agent, self.settings.robust)]
        setup = Setup(self.env, self.device, steps, resources, self.defence, self.user_threat, starts)
        return kind(network, self.settings, setup)

    def _starts(self, steps_taken: int) -> list[Start]:
        if not (self.parent and self.settings.start_share and steps_taken < self.settings.steps):
            return []
        return attacked_starts(self.parent, self.settings, self.threat, self.device)

    def _with_baselines(self, checkpoint: Checkpoint) -> "TrainingRun":
        """A parent without skill is nothing to be anchored to."""
        if self.parent is None or self.settings.robust == "none":
            return self
        baselines = self.baselines or Baselines.measure(self.parent, self.settings, self.device)
        anchored = baselines.parent_has_skill
        if checkpoint.modules:  # another machine may judge a borderline parent otherwise
            anchored = any(key.startswith("hardening.anchor.") for key in checkpoint.modules)
        settings = self.settings if anchored else self.settings.model_copy(update={"anchor": 0})
        return replace(self, baselines=baselines, settings=settings)

    def _train(self, learner: Learner[Any], checkpoint: Checkpoint, curves: CurveFiles) -> Iterator[CurveRow]:
        network, best_saved = learner.network, 0  # a distilled student need not be the network that was given
        if checkpoint.progress.steps < self.settings.steps:
            (self.folder / VERDICT_FILE).unlink(missing_ok=True)  # it is of weights that training now changes
        checkpoint.restore(learner)
        learner.open(self.folder)
        guard = None
        if self.baselines and self.settings.guard:
            guard = Guard(learner, checkpoint, self.baselines, self._play)
        with closing(run_learner(learner, guard, checkpoint, self.folder, curves, self._score)) as rows:
            for row in rows:
                if checkpoint.progress.best_steps != best_saved:
                    best_saved = self._save_best(network, checkpoint)
                yield row
        learner.finish()
        self._save_best(network, checkpoint)
        if self.baselines is None:
            self._save("model", network, learner.steps)
            return
        if guard:
            steps, eps, returns = guard.record.steps, guard.record.eps, tuple(guard.record.returns)
        else:
            steps, eps, returns = learner.steps, learner.eps_reached, self._play(network)
        verdict = self.baselines.judge(returns, self.settings.eps, eps, guard.record.collapses if guard else 0)
        attacked = earlier.attacked if (earlier := Verdict.read(self.folder)) else None
        if attacked is None and self.final_attack:
            self._save_with_verdict(network, steps, verdict)  # the model is usable even if the attack is interrupted
            log.info(f"Playing the model under standard at eps {self.settings.eps:g}.")
            seeds, max_steps = self.baselines.seeds, self.baselines.max_steps
            attacked = standard_score(
                self.as_model(network), seeds, self.device, self.settings.eps, self.threat, max_steps
            )
        self._save_with_verdict(network, steps, verdict.model_copy(update={"attacked": attacked}))

    def _save_with_verdict(self, network: CardNetwork, steps: int, verdict: Verdict) -> None:
        write_json("verdict", self.folder / VERDICT_FILE, verdict.plain())
        reached = verdict.eps_reached if verdict.failures() else None
        self._save("model", network, steps, card_note(verdict, self.settings), reached)

    def _score(self, network: CardNetwork) -> float:
        return periodic_score(self.as_model(network), self.settings, self.device)

    def _play(self, network: CardNetwork, explore: float = 0) -> tuple[float, ...]:
        assert self.baselines
        model = self.as_model(network)
        if explore:
            model = replace(model, policy=ExploringPolicy(model.policy, explore))
        return self.baselines.play(model, self.device)

    def as_model(self, network: CardNetwork) -> Model:
        network, env = with_frozen_normaliser(network, self.env)
        return Model(self.folder.name, env, policy_of(network), self.agent, "", smooth=self.settings.smooth)

    def _save_best(self, network: CardNetwork, checkpoint: Checkpoint) -> int:
        progress = checkpoint.progress
        if checkpoint.best:
            best = copy.deepcopy(network)
            best.load_state_dict(checkpoint.best)
            self._save("best", best, progress.best_steps, "The weights that scored best in the periodic evaluations.")
        return progress.best_steps

    def _save(
        self, stem: str, network: CardNetwork, steps: int, note: str | None = None, fell_short_at: float | None = None
    ) -> None:
        entry = Training(
            command=self.command,
            steps=steps,
            seed=self.settings.seed,
            parent=self.parent.name if self.parent else None,
            note=note,
            fell_short_at=fell_short_at,
            settings=self.settings.plain(),
        )
        history = (*(self.parent.history if self.parent else ()), entry)
        network, env = with_frozen_normaliser(network, self.env)
        save_model(self.folder / f"{stem}.toml", network, self.agent, env, history)
