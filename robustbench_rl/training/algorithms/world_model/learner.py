"""The World Model's four stages: rollouts, VAE, RNN and controller. Each goes on from the checkpoint."""

import shutil
from collections import deque
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.files import write_atomically
from robustbench_rl.networks.world_model import WorldModelNetwork
from robustbench_rl.play.training_games import RandomActions, draw_seed
from robustbench_rl.specs.learners import WorldModelSettings
from robustbench_rl.training.algorithms.world_model import losses
from robustbench_rl.training.algorithms.world_model.evolution import Evolution, play_population
from robustbench_rl.training.algorithms.world_model.losses import picture
from robustbench_rl.training.algorithms.world_model.rollouts import Rollouts
from robustbench_rl.training.learner import Learner, Setup

_PIECE = 128  # steps of each game in one file of rollouts
_CURVE_UPDATES = 200
_PICTURED_STEPS = 9


class _Stages(nn.Module):
    updates: Tensor
    prepared: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("updates", torch.tensor(0))  # of the VAE, then of the RNN
        self.register_buffer("prepared", torch.tensor(False))  # whether the rollouts have served their purpose


class WorldModel(Learner[WorldModelSettings]):
    """Only the first and last stages take environment steps."""

    network: WorldModelNetwork

    def __init__(self, network: WorldModelNetwork, settings: WorldModelSettings, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self._env, self._length = setup.env, max(settings.rollout_frames // settings.envs, 2)
        self._random = RandomActions(self.envs, settings.explore_repeat, self.rng)
        self._stages = self.saved["stages"] = _Stages()
        self._evolution = self.saved["evolution"] = Evolution(network.controller).to(self.device)
        self._worked_on = ""
        # A whole generation, since its last episodes to end are its longest.
        self.envs.recent_returns = deque(maxlen=settings.population * settings.trials)

    def open(self, folder: Path) -> None:
        self._folder = folder
        self._evolution.start(self.settings.population, self.rng)

    def finish(self) -> None:
        if self._stages.prepared:
            shutil.rmtree(self._folder / "rollouts", ignore_errors=True)

    def milestone(self) -> Hashable:
        return super().milestone(), int(self._stages.updates) // _CURVE_UPDATES, self._stage()

    def curve_columns(self) -> dict[str, Any]:
        return {"stage": self._worked_on}

    def _stage(self) -> str:
        settings, updates = self.settings, int(self._stages.updates)
        if self.steps < self._length * settings.envs:
            return "rollouts"
        if updates < settings.vae_updates:
            return "vae"
        return "rnn" if updates < settings.vae_updates + settings.memory_updates else "controller"

    def advance(self) -> None:
        self._worked_on = self._stage()
        stages = {"rollouts": self._collect, "vae": self._fit_vae, "rnn": self._fit_rnn, "controller": self._evolve}
        stages[self._worked_on]()

    def _piece(self, row: int) -> Path:
        return self._folder / "rollouts" / f"{row // _PIECE:05}.npz"

    def _collect(self) -> None:
        row = self.steps // self.settings.envs
        piece = Rollouts.play(self.envs, self._random, min(_PIECE, self._length - row))
        self._piece(row).parent.mkdir(exist_ok=True)
        piece.write(self._piece(row))
        self.steps += piece.action.size

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts.read([self._piece(row) for row in range(0, self._length, _PIECE)], self._length)

    @cached_property
    def _latents(self) -> Tensor:
        """[T, N, L], once the VAE is final."""
        with torch.no_grad():
            means = torch.stack([self.network.encode(self.tensor(obs))[0] for obs in self._rollouts.obs])
        if self.settings.vae_updates:
            self.network.latent_scale.fit(means.flatten(0, 1))
        return self.network.latent_scale(means)

    def _draw(self, last_row: int) -> tuple[Any, Any]:
        size = self.settings.batch_size
        return self.rng.integers(last_row + 1, size=size), self.rng.integers(self.settings.envs, size=size)

    def _fit_vae(self) -> None:
        obs = self.tensor(self._rollouts.obs[self._draw(self._length - 1)])
        loss = losses.vae_loss(self.network, obs, self.settings.kl_weight, self.generator)
        self.descend(loss, int(self._stages.updates) / self.settings.vae_updates)
        self._stages.updates += 1

    def _fit_rnn(self) -> None:
        settings, length = self.settings, min(self.settings.sequence_steps + 1, self._length)
        first, game = self._draw(self._length - length)
        at = first + np.arange(length)[:, None], game
        action, reward, ended = (torch.from_numpy(values[at]).to(self.device) for values in self._rollouts[1:])
        loss = losses.memory_loss(self.network, self._latents[at], action, reward, ended)
        self.descend(loss, (int(self._stages.updates) - settings.vae_updates) / settings.memory_updates)
        self._stages.updates += 1

    def _prepare_controller(self) -> None:
        network, rollouts = self.network, self._rollouts
        action, ended = (torch.from_numpy(values).to(self.device) for values in (rollouts.action, rollouts.ended))
        before, _ = losses.memories(network, self._latents, action, ended)
        shown = slice(_PICTURED_STEPS), 0
        content = picture(network, self.tensor(rollouts.obs[shown].copy()), action[shown], ended[shown])
        write_atomically(self._folder / "world-model.png", content)
        if self.settings.vae_updates or self.settings.memory_updates:  # else a parent's controller is still valid
            rows = zip(rollouts.obs, before, strict=True)
            network.context_scale.fit(torch.cat([network.context(self.tensor(obs), memory) for obs, memory in rows]))
            nn.init.zeros_(network.controller.weight)
            nn.init.zeros_(network.controller.bias)
            self._evolution.start(self.settings.population, self.rng)
        self._stages.prepared.fill_(True)
        del self._rollouts

    @torch.no_grad()
    def _evolve(self) -> None:
        if not self._stages.prepared:
            self._prepare_controller()
        seeds = [draw_seed(self._env, self.settings, self.rng) for _ in range(self.settings.trials)]
        returns, steps = play_population(self.network, self._evolution.ask(), seeds, self.envs)
        self._evolution.tell(returns)
        self.losses.append(-float(returns.mean()))
        self.steps += steps
