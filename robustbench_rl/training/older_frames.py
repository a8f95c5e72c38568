"""Giving an Atari parent a longer stack of frames, without changing its scores."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robustbench_rl.agents.kinds import card_network, policy_of
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import Network
from robustbench_rl.zoo.model import Model


def with_older_frames(parent: Model | None, count: object) -> Model:
    """The first convolution gets weights of zero for them."""
    network = card_network(parent.policy) if parent and family(parent.env.id) == "atari" else None
    if not (parent and isinstance(network, Network) and (network.architecture.convs or network.architecture.impala)):
        raise UsageError("--add-frames needs --from with a convolutional DQN, IQN or PPO on Atari. Else use --frames.")
    if type(count) is not int or count < 1:
        raise UsageError(f"--add-frames must be a whole number above 0, not {count!r}.")
    frames, *size = network.architecture.obs_shape
    env = describe(EnvSpec.parse(parent.env.plain() | {"frames": frames + count}, "With --add-frames")).spec

    weights = network.state_dict()
    for layer in network.input_layers():
        weights |= {f"trunk.0.{name}": _oldest_repeated(value, count) for name, value in layer.named_buffers()}
    first = next(name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d)) + ".weight"
    weights[first] = nn.functional.pad(weights[first], (0, 0, 0, 0, count, 0))

    with torch.random.fork_rng(devices=[]):
        wider = Network(network.architecture.model_copy(update={"obs_shape": (frames + count, *size)}))
    wider.load_state_dict(weights)
    return replace(parent, env=env, policy=policy_of(wider))


def _oldest_repeated(per_frame: Tensor, count: int) -> Tensor:
    return torch.cat([per_frame[:1]] * count + [per_frame]) if per_frame.ndim else per_frame
