"""Other people's checkpoints, recognised by the names of their weights."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import NATURE_CONVS, Architecture, Head
from robustbench_rl.networks.layers import ExpectedValue
from robustbench_rl.networks.network import Network
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import Contents, checked, refuse_rllib_state, under
from robustbench_rl.zoo.importers.base import FACTORY_ADVICE, CheckpointFile, Imported, fitting_layers
from robustbench_rl.zoo.inert.pickles import StandIn
from robustbench_rl.zoo.saved_settings import (
    ask_for_activation,
    refuse_statistics,
    saved_setting,
    stated_activation,
    with_activation,
)
from robustbench_rl.zoo.weights import only_network, prefixes_before, unwrapped

Tensors = Mapping[str, Tensor]


_PLAIN_LAYERS = {
    "Conv2d",
    "Linear",
    "Flatten",
    "Identity",
    "MaxPool2d",
    "Sequential",
    "Module",
    "ModuleList",
    "ModuleDict",
}


def dense_layer(tensors: Tensors) -> nn.Linear:
    """A linear layer with the given `weight` and `bias`."""
    layer = nn.Linear(*tensors["weight"].shape[::-1])
    layer.load_state_dict(tensors)
    return layer


def _fill(architecture: Architecture, tensors: Tensors, layers: list[str]) -> Network:
    """`layers` names the foreign layers in the order of ours: trunk, head, value."""
    with torch.device("meta"):  # allocate nothing until the shapes are known to fit
        network = Network(architecture)
    theirs = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    if unused := sorted(tensors.keys() - set(theirs)):
        raise ValueError(f"it also has {unused[0]}")
    weights = {}
    for (name, parameter), key in zip(network.named_parameters(), theirs, strict=True):
        if tensors[key].shape != parameter.shape:
            raise ValueError(f"{key} has the shape {tuple(tensors[key].shape)}, not {tuple(parameter.shape)}")
        weights[name] = tensors[key].float().clone(memory_format=torch.contiguous_format)
    network.load_state_dict(weights, assign=True)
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


def nature_network(
    tensors: Tensors, head: Head, layers: list[str], hidden: bool = True, size: tuple[int, ...] = (84, 84)
) -> Network:
    """The network of Mnih et al. (2015), on images of this size. Without `hidden`, it ends in that layer."""
    outputs, width = tensors[f"{layers[-2 if head == 'actor-critic' else -1]}.weight"].shape
    obs_shape, sizes = (tensors[f"{layers[0]}.weight"].shape[1], *size), (width,) if hidden else ()
    architecture = Architecture(obs_shape=obs_shape, actions=outputs, head=head, convs=NATURE_CONVS, hidden=sizes)
    return _fill(architecture, tensors, layers)


def _pfrl_iqn(tensors: Tensors) -> Imported:
    layers = ["psi.0", "psi.2", "psi.4", "phi.0.linear", "f.0", "f.2"]
    return Imported(nature_network(tensors, "quantile", layers), "iqn", "atari", "pfrl")


def _pfrl_dqn(tensors: Tensors) -> Imported:
    layers = ["0.layers.0", "0.layers.1", "0.layers.2", "0.output", "1"]
    return Imported(nature_network(tensors, "plain", layers), "dqn", "atari", "pfrl")


def _cleanrl_atari_dqn(tensors: Tensors) -> Imported:
    """CleanRL's DQN for Atari, or its C51 if the file has `atoms`."""
    weights = {key: value for key, value in tensors.items() if key != "atoms"}
    network = nature_network(weights, "plain", [f"network.{i}" for i in (0, 2, 4, 7, 9)])
    if "atoms" in tensors:
        return Imported(
            nn.Sequential(*network.decision_layers(), _expected_value(tensors, 9)), "dqn", "atari", "cleanrl"
        )
    return Imported(network, "dqn", "atari", "cleanrl")


def _expected_value(tensors: Tensors, last: int) -> ExpectedValue:
    atoms = tensors["atoms"]
    if atoms.ndim != 1 or not len(atoms) or len(tensors[f"network.{last}.bias"]) % len(atoms):
        raise ValueError("its atoms do not fit its last layer")
    return ExpectedValue(atoms)


def _cleanrl_atari_ppo(tensors: Tensors) -> Imported:
    layers = [*(f"network.{i}" for i in (0, 2, 4, 7)), "actor", "critic"]
    return Imported(nature_network(tensors, "actor-critic", layers), "ppo", "atari", "cleanrl")


def _a2c_ppo_acktr(tensors: Tensors) -> Imported:
    """Kostrikov's package, whose files do not say which of its learners made them."""
    actions, hidden = tensors["dist.linear.weight"].shape
    architecture = Architecture(
        obs_shape=(tensors["base.main.0.weight"].shape[1], 84, 84),
        actions=actions,
        head="actor-critic",
        convs=((32, 8, 4), (64, 4, 2), (32, 3, 1)),
        hidden=(hidden,),
    )
    layers = [*(f"base.main.{i}" for i in (0, 2, 4, 7)), "dist.linear", "base.critic_linear"]
    return Imported(_fill(architecture, tensors, layers), "ppo", "atari", "sb3", samples=True)


def _cleanrl_mlp(tensors: Tensors, name: str, sizes: tuple[int, int], activation: type[nn.Module]) -> nn.Sequential:
    first, second, last = (dense_layer(under(f"{name}.{i}.", tensors)) for i in (0, 2, 4))
    if (first.out_features, second.out_features) != sizes or len(under(f"{name}.", tensors)) != 6:
        raise ValueError(f"its hidden layers are not of {sizes[0]} and {sizes[1]} units")
    if unused := [key for key in tensors if not key.startswith((f"{name}.", "critic.", "atoms"))]:
        raise ValueError(f"it also has {unused[0]}")
    return nn.Sequential(nn.Flatten(), first, activation(), second, activation(), last)


def _cleanrl_dqn(tensors: Tensors) -> Imported:
    layers = _cleanrl_mlp(tensors, "network", (120, 84), nn.ReLU)
    if "atoms" in tensors:
        layers.append(_expected_value(tensors, 4))
    return Imported(layers, "dqn", "gymnasium", None, raw_inputs=True)


def _cleanrl_ppo(tensors: Tensors) -> Imported:
    return Imported(_cleanrl_mlp(tensors, "actor", (64, 64), nn.Tanh), "ppo", "gymnasium", None, raw_inputs=True)


class Format(NamedTuple):
    title: str
    importer: Callable[[Tensors], Imported]
    activation: type[nn.Module] = nn.ReLU
    library: str | None = None  # which the user must name, where other scripts give their layers the same names


# By a key that no later format has.
FORMATS = {
    "cnn.0.weight": Format("Atari dueling", _atari_dueling),
    "model.9.weight": Format("Atari v1", _atari_v1),
    "model.16.weight": Format("Procgen", _procgen),
    "base.main.7.weight": Format("a2c_ppo_acktr", _a2c_ppo_acktr),
    "psi.0.weight": Format("PFRL IQN", _pfrl_iqn),
    "0.layers.0.weight": Format("PFRL DQN", _pfrl_dqn),
    "network.9.weight": Format("CleanRL Atari DQN or C51", _cleanrl_atari_dqn, library="cleanrl"),
    "network.7.weight": Format("CleanRL Atari PPO", _cleanrl_atari_ppo, library="cleanrl"),
    "network.4.weight": Format("CleanRL DQN or C51", _cleanrl_dqn, library="cleanrl"),
    "actor.4.weight": Format("CleanRL PPO", _cleanrl_ppo, nn.Tanh, "cleanrl"),
}


def import_state_dict(file: CheckpointFile, options: LoadOptions) -> Imported:
    contents, source = file.contents, file.source
    tensors = _without_noise(unwrapped(contents.tensors))
    for mark, known in FORMATS.items():
        if prefixes := prefixes_before(mark, tensors):
            prefix = only_network(prefixes, tensors, source)
            own = under(prefix, tensors)
            # Beside the layers there may be an optimiser, or a single number such as the step.
            own = {key: value for key, value in own.items() if value.ndim and not key.startswith("optim")}
            with fitting_layers(source, f"the {known.title} format"):
                imported = _as_played(known.importer(checked(own, source)), known, contents, source, options)
                if not options.says_not_normalised:
                    refuse_statistics(contents._replace(tensors=tensors), {prefix + key for key in own}, source, None)
                return imported
    refuse_rllib_state(contents.root, source)
    titles = ", ".join(known.title for known in FORMATS.values())
    raise UsageError(
        f"{source} is in none of the known formats (Stable-Baselines3, ATLA, {titles}); its first key is "
        f"{next(iter(tensors))}. {FACTORY_ADVICE}"
    )


def _as_played(imported: Imported, known: Format, contents: Contents, source: str, options: LoadOptions) -> Imported:
    """The network with the activation that it was played with. An error asks for it if nothing says which that was."""
    activation, is_mlp = stated_activation(contents, options, source), imported.family == "gymnasium"
    library = "cleanrl" if source.endswith(".cleanrl_model") else options.library
    if library not in (None, known.library):
        raise UsageError(f"{source} is in the {known.title} format, not in that of {library}. Leave out --library.")
    if known.library and not library and activation is None:
        raise ask_for_activation(source, known.title, known.library)
    if activation and is_mlp:
        assert isinstance(imported.network, nn.Sequential)
        imported = imported._replace(network=with_activation(imported.network, known.activation, activation))
    elif activation not in (None, known.activation):
        raise ValueError(f"its activation is {activation.__name__}")
    skip = saved_setting(contents, r"frame_?skip|skip_rate|action_repeat")
    if imported.family == "atari" and isinstance(skip, int) and skip != 4:
        raise ValueError(f"it was played with a frame skip of {skip}, and ours is 4")
    _check_layers(contents.layers, imported.network, activation or known.activation)
    return imported


def _without_noise(tensors: Tensors) -> dict[str, Tensor]:
    """NoisyNet layers (Fortunato et al., 2018) are evaluated at their mean weights."""
    noise = re.compile(r"(weight|bias)_(sigma|epsilon)$|\.sigma\.(weight|bias)$")
    mean = re.compile(r"(?<=weight)_mu$|(?<=bias)_mu$|\.mu(?=\.(weight|bias)$)")
    return {mean.sub("", key): value for key, value in tensors.items() if not noise.search(key)}


def _check_layers(saved: Mapping[str, StandIn], network: nn.Module, activation: type[nn.Module]) -> None:
    """A file of whole modules shows its activations and strides, which must be the format's."""
    strides = {layer.stride for layer in network.modules() if isinstance(layer, nn.Conv2d)}
    for name, layer in saved.items():
        kind = layer.name.rpartition(".")[2]
        if layer.name.startswith("torch.nn.modules.") and kind not in {*_PLAIN_LAYERS, activation.__name__}:
            raise ValueError(f"its layer {name} is a {kind}")
        usual = {key: value for key, value in vars(activation()).items() if isinstance(value, float | str)}
        if kind == activation.__name__ and any(
            layer.attributes.get(key, value) != value for key, value in usual.items()
        ):
            raise ValueError(f"its layer {name} has other settings than torch's defaults")
        if kind == "Conv2d" and not any(layer.attributes.get("stride") == stride for stride in strides):
            raise ValueError(f"its layer {name} has another stride")
