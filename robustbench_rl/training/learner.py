"""The seam between the training loop and the algorithms."""

import gc
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.accel.mixed_precision import in_bfloat16
from robustbench_rl.agents.runner import TrainingRunner
from robustbench_rl.devices import allow_recurrent_gradients
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import DivergedError
from robustbench_rl.learning.normalising import IN_DEVIATIONS, normaliser_of
from robustbench_rl.networks.network import CardNetwork, ScoreNetwork, channels_last
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.play.loop import Turn
from robustbench_rl.play.training_attacker import TrainingAttacker
from robustbench_rl.play.training_games import Start, Transitions, VectorEnv
from robustbench_rl.seeds import derive
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.catalogue import adds_to_standard_loss
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training import schedules
from robustbench_rl.training.defences.base import Defence, PlayedStep
from robustbench_rl.training.hardening.terms import Hardening
from robustbench_rl.training.resources import Resources
from robustbench_rl.training.threats import threat_of

CURVE_POINTS = 100

S = TypeVar("S", bound=Settings)


class Setup(NamedTuple):
    env: EnvSpec
    device: torch.device
    steps: int = 0  # taken before, if the run is resumed
    resources: Resources = Resources()
    defence: Defence | None = None  # the user's own, which `settings.robust` names
    user_threat: NamedThreat | None = None
    starts: Sequence[Start] = ()


class Learner(ABC, Generic[S]):
    """Improves `network` in place, a little on each call of `advance`.

    A checkpoint holds `self.saved`, the optimiser and `self.steps`.
    """

    ANCHOR_FOLLOWS = False  # whether a weak parent's anchor must move before the return can rise
    PLAYS_WHILE_LEARNING = False  # if not, this process has time to step its share of the games

    def __init__(self, network: CardNetwork, settings: S, setup: Setup) -> None:
        env, device, steps, self.resources, defence, user_threat, starts = setup
        self.network, self.settings, self.device, self.steps = network.to(device), settings, device, steps
        if not isinstance(network, UserNetwork):  # whose code may view a tensor in its usual layout
            channels_last(network)
        elif device.type == "cuda":
            allow_recurrent_gradients(network)
        self.saved = nn.ModuleDict({"network": network})
        # Keyed by the step too, so that a resumed run does not replay its first games.
        self.rng = np.random.default_rng(derive(settings.seed, steps, "learner"))
        self.generator = torch.Generator(device).manual_seed(derive(settings.seed, steps, "torch"))
        self.hardening: Hardening | None = None
        normaliser = normaliser_of(network)
        self.threat, space = threat_of(settings, user_threat).threat.on(env), describe(env).action_space
        self.threat.obs_range = IN_DEVIATIONS if normaliser else self.threat.obs_range
        attack, share = None, 0.0
        if adds_to_standard_loss(settings.robust):
            assert isinstance(network, ScoreNetwork)
            self.hardening = self.saved["hardening"] = Hardening(
                network, self.threat, space, settings, defence, self.generator
            )
            attack, share = self.hardening.attack_in_play()
        runner = TrainingRunner(cast(ScoreNetwork, network), space, device)
        self.attacker = TrainingAttacker(
            runner, env, self.threat, attack, attacked_rows=math.ceil(share * settings.envs)
        )
        self._trained = list(network.parameters())
        if self.hardening:  # they come last, so that the network's moments keep their places in a checkpoint
            self._trained += self.hardening.defence_networks.parameters_to_optimise()
        is_first_optimiser = "torch._dynamo" not in sys.modules
        self.optimiser = torch.optim.Adam(self._trained, settings.lr, eps=settings.adam_eps, fused=True)
        if is_first_optimiser:  # its imports leave a cycle of frames, which would keep this learner in a GPU's memory
            gc.collect()
        self.speed = 1.0  # a factor on the learning rate and the pace of eps, which the guard lowers
        self._updates = 0  # since the optimiser started
        processes, here_too = self.resources.emulator_processes, not self.PLAYS_WHILE_LEARNING
        self.envs = VectorEnv(env, settings.envs, settings, self.rng, processes, normaliser, here_too, starts)
        self.losses: list[float] = []

    @abstractmethod
    def advance(self) -> None:
        """Play some steps, add them to `self.steps`, and learn from them."""

    @torch.no_grad()
    def start_step(self, act: Callable[[Tensor], Tensor]) -> Turn:
        """Take a turn in every game, with `act` as the policy. Games in other processes start on their steps."""
        self.obs = self.tensor(self.envs.obs)
        if self.attacker.attack:
            turn = self.attacker.take_turn(self.obs, None, self.envs.time_steps(self.eps_reached), act)
        else:
            turn = Turn.clean(self.obs, act(self.obs))
        if turn.ledgers:
            self.envs.enter(turn.ledgers)
        self.envs.start_step(turn.action.cpu().numpy())
        return turn

    def finish_step(self, turn: Turn) -> Transitions:
        step = self.envs.finish_step()
        if self.hardening:
            outcome: Any = turn.action, step.reward, step.next_obs, step.terminated, step.ended
            self.hardening.after_step(lambda: PlayedStep(self.obs, turn.shown, *map(self.tensor, outcome)))
        return step

    def open(self, folder: Path) -> None:
        """Called once the checkpoint is restored, with the run's folder."""

    def finish(self) -> None:
        """Called once the last checkpoint is written."""

    def milestone(self) -> Hashable:
        """Changes whenever the learning curve should get a row."""
        return self.steps * CURVE_POINTS // self.settings.steps

    def curve_columns(self) -> dict[str, Any]:
        return {"regret": round(self.hardening.pacer.regret, 3)} if self.hardening and self.hardening.pacer else {}

    def anchor_moved(self) -> None:
        """Called when scores that were taken from the anchor have become stale."""

    def restart_optimiser(self) -> None:
        self.optimiser.state.clear()
        self._updates = 0

    @property
    def eps_reached(self) -> float:
        """The eps that the ramp or the pacing has reached."""
        if self.hardening and self.hardening.pacer:
            return self.hardening.pacer.eps
        return schedules.eps_at(self.settings, self.steps)

    @property
    def radius(self) -> float:
        """The same, on the scale of observations."""
        return self.threat.radius(self.eps_reached)

    def pace(self, regret: Tensor) -> None:
        if self.hardening and self.hardening.pacer:
            self.hardening.pacer.update(float(regret), self.speed)

    @property
    def kappa(self) -> float:
        return schedules.kappa_at(self.settings, self.steps)

    def tensor(self, obs: NDArray[Any] | Tensor) -> Tensor:
        return to_tensor(obs, self.device)

    def precision(self) -> AbstractContextManager[None]:
        """The one in which to compute a loss."""
        return in_bfloat16(self.saved) if self.resources.bfloat16 else nullcontext()

    def descend(self, loss: Tensor, progress: float | None = None) -> None:
        """One update. The learning rate falls with `progress`, by default the share of the steps taken."""
        self.optimiser.zero_grad()
        loss.backward()
        gradients = [each.grad for each in self._trained if each.grad is not None]
        loss_and_norm = torch.stack([loss.detach(), nn.utils.get_total_norm(gradients, foreach=True)])
        (loss, norm), most = loss_and_norm.cpu(), self.settings.max_grad_norm
        self.require_finite(loss + norm)
        if 0 < most < norm + 1e-6:  # otherwise clipping would multiply every gradient by 1
            nn.utils.clip_grads_with_norm_(self._trained, most, loss_and_norm[1], foreach=True)
        progress = self.steps / self.settings.steps if progress is None else progress
        self.optimiser.param_groups[0]["lr"] = self.speed * schedules.lr_at(self.settings, progress, self._updates)
        self.optimiser.step()
        self._updates += 1
        self.losses.append(loss.item())

    def require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise DivergedError(f"Training diverged (NaN or infinity) at step {self.steps}. Try a lower --lr.")
