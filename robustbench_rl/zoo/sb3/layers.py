"""The networks of Stable-Baselines3's learners, rebuilt from their weights."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.agents.critics import Critic, MeanOfQNetworks
from robustbench_rl.networks.layers import Centre
from robustbench_rl.threat_model import PIXEL_MAX
from robustbench_rl.zoo.checkpoints import under
from robustbench_rl.zoo.importers import FACTORY_ADVICE, Imported, dense_layer, nature_network
from robustbench_rl.zoo.sb3.recurrent import LstmPolicy

_ACTIVATIONS = "torch.nn.modules.activation."
_CNN = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
ADVICE = f"If you trust it, load it with Stable-Baselines3 and pass the model to rb.evaluate. {FACTORY_ADVICE}"

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class Described(NamedTuple):
    """What a file says of its network beside the weights. None is the algorithm's default."""

    activation: str | None = None
    extractor: str | None = None
    scales_images: bool = True
    actions: int | None = None
    action_bounds: Bounds | None = None  # of a box
    squashes: bool = False  # PPO and A2C with gSDE: whether tanh keeps the action within those bounds
    clip_mean: float = 2.0  # SAC with gSDE
    obs_shape: tuple[int, ...] = ()
    sees_pixels: bool = False


def as_imported(network: nn.Module, agent: str, sees_pixels: bool, **more: Any) -> Imported:
    """One that sees pixels takes them in [0, 1] with channels first. Any other takes the game's own values."""
    if sees_pixels:
        return Imported(network, agent, None, "sb3", **more)
    return Imported(network, agent, "gymnasium", None, raw_inputs=True, **more)


def back_to_pixels(obs_shape: tuple[int, ...]) -> nn.Module:
    """For `normalize_images=False`."""
    layer = Centre(obs_shape)
    layer.scale.fill_(PIXEL_MAX)
    return layer


def _features(extractor: Mapping[str, Tensor], described: Described) -> list[nn.Module]:
    unscaled = [back_to_pixels(described.obs_shape)] if described.sees_pixels and not described.scales_images else []
    if not extractor:
        return [*unscaled, nn.Flatten()]
    cnn = nature_network(extractor, "plain", list(_CNN), hidden=False, size=described.obs_shape[1:])
    return [*unscaled, *cnn.decision_layers(), nn.ReLU()]


def _actors_extractor(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of PPO and A2C. Before version 1.7 there was only one."""
    known = r"(\w\w_)?features_ex|mlp_ex|action_net|value_net|log_std$|lstm_(actor|critic)\.|critic\.(weight|bias)$"
    if unknown := [key for key in tensors if not re.match(known, key)]:
        raise ValueError(f"it also has {unknown[0]}")
    return under("pi_features_extractor.", tensors) or under("features_extractor.", tensors)


def _joined(features: list[nn.Module], tensors: Mapping[str, Tensor], head: list[nn.Module]) -> nn.Module:
    if lstm := under("lstm_actor.", tensors):
        return LstmPolicy(nn.Sequential(*features), lstm, nn.Sequential(*head))
    return nn.Sequential(*features, *head)


def discrete_agent(tensors: Mapping[str, Tensor], described: Described) -> Imported:
    if is_actor_critic := "action_net.weight" in tensors:
        extractor, last = _actors_extractor(tensors), under("action_net.", tensors)
        stages = [under(f"mlp_extractor.{name}.", tensors) for name in ("shared_net", "policy_net")]
    else:
        name = "quantile_net" if "quantile_net.quantile_net.0.weight" in tensors else "q_net"
        extractor, head = under(f"{name}.features_extractor.", tensors), under(f"{name}.{name}.", tensors)
        final = f"{max(int(key.split('.')[0]) for key in head or ['0'])}."
        stages, last = [{key: value for key, value in head.items() if not key.startswith(final)}], under(final, head)
        if name == "quantile_net":  # it acts on the mean of its quantiles, and the last layer is linear
            last = {key: value.float().unflatten(0, (-1, described.actions)).mean(0) for key, value in last.items()}
    activation = _activation(described.activation or _ACTIVATIONS + ("Tanh" if is_actor_critic else "ReLU"))
    hidden = [layer for stage in stages for layer in _hidden_layers(stage, activation)]
    agent, pixels = "ppo" if is_actor_critic else "dqn", described.sees_pixels
    if hidden or "lstm_actor.weight_ih_l0" in tensors or not (extractor and pixels and described.scales_images):
        return as_imported(
            _joined(_features(extractor, described), tensors, [*hidden, dense_layer(last)]), agent, pixels
        )
    named, size = dict(extractor) | {f"last.{key}": value for key, value in last.items()}, described.obs_shape[1:]
    if not is_actor_critic:
        return as_imported(nature_network(named, "plain", [*_CNN, "last"], size=size), agent, pixels)
    # The value head is right only if the two share their features, as they do by default. No attack uses it.
    value = under("value_net.", tensors)
    if value["weight"].shape[1] != last["weight"].shape[1]:
        value = {key: torch.zeros_like(each[:1]) for key, each in last.items()}
    named |= {f"value.{key}": each for key, each in value.items()}
    return as_imported(nature_network(named, "actor-critic", [*_CNN, "last", "value"], size=size), agent, pixels)


def box_agent(tensors: Mapping[str, Tensor], described: Described) -> Imported:
    """It plays its mean action, on which gSDE's noise has no bearing."""
    assert described.action_bounds
    on_policy, critic = "action_net.weight" in tensors, None
    activation = _activation(described.activation or _ACTIVATIONS + ("Tanh" if on_policy else "ReLU"))
    to_game, to_unit = rescalings(described.action_bounds)
    if on_policy:
        shared, own, value = (
            _hidden_layers(under(f"mlp_extractor.{name}_net.", tensors), activation)
            for name in ("shared", "policy", "value")
        )
        extractor, squash = _actors_extractor(tensors), [nn.Tanh(), to_game] if described.squashes else []
        actor = [*shared, *own, dense_layer(under("action_net.", tensors)), *squash]
        if "lstm_actor.weight_ih_l0" not in tensors:
            features = _features(under("vf_features_extractor.", tensors) or extractor, described)
            layers = nn.Sequential(*features, *shared, *value, dense_layer(under("value_net.", tensors)))
            critic = Critic(layers, rates_actions=False)
    else:
        extractor = under("actor.features_extractor.", tensors)
        actor = [*_off_policy_actor(under("actor.", tensors), described, activation), nn.Tanh(), to_game]
        networks: list[nn.Module] = []
        while weights := under(f"critic.qf{len(networks)}.", tensors):
            networks.append(nn.Sequential(*_mlp(weights, activation)))
        features = _features(under("critic.features_extractor.", tensors), described)
        critic = Critic(MeanOfQNetworks(nn.Sequential(*features), to_unit, networks), rates_actions=True)
    agent = "ppo" if on_policy else "sac" if any(key.startswith("actor.log_std") for key in tensors) else "td3"
    network = _joined(_features(extractor, described), tensors, actor)
    return as_imported(network, agent, described.sees_pixels, action_bounds=described.action_bounds, critic=critic)


def _off_policy_actor(
    actor: Mapping[str, Tensor], described: Described, activation: type[nn.Module]
) -> list[nn.Module]:
    """Up to its tanh. Only SAC's has a deviation."""
    if not any(key.startswith("log_std") for key in actor):
        return _mlp(under("mu.", actor), activation)
    hidden = _hidden_layers(under("latent_pi.", actor), activation)
    if "mu.weight" in actor:
        return [*hidden, dense_layer(under("mu.", actor))]
    return [*hidden, dense_layer(under("mu.0.", actor)), nn.Hardtanh(-described.clip_mean, described.clip_mean)]


def rescalings(bounds: Bounds) -> tuple[nn.Module, nn.Module]:
    """From the range -1 to 1 to these bounds, and back."""
    low, high = torch.tensor(bounds)
    there, back = Centre((len(low),)), Centre((len(low),))
    there.scale.copy_((high - low) / 2)
    there.shift.copy_((high + low) / 2)
    back.scale.copy_(1 / there.scale)
    back.shift.copy_(-there.shift / there.scale)
    return there, back


def _mlp(weights: Mapping[str, Tensor], activation: type[nn.Module]) -> list[nn.Module]:
    final = f"{max(int(key.split('.')[0]) for key in weights or ['0'])}."
    hidden = {key: value for key, value in weights.items() if not key.startswith(final)}
    return [*_hidden_layers(hidden, activation), dense_layer(under(final, weights))]


def _activation(name: str) -> type[nn.Module]:
    """Only torch's own, which Stable-Baselines3 builds without arguments."""
    short = name.removeprefix(_ACTIVATIONS)
    if name == "torch.nn.modules.linear.Identity":
        return nn.Identity
    if not (name.startswith(_ACTIVATIONS) and short in nn.modules.activation.__all__):
        raise ValueError(f"its activation is {name[:80]}, which is not one of torch's")
    return getattr(nn, short)


def _hidden_layers(stage: Mapping[str, Tensor], activation: type[nn.Module]) -> list[nn.Module]:
    """Linear layers at the even places, each followed by an activation, which may have weights too."""
    layers: list[nn.Module] = []
    while f"{len(layers)}.weight" in stage:
        layers += [dense_layer(under(f"{len(layers)}.", stage)), activation()]
    nn.Sequential(*layers).load_state_dict(stage)
    return layers
