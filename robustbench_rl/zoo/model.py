"""A loaded model: its ways to act, the check that it fits its game, and writing it as weights and a card."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.agents.inputs import unwrap, wrap
from robustbench_rl.agents.kinds import KINDS, card_network, policy_of
from robustbench_rl.agents.policy import Policy
from robustbench_rl.agents.smoothing import SmoothedPolicy
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.eps import format_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.specs.cards import Card, Training, write_card
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.loading import ActOptions
from robustbench_rl.specs.stored import serialise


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
    chosen_unit: str | None = None  # of eps, if the user has named one
    samples: bool = False  # whether its actions are sampled unless greedy ones are asked for
    smooth: float = 0.0  # the deviation of the noise that it adds to its observations, in the unit of eps
    # Where the user has not said which inputs their policy takes: what gives the model with the game's own values.
    with_raw_inputs: "Callable[[], Model] | None" = field(default=None, compare=False)
    about: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for a leaderboard: see its About

    @property
    def name_in_commands(self) -> str:
        return self.factory or self.name

    def in_play(self) -> "Model":
        """With the noise of smoothing in its policy. That comes last, since it must lie over all the rest."""
        if not self.smooth or isinstance(self.policy, SmoothedPolicy):
            return self
        return replace(self, policy=SmoothedPolicy(self.policy, self.smooth, describe(self.env)))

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


def check_fit(name: str, obs_shape: tuple[int, ...], actions: int, spec: EnvSpec, space: str | None = None) -> None:
    """`space` is the model's kind of action, if that is known."""
    env, remedy = describe(spec), "Was it trained on another game? Pass that one with --env."
    if obs_shape != env.obs_shape:
        raise UsageError(
            f"{name} takes observations of shape {obs_shape} but {spec.id} gives {env.obs_shape}. {remedy}"
        )
    if space not in (None, env.action_space.name):
        raise UsageError(f"{name} has {space} actions but {spec.id} has {env.action_space.name} ones. {remedy}")
    if actions != env.actions:
        raise UsageError(f"{name} has {actions} actions but {spec.id} has {env.actions}. {remedy}")


def save_model(path: Path, network: CardNetwork, agent: str, env: EnvSpec, history: Sequence[Training]) -> None:
    """Write the card at `path` and the weights beside it. The card goes last: it marks the model whole."""
    weights = serialise(network.state_dict())
    settings = history[-1].settings if history else {}
    trained_for = settings.get("eps") if settings.get("threat") == LINF else None
    card = Card(
        agent=agent,
        sha256=hashlib.sha256(weights).hexdigest(),
        eps=(trained_for,) if env.eps_unit and trained_for else None,  # only 1/255 has a default grid
        smooth=settings.get("smooth") or None,
        env=env,
        architecture=network.architecture,
        history=tuple(history),
    )
    write_atomically(path.with_suffix(".safetensors"), weights)
    write_card(path, card)


def with_acting(models: Sequence[Model], options: ActOptions) -> list[Model]:
    """Each option goes to the models that have it, and becomes part of their names: `catch-muzero:search=direct`."""
    if options.simulations and options.search != "mcts":
        raise UsageError(f"--search {options.search} runs no simulations. Leave out --simulations.")
    changed, unused = options.model_dump(exclude_defaults=True), options.model_fields_set - {"smooth"}
    result = []
    for model in models:
        layers, policy = unwrap(model.policy)
        if network := card_network(policy):
            offered = KINDS[network.architecture.head].options
            unused -= set(offered)
            if marks := [f"{key}={changed[key]}" for key in offered if key in changed]:
                model = replace(
                    model, name=":".join([model.name, *marks]), policy=wrap(layers, policy_of(network, options))
                )
        if options.smooth not in (None, model.smooth):
            refuse_to_smooth(model.env)
            name, smooth = f"{model.name}:smooth={format_eps(options.smooth or 0)}", options.smooth or 0
            model = replace(model, name=name, smooth=smooth, chosen_unit=model.env.eps_unit)
        result.append(model)
    if unused:
        help_text = ActOptions.model_fields[min(unused)].description or ""
        raise UsageError(f"--{min(unused)} is for {help_text.split(':')[0]}, and no model here is one. Leave it out.")
    return result


def refuse_to_smooth(env: EnvSpec) -> None:
    if env.masks:
        raise UsageError(f"Noise would spoil the action masks of {env.id}. Leave out --smooth.")
