"""A Stable-Baselines3 model or policy that is already in memory. Its own layers are used, custom ones too."""

import math
from typing import Any

from torch import Tensor, nn

from robustbench_rl.agents.critics import Critic, MeanOfQNetworks
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.layers import MeanOverQuantiles
from robustbench_rl.zoo.importers.base import FACTORY_ADVICE
from robustbench_rl.zoo.importers.sb3.layers import (
    Bounds,
    LastSteps,
    LstmPolicy,
    Sb3Agent,
    as_imported,
    back_to_pixels,
    rescalings,
)


def is_stable_baselines(thing: object) -> bool:
    return _is_a(thing, "BaseAlgorithm") or _is_a(thing, "BasePolicy")


def _is_a(thing: object, name: str) -> bool:
    bases = type(thing).__mro__
    return any(
        kind.__name__ == name and kind.__module__.startswith(("stable_baselines3.", "sb3_contrib.")) for kind in bases
    )


def from_live(thing: Any, name: str) -> Sb3Agent:
    from robustbench_rl.zoo.importers.sb3.spaces import holds_images, is_image

    is_policy = isinstance(thing, nn.Module)
    policy = copy_of(thing if is_policy else thing.policy).cpu().eval()
    if (kind := type(policy.action_space).__name__) not in ("Discrete", "Box"):
        raise UsageError(f"{name} has the actions {policy.action_space}. Only Discrete ones and a Box are supported.")
    if holds_images(space := policy.observation_space):
        raise UsageError(f"{name} observes a Dict with images in it, and we support only Dicts of vectors.")
    bounds, critic = None, None
    if kind == "Box":
        bounds = tuple(policy.action_space.low.ravel().tolist()), tuple(policy.action_space.high.ravel().tolist())
        extractor, head, agent, critic = _actor_and_critic(policy, bounds, name)
    else:
        extractor, head, agent = _scoring_layers(policy, name)
    if hasattr(policy, "lstm_actor"):
        try:
            network: nn.Module = LstmPolicy(_features(policy, extractor), policy.lstm_actor.state_dict(), head)
        except ValueError as error:
            raise UsageError(f"{name} cannot be played, since {error}. Wrap it in an rb.Policy.") from None
    else:
        network = _in_order(_features(policy, extractor), head)
    last_steps = None
    if not is_policy:
        last = thing._last_obs, thing._last_original_obs
        last_steps = LastSteps(hasattr(thing, "gae_lambda"), thing.num_timesteps, *last)
    imported = as_imported(network, agent, is_image(space), action_bounds=bounds, critic=critic)
    return Sb3Agent(imported, space, _is_a(policy, "MaskableActorCriticPolicy"), last_steps)


def _features(policy: Any, extractor: nn.Module) -> nn.Sequential:
    """Layers from an observation as we give it (pixels in [0, 1], a Dict as one vector) to the policy's features."""
    from gymnasium import spaces

    from robustbench_rl.zoo.importers.sb3.spaces import is_image

    space = policy.observation_space
    if is_image(space) and not policy.normalize_images:
        return nn.Sequential(back_to_pixels(space.shape), extractor)
    if not isinstance(space, spaces.Dict):
        return nn.Sequential(extractor)
    if type(extractor).__module__.startswith("stable_baselines3."):  # it only joins the parts again
        return nn.Sequential(nn.Flatten())
    shapes = {
        key: part.shape if isinstance(part, spaces.Box) else (spaces.flatdim(part),) for key, part in space.items()
    }
    return nn.Sequential(_ByKey(shapes), extractor)


class _ByKey(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.shapes = shapes

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        parts = obs.split([math.prod(shape) for shape in self.shapes.values()], 1)
        return {key: part.reshape(-1, *shape) for (key, shape), part in zip(self.shapes.items(), parts, strict=True)}


def _scoring_layers(policy: Any, name: str) -> tuple[nn.Module, nn.Sequential, str]:
    """The features extractor, the layers after it, and the kind of agent."""
    if hasattr(policy, "mlp_extractor") and hasattr(policy.mlp_extractor, "policy_net"):
        return policy.pi_features_extractor, _in_order(policy.mlp_extractor.policy_net, policy.action_net), "ppo"
    if hasattr(policy, "q_net"):
        return policy.q_net.features_extractor, _in_order(policy.q_net.q_net), "dqn"
    if hasattr(policy, "quantile_net"):
        network, by_quantile = policy.quantile_net, nn.Unflatten(1, (policy.n_quantiles, -1))
        return network.features_extractor, _in_order(network.quantile_net, by_quantile, MeanOverQuantiles()), "dqn"
    raise UsageError(f"{name} is not laid out as DQN, QR-DQN, PPO or A2C are. {FACTORY_ADVICE}")


def _actor_and_critic(policy: Any, bounds: Bounds, name: str) -> tuple[nn.Module, nn.Sequential, str, Critic | None]:
    to_game, to_unit = rescalings(bounds)
    if hasattr(policy, "mlp_extractor"):
        extractor, head, agent = _scoring_layers(policy, name)
        features = _features(policy, policy.vf_features_extractor)
        value = Critic(_in_order(features, policy.mlp_extractor.value_net, policy.value_net), False)
        head = _in_order(head, nn.Tanh(), to_game) if policy.squash_output else head
        return extractor, head, agent, None if hasattr(policy, "lstm_actor") else value
    if not (hasattr(policy, "actor") and hasattr(policy.critic, "q_networks")):
        raise UsageError(f"{name} is not laid out as PPO, A2C, SAC, TD3 or DDPG are. {FACTORY_ADVICE}")
    actor, networks = policy.actor, list(policy.critic.q_networks)
    critic = Critic(MeanOfQNetworks(_features(policy, policy.critic.features_extractor), to_unit, networks), True)
    if hasattr(actor, "latent_pi"):
        return actor.features_extractor, _in_order(actor.latent_pi, actor.mu, nn.Tanh(), to_game), "sac", critic
    return actor.features_extractor, _in_order(actor.mu, to_game), "td3", critic


def _in_order(*parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(layer for part in parts for layer in (part if type(part) is nn.Sequential else [part])))
