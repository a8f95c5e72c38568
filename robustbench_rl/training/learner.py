"""The seam between the training loop and the algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import DivergedError
from robustbench_rl.networks.network import CardNetwork, ScoreNetwork, channels_last
from robustbench_rl.networks.own import OwnNetwork
from robustbench_rl.seeds import derive
from robustbench_rl.training import schedules
from robustbench_rl.training.agent_settings import ReplaySettings
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.training.games import Games, RandomActions, Transitions
from robustbench_rl.training.hardening import Hardening
from robustbench_rl.training.settings import Settings

CURVE_POINTS = 100

S = TypeVar("S", bound=Settings)
R = TypeVar("R", bound=ReplaySettings)


class Setup(NamedTuple):
    env: EnvSpec
    device: torch.device
    steps: int = 0  # taken before, if the run is resumed
    helpers: int = 0  # processes that step the games beside this one
    defence: Defence | None = None  # the user's own, which `settings.robust` names


class Learner(ABC, Generic[S]):
    """Improves `network` in place, a little on each call of `advance`.

    A checkpoint holds `self.saved`, the optimiser and `self.steps`.
    """

    ANCHOR_FOLLOWS = False  # whether a weak parent's anchor must move before the return can rise

    def __init__(self, network: CardNetwork, settings: S, setup: Setup) -> None:
        env, device, steps, helpers, defence = setup
        self.network, self.settings, self.device, self.steps = network.to(device), settings, device, steps
        if not isinstance(network, OwnNetwork):  # whose code may view a tensor in its usual layout
            channels_last(network)
        self.saved = nn.ModuleDict({"network": network})
        self.optimiser = torch.optim.Adam(network.parameters(), settings.lr, eps=settings.adam_eps, fused=True)
        # Keyed by the step too, so that a resumed run does not replay its first games.
        self.rng = np.random.default_rng(derive(settings.seed, steps, "learner"))
        self.generator = torch.Generator(device).manual_seed(derive(settings.seed, steps, "torch"))
        self.hardening: Hardening | None = None
        if settings.robust not in ("none", "distill"):
            assert isinstance(network, ScoreNetwork)
            self.hardening = self.saved["hardening"] = Hardening(network, settings, defence, self.generator)
        self.speed = 1.0  # a factor on the learning rate and the pace of eps, which the guard lowers
        self._updates = 0  # since the optimiser started
        self.games = Games(env, settings.envs, settings, self.rng, helpers)
        self.losses: list[float] = []

    @abstractmethod
    def advance(self) -> None:
        """Play some steps, add them to `self.steps`, and learn from them."""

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
        """In 1/255."""
        if self.hardening and self.hardening.pacer:
            return self.hardening.pacer.eps
        return schedules.eps_at(self.settings, self.steps)

    @property
    def eps(self) -> float:
        """On the [0, 1] scale."""
        return self.eps_reached / 255

    def pace(self, regret: Tensor) -> None:
        if self.hardening and self.hardening.pacer:
            self.hardening.pacer.update(float(regret), self.speed)

    @property
    def kappa(self) -> float:
        return schedules.kappa_at(self.settings, self.steps)

    def tensor(self, obs: NDArray[Any] | Tensor) -> Tensor:
        return to_tensor(obs, self.device)

    def descend(self, loss: Tensor, progress: float | None = None) -> None:
        """One update. The learning rate falls with `progress`, by default the share of the steps taken."""
        self.optimiser.zero_grad()
        self.apply_gradients(self.backward(loss), progress)

    def backward(self, loss: Tensor) -> Tensor:
        """Adds to the gradients, and gives the loss and their norm."""
        loss.backward()
        gradients = [each.grad for each in self.network.parameters() if each.grad is not None]
        return torch.stack([loss.detach(), nn.utils.get_total_norm(gradients, foreach=True)])

    def apply_gradients(self, loss_and_norm: Tensor, progress: float | None = None) -> None:
        (loss, norm), most = loss_and_norm.cpu(), self.settings.max_grad_norm
        self.require_finite(loss + norm)
        if 0 < most < norm + 1e-6:  # otherwise clipping would multiply every gradient by 1
            nn.utils.clip_grads_with_norm_(self.network.parameters(), most, loss_and_norm[1], foreach=True)
        progress = self.steps / self.settings.steps if progress is None else progress
        self.optimiser.param_groups[0]["lr"] = self.speed * schedules.lr_at(self.settings, progress, self._updates)
        self.optimiser.step()
        self._updates += 1
        self.losses.append(loss.item())

    def require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise DivergedError(f"Training diverged (NaN or infinity) at step {self.steps}. Try a lower --lr.")


class OffPolicyLearner(Learner[R]):
    """Plays greedily with some exploration, and updates from stored steps."""

    def __init__(self, network: CardNetwork, settings: R, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self._exploration = RandomActions(self.games, settings.explore_repeat, self.rng)
        # Checkpoints leave the buffer out, so a resumed run first refills part of it, uncounted.
        self._refill = min(self.steps, settings.buffer_size // 2)

    @abstractmethod
    def update(self) -> None:
        """Learn from a fresh sample of the stored steps."""

    @abstractmethod
    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        """Store the step that the games have just taken."""

    def greedy_actions(self) -> NDArray[np.int64]:
        """For the frames that the games show now."""
        return self.network(self.tensor(self.games.obs)).argmax(1).cpu().numpy()

    def advance(self) -> None:
        self._play()
        if self._refill > 0:
            self._refill -= self.settings.envs
            return
        before, self.steps = self.steps, self.steps + self.settings.envs
        if self.steps >= self.settings.first_update():
            every = self.settings.train_every
            for _ in range(int(self.steps // every - before // every)):
                self.update()

    def _play(self) -> None:
        settings = self.settings
        share = schedules.linear(settings.explore_start, settings.explore_end, self.steps / settings.explore_steps)
        random = self._exploration.draw(share)
        with torch.no_grad():
            action = np.where(random < 0, self.greedy_actions(), random)
        self.remember(action, self.games.step(action))
