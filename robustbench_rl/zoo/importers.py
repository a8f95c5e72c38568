"""Other people's checkpoints, recognised by the names of their weights."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from robustbench_rl.envs.base import Preprocessing
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import NATURE_CONVS, Architecture, Head
from robustbench_rl.networks.network import Network
from robustbench_rl.zoo.checkpoints import ACTION_COUNT

Tensors = Mapping[str, Tensor]


class Imported(NamedTuple):
    network: Network
    agent: str
    family: str  # of the games that this format is for
    preprocessing: Preprocessing | None


def _fill(architecture: Architecture, tensors: Tensors, layers: list[str]) -> Network:
    """`layers` names the foreign layers in the order of ours: trunk, head, value."""
    network = Network(architecture)
    theirs = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    if unused := sorted(tensors.keys() - set(theirs)):
        raise ValueError(f"it also has {unused[0]}")
    for (_, parameter), key in zip(network.named_parameters(), theirs, strict=True):
        if tensors[key].shape != parameter.shape:
            raise ValueError(f"{key} has the shape {tuple(tensors[key].shape)}, not {tuple(parameter.shape)}")
        parameter.data.copy_(tensors[key])
    return network


def _atari_dueling(tensors: Tensors) -> Imported:
    actions, hidden = tensors["advantage.2.weight"].shape
    architecture = Architecture(
        obs_shape=(1, 84, 84), actions=actions, head="dueling", convs=NATURE_CONVS, hidden=(hidden,)
    )
    layers = ["cnn.0", "cnn.2", "cnn.4", "advantage.0", "advantage.2", "value.0", "value.2"]
    return Imported(_fill(architecture, tensors, layers), "dqn", "atari", "bcl")


def _atari_v1(tensors: Tensors) -> Imported:
    actions, hidden = tensors["model.9.weight"].shape
    architecture = Architecture(
        obs_shape=(1, 80, 80), actions=actions, head="plain", convs=NATURE_CONVS, hidden=(hidden,)
    )
    return Imported(_fill(architecture, tensors, [f"model.{i}" for i in (0, 2, 4, 7, 9)]), "dqn", "atari", "v1")


def _procgen(tensors: Tensors) -> Imported:
    split = {key: value for key, value in tensors.items() if not key.startswith(("logits_fc.", "model.16."))}
    for part in ("weight", "bias"):  # their last layer holds the logits, then the value
        split[f"logits.{part}"], split[f"value.{part}"] = (
            tensors[f"model.16.{part}"][:-1],
            tensors[f"model.16.{part}"][-1:],
        )
    layers = []
    for stage in (0, 4, 8):
        layers += [f"model.{stage}", *(f"model.{stage + block}.model.{conv}" for block in (2, 3) for conv in (1, 3))]
    architecture = Architecture(
        obs_shape=(3, 64, 64), actions=15, head="actor-critic", impala=(16, 32, 32), hidden=(256,)
    )
    return Imported(_fill(architecture, split, [*layers, "model.14", "logits", "value"]), "ppo", "procgen", None)


def _nature(tensors: Tensors, head: Head, layers: list[str]) -> Network:
    """The network of Mnih et al. (2015), on stacked frames."""
    actions, hidden = tensors[f"{layers[-2 if head == 'actor-critic' else -1]}.weight"].shape
    obs_shape = (tensors[f"{layers[0]}.weight"].shape[1], 84, 84)
    architecture = Architecture(obs_shape=obs_shape, actions=actions, head=head, convs=NATURE_CONVS, hidden=(hidden,))
    return _fill(architecture, tensors, layers)


def _pfrl_iqn(tensors: Tensors) -> Imported:
    layers = ["psi.0", "psi.2", "psi.4", "phi.0.linear", "f.0", "f.2"]
    return Imported(_nature(tensors, "quantile", layers), "iqn", "atari", "pfrl")


def _pfrl_dqn(tensors: Tensors) -> Imported:
    layers = ["0.layers.0", "0.layers.1", "0.layers.2", "0.output", "1"]
    return Imported(_nature(tensors, "plain", layers), "dqn", "atari", "pfrl")


def _cleanrl_dqn(tensors: Tensors) -> Imported:
    return Imported(_nature(tensors, "plain", [f"network.{i}" for i in (0, 2, 4, 7, 9)]), "dqn", "atari", "cleanrl")


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _sb3(tensors: Tensors, head: Head, extractor: str, last: list[str]) -> Imported:
    layers = [f"{extractor}.{name}" for name in ("cnn.0", "cnn.2", "cnn.4", "linear.0")]
    return Imported(_nature(tensors, head, [*layers, *last]), "dqn" if head == "plain" else "ppo", "atari", "sb3")


def _sb3_dqn(tensors: Tensors) -> Imported:
    return _sb3(_under("q_net.", tensors), "plain", "features_extractor", ["q_net.0"])


def _sb3_qr_dqn(tensors: Tensors) -> Imported:
    """It acts on the mean of its quantiles, and the last layer is linear, so its weights are averaged."""
    if ACTION_COUNT not in tensors:
        raise ValueError("the weights alone do not say how many actions there are; pass the whole zip")
    own, actions = _under("quantile_net.", tensors), int(tensors[ACTION_COUNT])
    for key in ("quantile_net.0.weight", "quantile_net.0.bias"):
        own[key] = own[key].unflatten(0, (-1, actions)).mean(0)
    return _sb3(own, "plain", "features_extractor", ["quantile_net.0"])


def _sb3_actor_critic(tensors: Tensors) -> Imported:
    """The value head is right only if the two share their features, as they do by default. No attack uses it."""
    unused = ("features_extractor.", "vf_features_extractor.", ACTION_COUNT)
    own = {key: value for key, value in tensors.items() if not key.startswith(unused)}
    if "pi_features_extractor.cnn.0.weight" not in own:  # before version 1.7
        own |= {f"pi_{key}": value for key, value in tensors.items() if key.startswith("features_extractor.")}
    return _sb3(own, "actor-critic", "pi_features_extractor", ["action_net", "value_net"])


# By a key that only this format has.
IMPORTERS: dict[str, tuple[str, Callable[[Tensors], Imported]]] = {
    "cnn.0.weight": ("Atari dueling", _atari_dueling),
    "model.9.weight": ("Atari v1", _atari_v1),
    "model.16.weight": ("Procgen", _procgen),
    "psi.0.weight": ("PFRL IQN", _pfrl_iqn),
    "0.layers.0.weight": ("PFRL DQN", _pfrl_dqn),
    "network.9.weight": ("CleanRL DQN", _cleanrl_dqn),
    "q_net.q_net.0.weight": ("Stable-Baselines3 DQN", _sb3_dqn),
    "quantile_net.quantile_net.0.weight": ("Stable-Baselines3 QR-DQN", _sb3_qr_dqn),
    "action_net.weight": ("Stable-Baselines3 PPO or A2C", _sb3_actor_critic),
}


def import_checkpoint(tensors: Tensors, source: str) -> Imported:
    # DataParallel adds the first prefix, and SA-DQN's own code the second.
    tensors = {key.removeprefix("module.").removeprefix("features."): value for key, value in tensors.items()}
    remedy = "For another network, write a function that builds it and pass --model file.py:function."
    for mark, (title, importer) in IMPORTERS.items():
        if mark in tensors:
            try:
                return importer(tensors)
            except (KeyError, ValueError, IndexError, RuntimeError) as error:
                problem = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise UsageError(f"{source} looks like the {title} format, but {problem}. {remedy}") from None
    titles = ", ".join(title for title, _ in IMPORTERS.values())
    raise UsageError(
        f"{source} is in none of the known formats ({titles}); its first key is {next(iter(tensors))}. {remedy}"
    )
