"""A Stable-Baselines3 model or policy that is already in memory. Its own layers are used, custom ones too."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from robustbench_rl.agents.copies import copy_of
from robustbench_rl.agents.critics import Critic, MeanOfQNetworks
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.layers import MeanOverQuantiles
from robustbench_rl.user_code import user_code
from robustbench_rl.zoo.importers import FACTORY_ADVICE, Imported
from robustbench_rl.zoo.sb3.layers import Bounds, rescalings
from robustbench_rl.zoo.sb3.normalisers import live_normaliser

_HARMLESS_WRAPPERS = {"Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
_HARMLESS_VEC_WRAPPERS = {"VecNormalize", "VecMonitor", "VecTransposeImage", "VecCheckNan"}
_TRIED_OBSERVATIONS = 64


class LiveModel(NamedTuple):
    imported: Imported
    normaliser: Normaliser | None
    env_id: str | None  # if it trained on a registered game, as that is registered


def is_stable_baselines(thing: object) -> bool:
    bases = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(thing).__mro__}
    return bool(bases & {("stable_baselines3", "BaseAlgorithm"), ("stable_baselines3", "BasePolicy")})


def from_live(thing: Any, name: str) -> LiveModel:
    from stable_baselines3.common.preprocessing import is_image_space

    is_policy = isinstance(thing, nn.Module)
    policy = copy_of(thing if is_policy else thing.policy).cpu().eval()
    if (kind := type(policy.action_space).__name__) not in ("Discrete", "Box"):
        raise UsageError(f"{name} has the actions {policy.action_space}. Only Discrete ones and a Box are supported.")
    if type(space := policy.observation_space).__name__ != "Box" or hasattr(policy, "lstm_actor"):
        raise UsageError(f"{name} has a memory, or observations that are not a Box. Wrap it in an rb.Policy.")
    bounds, critic = None, None
    if kind == "Box":
        bounds = tuple(policy.action_space.low.ravel().tolist()), tuple(policy.action_space.high.ravel().tolist())
        module, agent, critic = _actor_and_critic(policy, bounds, name)
    else:
        module, agent = _scoring_layers(policy, name)
    pixels = is_image_space(space) and policy.normalize_images
    _check_actions(policy, module, pixels, name)
    atari = pixels and space.shape[1:] == (84, 84)
    imported = Imported(module, agent, None, "sb3" if atari else None, not pixels, action_bounds=bounds, critic=critic)
    if is_policy:
        return LiveModel(imported, None, None)
    return LiveModel(imported, live_normaliser(thing.get_vec_normalize_env()), _plain_game(thing.get_env()))


def _scoring_layers(policy: Any, name: str) -> tuple[nn.Sequential, str]:
    if hasattr(policy, "mlp_extractor") and hasattr(policy.mlp_extractor, "policy_net"):
        return _in_order(policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net), "ppo"
    if hasattr(policy, "q_net"):
        return _in_order(policy.q_net.features_extractor, policy.q_net.q_net), "dqn"
    if hasattr(policy, "quantile_net"):
        network, by_quantile = policy.quantile_net, nn.Unflatten(1, (policy.n_quantiles, -1))
        return _in_order(network.features_extractor, network.quantile_net, by_quantile, MeanOverQuantiles()), "dqn"
    raise UsageError(f"{name} is not laid out as DQN, QR-DQN, PPO or A2C are. {FACTORY_ADVICE}")


def _actor_and_critic(policy: Any, bounds: Bounds, name: str) -> tuple[nn.Sequential, str, Critic]:
    to_game, to_unit = rescalings(bounds)
    if hasattr(policy, "mlp_extractor"):
        actor, agent = _scoring_layers(policy, name)
        value = _in_order(policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net)
        return _in_order(actor, nn.Tanh(), to_game) if policy.squash_output else actor, agent, Critic(value, False)
    if not (hasattr(policy, "actor") and hasattr(policy.critic, "q_networks")):
        raise UsageError(f"{name} is not laid out as PPO, A2C, SAC, TD3 or DDPG are. {FACTORY_ADVICE}")
    actor, networks = policy.actor, list(policy.critic.q_networks)
    critic = Critic(MeanOfQNetworks(policy.critic.features_extractor, to_unit, networks), True)
    if hasattr(actor, "latent_pi"):
        return _in_order(actor.features_extractor, actor.latent_pi, actor.mu, nn.Tanh(), to_game), "sac", critic
    return _in_order(actor.features_extractor, actor.mu, to_game), "td3", critic


def _in_order(*parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(layer for part in parts for layer in (part if type(part) is nn.Sequential else [part])))


def _check_actions(policy: Any, module: nn.Module, pixels: bool, name: str) -> None:
    """A subclass may do more than its layers show."""
    from stable_baselines3.common.preprocessing import preprocess_obs

    space, rng = policy.observation_space, np.random.default_rng(0)
    low, high = np.maximum(space.low, -3.0), np.minimum(space.high, 255.0 if pixels else 3.0)
    obs = rng.uniform(np.minimum(low, high), np.maximum(low, high), (_TRIED_OBSERVATIONS, *space.shape)).astype(
        space.dtype
    )
    with user_code(name, loading=True), torch.no_grad():
        theirs = policy.predict(obs, deterministic=True)[0]
        inputs = preprocess_obs(torch.as_tensor(obs), space, policy.normalize_images)
        scores, actions = module(inputs).numpy(), policy.action_space
    ours = scores.reshape(theirs.shape).clip(actions.low, actions.high) if actions.shape else scores.argmax(1)
    if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
        raise UsageError(f"{name} chooses other actions than its layers do. {FACTORY_ADVICE}")


def _plain_game(vec_env: Any) -> str | None:
    import gymnasium

    while hasattr(type(vec_env), "getattr_recursive"):
        if type(vec_env).__name__ not in _HARMLESS_VEC_WRAPPERS:
            return None
        vec_env = vec_env.venv
    if not hasattr(vec_env, "envs") or (spec := (env := vec_env.envs[0]).spec) is None:
        return None
    while isinstance(env, gymnasium.Wrapper):
        if type(env).__name__ not in _HARMLESS_WRAPPERS:
            return None
        env = env.env
    registered, given = gymnasium.registry.get(spec.id), {k: v for k, v in spec.kwargs.items() if k != "render_mode"}
    same = registered and (registered.kwargs, registered.max_episode_steps) == (given, spec.max_episode_steps)
    return spec.id if same else None
