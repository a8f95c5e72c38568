"""A loaded model, and the check that it fits its game."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.agents.policy import Policy
from robustbench_rl.envs.action_space import Box
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.cards import Training


@dataclass(frozen=True)
class Model:
    """An agent together with the game that it plays."""

    name: str
    env: EnvSpec
    policy: Policy
    agent: str  # as `train --agent` names it, or "own" for a user's policy
    sha256: str
    history: tuple[Training, ...] = ()
    factory: str | None = None  # what makes a user's policy again
    eps: tuple[float, ...] | None = None  # what it was published at
    samples: bool = False  # whether its actions are sampled unless greedy ones are asked for
    # Where the user has not said which inputs their policy takes: what gives the model with the game's own values.
    with_raw_inputs: "Callable[[], Model] | None" = field(default=None, compare=False)
    about: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for a leaderboard: see its About

    @property
    def name_in_commands(self) -> str:
        return self.factory or self.name

    def __repr__(self) -> str:
        return f"Model({self.name!r}, env={self.env.id!r}, agent={self.agent!r})"


def hash_weights(module: nn.Module, salt: str = "") -> str:
    digest = hashlib.sha256(f"{salt}{module}".encode())
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            digest.update(
                name.encode() + value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            )
    return digest.hexdigest()


def check_fit(name: str, obs_shape: tuple[int, ...], actions: int, spec: EnvSpec, box: bool | None = None) -> None:
    """`box` is whether the model has box actions, if that is known."""
    env, remedy = describe(spec), "Was it trained on another game? Pass that one with --env."
    if obs_shape != env.obs_shape:
        raise UsageError(
            f"{name} takes observations of shape {obs_shape} but {spec.id} gives {env.obs_shape}. {remedy}"
        )
    if box is not None and box != isinstance(env.action_space, Box):
        kinds = ("box", "discrete") if box else ("discrete", "box")
        raise UsageError(f"{name} has {kinds[0]} actions but {spec.id} has {kinds[1]} ones. {remedy}")
    if actions != env.actions:
        raise UsageError(f"{name} has {actions} actions but {spec.id} has {env.actions}. {remedy}")
