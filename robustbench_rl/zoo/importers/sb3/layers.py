"""A Stable-Baselines3 agent before it is given a game, and its network, rebuilt from its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.agents.critics import Critic, MeanOfQNetworks
from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.networks.layers import Centre
from robustbench_rl.spaces.observations import PIXEL_MAX
from robustbench_rl.zoo.checkpoints import under
from robustbench_rl.zoo.importers.base import FACTORY_ADVICE, Imported
from robustbench_rl.zoo.importers.state_dicts import dense_layer, nature_network

if TYPE_CHECKING:
    from gymnasium import spaces
_ACTIVATIONS = "torch.nn.modules.activation."
_CNN = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
ADVICE = f"If you trust it, load it with Stable-Baselines3 and pass the model to rb.evaluate. {FACTORY_ADVICE}"

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class LastSteps:
    """What a model remembers of the end of its training. It shows whether a VecNormalize stood before it."""

    on_policy: bool
    steps: int
    shown: Any  # `_last_obs`: an array with a row for each game, a dict of those, or None
    original: Any  # `_last_original_obs`


@dataclass(frozen=True)
class Sb3Agent:
    imported: Imported
    space: "spaces.Space[Any]"  # of its observations, with an image's channels first
    masked: bool = False
    last_steps: LastSteps | None = None  # a policy alone has none
    from_old_gym: bool = False  # whose games had other bounds than Gymnasium's


class LstmPolicy(Policy):
    """A state is [B, layers, 2, H]: each layer's output, then its cell. `lstm` holds the weights of an nn.LSTM."""

    def __init__(self, features: nn.Module, lstm: Mapping[str, Tensor], head: nn.Module) -> None:
        super().__init__()
        self.features, self.head, self.cells = features, head, nn.ModuleList()
        if other := [key for key in lstm if "_reverse" in key or "weight_hr" in key]:
            raise ValueError(f"its LSTM has {other[0]}")
        while (suffix := f"_l{len(self.cells)}") and f"weight_ih{suffix}" in lstm:
            weights = {key.removesuffix(suffix): value for key, value in lstm.items() if key.endswith(suffix)}
            self.size = weights["weight_hh"].shape[1]
            self.cells.append(nn.LSTMCell(weights["weight_ih"].shape[1], self.size, bias="bias_ih" in weights))
            self.cells[-1].load_state_dict(weights)

    def initial_state(self) -> State:
        return torch.zeros(len(self.cells), 2, self.size)

    def _remember(self, obs: Tensor, state: State) -> Tensor:
        assert state is not None
        values, layers = self.features(obs), []
        for cell, memory in zip(self.cells, state.unbind(1), strict=True):
            values, inner = cell(values, memory.unbind(1))
            layers.append(torch.stack([values, inner], 1))
        return torch.stack(layers, 1)

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.head(self._remember(obs, state)[:, -1, 0])

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        return self._remember(obs, state)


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
    """An agent that sees pixels takes them in [0, 1] with channels first. Any other takes the game's own values."""
    if sees_pixels:
        return Imported(network, agent, None, "sb3", **more)
    return Imported(network, agent, "gymnasium", None, raw_inputs=True, **more)


def back_to_pixels(obs_shape: tuple[int, ...]) -> nn.Module:
    """A layer that scales [0, 1] back to 0..255, for a policy with `normalize_images=False`."""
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
    """The weights of the features extractor of PPO's or A2C's actor. Before version 1.7 the critic shared it."""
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
    """An agent with box actions. It plays its mean action, which gSDE's noise does not affect."""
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
    """The layers of SAC's or TD3's actor, up to its tanh. Only SAC's has a deviation."""
    if not any(key.startswith("log_std") for key in actor):
        return _mlp(under("mu.", actor), activation)
    hidden = _hidden_layers(under("latent_pi.", actor), activation)
    if "mu.weight" in actor:
        return [*hidden, dense_layer(under("mu.", actor))]
    return [*hidden, dense_layer(under("mu.0.", actor)), nn.Hardtanh(-described.clip_mean, described.clip_mean)]


def rescalings(bounds: Bounds) -> tuple[nn.Module, nn.Module]:
    """Layers that map the range -1 to 1 to these bounds, and back."""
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
    """The activation of this name. It must be one of torch's, which Stable-Baselines3 builds without arguments."""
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
