"""Turning any model into the network that a learner starts from."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_rl.agents.kinds import card_network, policy_of
from robustbench_rl.agents.policy import acts_greedily, decision_module
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.specs.cards import read_card
from robustbench_rl.specs.learners import AGENTS
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.training.fresh import user_network_for
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.zoo.loading import load_card
from robustbench_rl.zoo.model import Model


def agent_for(parent: Model | None, asked: str | None) -> str:
    """The kind of agent to train: the parent's, unless it has none."""
    if parent is None or parent.agent == "own":
        if asked is None:
            raise UsageError(f"Say which learner to use with --agent: {', '.join(AGENTS)}.")
        return asked.lower()
    if asked and {asked.lower(), parent.agent} == {"ppo", "rnd-ppo"}:  # the same network
        return asked.lower()
    if asked and asked.lower() != parent.agent:
        raise UsageError(
            f"{parent.name} is a {parent.agent} agent, and {asked} cannot go on from its scores. Leave out --agent."
        )
    return parent.agent


def parent_network(parent: Model, agent: str) -> CardNetwork:
    if parent.env.masks:
        raise UnsupportedError(f"{parent.name} plays with action masks, which our learners cannot train with.")
    ours = card_network(parent.policy)
    if not describe(parent.env).action_space.choices and not isinstance(ours, Network):
        raise UnsupportedError(
            f"{parent.name} cannot be trained on. With box actions a parent must be our own PPO, or a policy "
            "without memory in ATLA's format, with eps in its own unit."
        )
    if ours and parent.agent != "own":
        return copy.deepcopy(ours).requires_grad_()
    if agent not in ("dqn", "ppo", "rnd-ppo"):
        raise UnsupportedError(f"{agent} cannot go on from a module of your own. Use --agent dqn or ppo.")
    if isinstance(trained := getattr(parent.policy, "module", None), UserNetwork):
        return _trainable(copy.deepcopy(trained))
    if parent.agent != "own":
        raise UnsupportedError(
            f"{parent.name} has layers that a card cannot describe. Write its network as a class, and pass "
            "--from file.py:Class --weights FILE."
        )
    if not (parent.policy.stateless and acts_greedily(parent.policy)):
        raise UnsupportedError(f"{parent.name} has a memory or its own act(), so DQN and PPO cannot train it.")
    module = copy_of(decision_module(parent.policy)).eval()
    if not list(module.parameters()):
        raise UnsupportedError(f"{parent.name} has no parameters to train.")
    return _rebuilt(module, parent, agent) or _trainable(user_network_for(module, parent.factory, agent, parent.env))


def _trainable(network: UserNetwork) -> UserNetwork:
    """Layers that the user has frozen stay so, unless that is all of them."""
    if not any(parameter.requires_grad for parameter in network.module.parameters()):
        network.module.requires_grad_()
    return network


def trained_model(folder: Path, env: EnvSpec, ancestor: Model | None, name: str | None = None) -> Model:
    """The model in a run's folder. No file is run again: a user's network is copied from `ancestor`."""
    card, module = read_card(folder / "model.toml"), None
    env = env.model_copy(update={key: getattr(card.env, key) for key in ("normaliser", "eps_unit", "eps_scale")})
    if ancestor and card.architecture.own:
        module = copy_of(decision_module(ancestor.policy))
    with torch.random.fork_rng(devices=[]):
        return load_card(folder / "model.toml", name or folder.resolve().name, LoadOptions(), module, env)


def _rebuilt(module: nn.Module, parent: Model, agent: str) -> Network | None:
    """A built-in network with the module's weights, if it gives the same scores. Its card then needs no user's code."""
    layers = [layer for layer in module.modules() if not list(layer.children())]
    if not all(isinstance(layer, nn.Conv2d | nn.Linear | nn.ReLU | nn.Flatten | nn.Identity) for layer in layers):
        return None  # a new BatchNorm, say, changes the scores too little to show
    convs = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    dense = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    env = describe(parent.env)
    architecture = Architecture(
        obs_shape=env.obs_shape,
        actions=env.actions,
        head="actor-critic" if agent.endswith("ppo") else "plain",
        convs=tuple((layer.out_channels, layer.kernel_size[0], layer.stride[0]) for layer in convs),
        hidden=tuple(layer.out_features for layer in dense[:-1]),
    )
    with GlobalGenerators(0).in_use(), torch.no_grad():  # PPO's value head is new
        try:
            network, obs = Network(architecture), torch.rand(16, *env.obs_shape)
            ours = [layer for layer in network.decision_layers() if isinstance(layer, nn.Conv2d | nn.Linear)]
            for layer, theirs in zip(ours, [*convs, *dense], strict=True):
                layer.load_state_dict(theirs.state_dict())
            return network if torch.allclose(network(obs), module(obs), rtol=1e-4, atol=1e-5) else None
        except (RuntimeError, ValueError):
            return None


def with_older_frames(parent: Model | None, count: object) -> Model:
    """An Atari parent with a longer stack of frames. The first convolution gets weights of zero for the new ones."""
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
