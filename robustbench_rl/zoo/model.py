"""A loaded model, and the check that it fits its game."""

import hashlib
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.policy import Policy
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe, make_env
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

    @property
    def name_in_commands(self) -> str:
        return self.factory or self.name

    def __repr__(self) -> str:
        return f"Model({self.name!r}, env={self.env.id!r}, agent={self.agent!r})"


def hash_weights(module: nn.Module, salt: str = "") -> str:
    digest = hashlib.sha256(f"{salt}{module}".encode())
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            digest.update(
                name.encode() + value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            )
    return digest.hexdigest()


def check_fit(name: str, obs_shape: tuple[int, ...], actions: int, spec: EnvSpec) -> None:
    env, remedy = describe(spec), "Was it trained on another game? Pass that one with --env."
    if obs_shape != env.obs_shape:
        raise UsageError(
            f"{name} takes observations of shape {obs_shape} but {spec.id} gives {env.obs_shape}. {remedy}"
        )
    if actions != env.actions:
        raise UsageError(f"{name} has {actions} actions but {spec.id} has {env.actions}. {remedy}")


def check_own_policy(model: Model) -> None:
    """Try a user's policy on a real observation, for the faults that would make its results wrong."""
    name, env = model.name, describe(model.env)
    runner = Runner(name, model.policy, env.obs_shape, env.action_space, torch.device("cpu"))
    with closing(make_env(model.env)) as game:
        obs = torch.cat([to_tensor(game.reset(0)[None]), runner.sample[:3]])

    def scores(batch: Tensor) -> Tensor:
        try:
            with torch.no_grad():
                return runner.policy.scores(batch.clone(), runner.initial_state(len(batch)))
        except Exception as error:
            hint = " Does it need another --preprocessing?" if family(env.spec.id) == "atari" else ""
            raise UsageError(
                f"{name} fails on observations of shape {tuple(batch.shape)} from {env.spec.id}: {error}.{hint}"
            ) from error

    first = scores(obs)
    if not isinstance(first, Tensor) or first.ndim != 2 or len(first) != len(obs) or first.dtype != torch.float32:
        raise UsageError(f"{name} must return one float32 tensor of scores, of shape [batch, actions].")
    check_fit(name, env.obs_shape, first.shape[1], model.env)
    runner.refuse_nan(first[0].isnan().any(), "scores")
    if not torch.allclose(first, scores(obs), rtol=0, atol=0, equal_nan=True):
        raise UsageError(
            f"{name} gives different scores for the same input. Subclass robustbench_rl.Policy, keep memory "
            "in its state, and draw from the rng that act() is given."
        )
    size = float(first.nan_to_num(neginf=0).abs().max())
    if not torch.allclose(first[:2], scores(obs[:2]), rtol=1e-3, atol=1e-3 * size, equal_nan=True):
        raise UsageError(f"The scores of {name} depend on the other rows of the batch. Treat each row on its own.")
