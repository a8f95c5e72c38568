"""Writing a trained network as weights and a card."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.files import write_atomically
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.zoo.cards import Card, Training, least_format, write_card


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Tied weights are stored once for each name."""
    return safetensors.torch.save({k: v.detach().cpu().contiguous().clone() for k, v in tensors.items()}, metadata)


def save_model(path: Path, network: CardNetwork, agent: str, env: EnvSpec, history: Sequence[Training]) -> None:
    """Write the card at `path` and the weights beside it. The card goes last: it marks the model whole."""
    weights = serialise(network.state_dict())
    trained_for = history[-1].settings.get("eps") if history else None
    card = Card(
        format=least_format(env, network.architecture, history),
        agent=agent,
        sha256=hashlib.sha256(weights).hexdigest(),
        eps=(trained_for,) if env.eps_unit and trained_for else None,  # only 1/255 has a default grid
        env=env,
        architecture=network.architecture,
        history=tuple(history),
    )
    write_atomically(path.with_suffix(".safetensors"), weights)
    write_card(path, card)
