"""The networks of Stable-Baselines3's learners, rebuilt from their weights."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.agents.critics import Critic, MeanOfQNetworks
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.layers import Centre
from robustbench_rl.zoo.checkpoints import under
from robustbench_rl.zoo.importers import FACTORY_ADVICE, Imported, dense_layer, nature_network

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
    had_vec_normalize: bool = False
    action_bounds: Bounds | None = None  # of a box
    squashes: bool = False  # PPO and A2C with gSDE: whether tanh keeps the action within those bounds
    clip_mean: float = 2.0  # SAC with gSDE


def discrete_agent(tensors: Mapping[str, Tensor], described: Described, source: str) -> Imported:
    if is_actor_critic := "action_net.weight" in tensors:
        extractor = under("pi_features_extractor.", tensors) or under("features_extractor.", tensors)  # before 1.7
        stages = [under(f"mlp_extractor.{name}.", tensors) for name in ("shared_net", "policy_net")]
        last = under("action_net.", tensors)
        if unknown := [key for key in tensors if not re.match(r"(\w\w_)?features_ex|mlp_ex|action_net|value_net", key)]:
            raise ValueError(f"it also has {unknown[0]}")
    else:
        name = "quantile_net" if "quantile_net.quantile_net.0.weight" in tensors else "q_net"
        extractor, head = under(f"{name}.features_extractor.", tensors), under(f"{name}.{name}.", tensors)
        final = f"{max(int(key.split('.')[0]) for key in head or ['0'])}."
        stages, last = [{key: value for key, value in head.items() if not key.startswith(final)}], under(final, head)
        if name == "quantile_net":  # it acts on the mean of its quantiles, and the last layer is linear
            last = {key: value.float().unflatten(0, (-1, described.actions)).mean(0) for key, value in last.items()}
    activation = _activation(described.activation or _ACTIVATIONS + ("Tanh" if is_actor_critic else "ReLU"))
    hidden = [layer for stage in stages for layer in _hidden_layers(stage, activation)]
    agent = "ppo" if is_actor_critic else "dqn"
    if not extractor:
        module = nn.Sequential(nn.Flatten(), *hidden, dense_layer(last))
        return Imported(module, agent, "gymnasium", None, raw_inputs=True, needs_normaliser=described.had_vec_normalize)
    if not described.scales_images:
        raise UsageError(f"{source} scales its images in a way that it does not record. {ADVICE}")
    named = dict(extractor) | {f"last.{key}": value for key, value in last.items()}
    if hidden:
        features = nature_network(extractor, "plain", list(_CNN), hidden=False)
        return Imported(
            nn.Sequential(*features.decision_layers(), nn.ReLU(), *hidden, dense_layer(last)), agent, "atari", "sb3"
        )
    if not is_actor_critic:
        return Imported(nature_network(named, "plain", [*_CNN, "last"]), agent, "atari", "sb3")
    # The value head is right only if the two share their features, as they do by default. No attack uses it.
    value = under("value_net.", tensors)
    if value["weight"].shape[1] != last["weight"].shape[1]:
        value = {key: torch.zeros_like(each[:1]) for key, each in last.items()}
    named |= {f"value.{key}": each for key, each in value.items()}
    return Imported(nature_network(named, "actor-critic", [*_CNN, "last", "value"]), agent, "atari", "sb3")


def box_agent(tensors: Mapping[str, Tensor], described: Described, source: str) -> Imported:
    """It plays its mean action, on which gSDE's noise has no bearing."""
    assert described.action_bounds
    if any("features_extractor." in key and "sde_" not in key for key in tensors):
        raise UsageError(f"{source} has box actions and a features extractor with weights. {ADVICE}")
    on_policy = "action_net.weight" in tensors
    activation = _activation(described.activation or _ACTIVATIONS + ("Tanh" if on_policy else "ReLU"))
    to_game, to_unit = rescalings(described.action_bounds)
    if on_policy:
        shared, own, value = (
            _hidden_layers(under(f"mlp_extractor.{name}_net.", tensors), activation)
            for name in ("shared", "policy", "value")
        )
        squash = [nn.Tanh(), to_game] if described.squashes else []
        actor = [*shared, *own, dense_layer(under("action_net.", tensors)), *squash]
        critic = Critic(nn.Sequential(*shared, *value, dense_layer(under("value_net.", tensors))), rates_actions=False)
    else:
        actor = [*_off_policy_actor(under("actor.", tensors), described, activation), nn.Tanh(), to_game]
        networks: list[nn.Module] = []
        while weights := under(f"critic.qf{len(networks)}.", tensors):
            networks.append(nn.Sequential(*_mlp(weights, activation)))
        critic = Critic(MeanOfQNetworks(nn.Flatten(), to_unit, networks), rates_actions=True)
    return Imported(
        nn.Sequential(nn.Flatten(), *actor),
        "ppo" if on_policy else "sac" if "actor.latent_pi.0.weight" in tensors else "td3",
        "gymnasium",
        None,
        raw_inputs=True,
        needs_normaliser=described.had_vec_normalize,
        action_bounds=described.action_bounds,
        critic=critic,
    )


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
