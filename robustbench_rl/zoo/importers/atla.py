"""The files of ATLA's code, which SA-PPO, PA-ATLA, WocaR, RADIAL-PPO and CAR share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.agents.kinds import build_network
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import NEVER_VARIED, Normaliser
from robustbench_rl.envs.robots import ANT_JOINT_VALUES
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import Contents, checked, reading, under
from robustbench_rl.zoo.importers.base import FACTORY_ADVICE, CheckpointFile, Imported, fitting_layers
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.values import as_array
from robustbench_rl.zoo.saved_settings import ask_for_activation, stated_activation, with_activation

_ROBOTS = {f"{robot}Env": f"{robot}-v2" for robot in ("Hopper", "Walker2d", "HalfCheetah", "Ant")}
_MOST_WRAPPERS = 16


def is_atla(contents: Contents) -> bool:
    return "policy_model.log_stdev" in contents.tensors and isinstance(contents.root, dict)


def import_atla(file: CheckpointFile, options: LoadOptions) -> Imported | None:
    contents, source = file.contents, file.source
    if not is_atla(contents):
        return None
    with fitting_layers(source, "ATLA's format"):
        network = _network(under("policy_model.", contents.tensors), under("val_model.", contents.tensors), source)
    env_id, normaliser = game_in(contents) or "", _normaliser(contents, source)
    without_contacts = env_id == "Ant-v2" and set(normaliser.deviation[ANT_JOINT_VALUES:]) == {NEVER_VARIED}
    env = EnvSpec(
        id=env_id,
        inputs="raw",
        normaliser=normaliser,
        contact_forces=False if without_contacts else None,
        eps_unit="std",
        unclipped_actions=True,
    )
    imported = Imported(network, "ppo", "gymnasium", None, raw_inputs=True, saved_env=env)
    if (activation := _other_activation(network, contents, source, options)) is None:
        return imported
    assert isinstance(network, Network)
    return imported._replace(network=with_activation(network.decision_layers(), nn.Tanh, activation))


def _other_activation(
    network: CardNetwork, contents: Contents, source: str, options: LoadOptions
) -> type[nn.Module] | None:
    """The network's activation, or None for tanh. ATLA's code allows others, and does not save which it used."""
    activation = stated_activation(contents, options, source)
    if isinstance(network, Network) and activation is None and options.library != "atla":
        raise ask_for_activation(source, "ATLA's code", "atla")
    return activation if isinstance(network, Network) and activation is not nn.Tanh else None


def adversary_in(contents: Contents, source: str, options: LoadOptions) -> CardNetwork:
    if not (is_atla(contents) and (tensors := under("adversary_policy_model.", contents.tensors))):
        raise UsageError(f"{source} holds no adversary in ATLA's format. Name a file such as attack-ppo-hopper.model.")
    with fitting_layers(source, "ATLA's format"):
        network = _network(tensors, {}, source)
    if (network.architecture.actions,) != network.architecture.obs_shape:
        raise UsageError(
            f"The adversary in {source} chooses directions for actions, as in PA-ATLA's training, and not "
            "perturbations. Use --attack director."
        )
    if activation := _other_activation(network, contents, source, options):
        assert isinstance(network, Network)
        network.head = with_activation(network.head, nn.Tanh, activation)
    return network


def game_in(contents: Contents) -> str | None:
    """The id of the robot that was pickled with the agent, found by its class."""
    game = _first_env(contents)
    for _ in range(_MOST_WRAPPERS):
        if not isinstance(game, StandIn):
            break
        if found := _ROBOTS.get(game.name.rpartition(".")[2]):
            return found
        game = game.attributes.get("env")
    return None


def _first_env(contents: Contents) -> Any:
    envs = contents.root.get("envs")
    return envs[0] if isinstance(envs, list) and envs else None


def _network(policy: Mapping[str, Tensor], value: Mapping[str, Tensor], source: str) -> CardNetwork:
    """A recurrent policy also holds the layers of a plain one, which it never uses."""
    policy = checked(policy, source)
    architecture, weights = _recurrent(policy) if "lstm.weight_ih_l0" in policy else _plain(policy)
    with torch.device("meta"):  # allocate nothing until the shapes are known to fit
        network = build_network(architecture)
    if architecture.head == "gaussian":
        critic = {f"value.{key}": each for key, each in _stream(checked(value, source), "final").items()}
        shapes = {key: each.shape for key, each in network.state_dict().items() if key.startswith("value.")}
        fits = {key: each.shape for key, each in critic.items()} == shapes
        weights |= critic if fits else {key: torch.zeros(shape) for key, shape in shapes.items()}
    network.load_state_dict({key: each.float().clone() for key, each in weights.items()}, assign=True)
    return network


def _plain(policy: Mapping[str, Tensor]) -> tuple[Architecture, dict[str, Tensor]]:
    head = _stream(policy, "final_mean")
    *hidden, actions = (len(each) for key, each in head.items() if key.endswith("weight"))
    inputs = policy["affine_layers.0.weight"].shape[1]
    architecture = Architecture(obs_shape=(inputs,), actions=actions, head="gaussian", hidden=tuple(hidden))
    return architecture, {f"head.{key}": each for key, each in head.items()} | {"log_std": policy["log_stdev"]}


def _stream(tensors: Mapping[str, Tensor], last: str) -> dict[str, Tensor]:
    """An MLP's weights under our names, where a tanh follows each hidden layer."""
    layers: list[dict[str, Tensor]] = []
    while layer := under(f"affine_layers.{len(layers)}.", tensors):
        layers.append(layer)
    layers.append(under(f"{last}.", tensors))
    return {f"{2 * at}.{key}": each for at, layer in enumerate(layers) for key, each in layer.items()}


def _recurrent(policy: Mapping[str, Tensor]) -> tuple[Architecture, dict[str, Tensor]]:
    (size, inputs), actions = policy["embedding_layer.weight"].shape, len(policy["output_layer.weight"])
    weights = {
        key.replace("_layer.", ".").removesuffix("_l0"): each
        for key, each in policy.items()
        if key.startswith(("embedding_layer.", "lstm.", "output_layer."))
    }
    return Architecture(obs_shape=(inputs,), actions=actions, head="gaussian-lstm", hidden=(size,)), weights


def _normaliser(contents: Contents, source: str) -> Normaliser:
    found = _first_env(contents)
    state_filter = found.attributes.get("state_filter") if isinstance(found, StandIn) else None
    if not (isinstance(state_filter, StandIn) and isinstance(statistics := state_filter.attributes.get("rs"), StandIn)):
        raise UsageError(f"{source} lacks the statistics that normalise its observations. Save 'envs' with it.")
    settings, earlier = state_filter.attributes, state_filter.attributes.get("prev_filter")
    if isinstance(earlier, StandIn) and not earlier.name.endswith(".Identity"):
        raise UsageError(f"{source} was played behind {earlier.name[:80]}, which we lack. {FACTORY_ADVICE}")
    if off := [name for name in ("center", "scale") if settings.get(name) is False]:
        raise UsageError(f"The normaliser of {source} has {off[0]}=False, which we lack. {FACTORY_ADVICE}")
    with reading(source):
        count, mean, squares = (as_array(statistics.attributes.get(name)).ravel() for name in ("_n", "_M", "_S"))
        clip = as_array(state_filter.attributes.get("clip") or 1e30).ravel()
        if not (len(count) == len(clip) == 1 and len(mean) == len(squares)):
            raise Malformed
    with np.errstate(all="ignore"):
        deviation = np.where((squares == 0) & (mean == 0), NEVER_VARIED, np.sqrt(squares / (count - 1)) + 1e-8)
    return Normaliser.parse({"mean": mean.tolist(), "deviation": deviation.tolist(), "clip": clip[0]}, source)
