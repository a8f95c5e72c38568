"""Making a model of an imported network, on the game that the user names."""

import numpy as np

from robustbench_rl.agents.critics import PolicyWithCritic
from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import as_policy
from robustbench_rl.envs.action_space import Box
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import Network
from robustbench_rl.zoo.environments import named_game, possible_envs, with_actions
from robustbench_rl.zoo.importers import Imported
from robustbench_rl.zoo.model import Model, check_fit
from robustbench_rl.zoo.options import LoadOptions
from robustbench_rl.zoo.own_policies import fitted, layers_before


def imported_model(
    imported: Imported,
    name: str,
    source: str,
    sha256: str,
    options: LoadOptions,
    normaliser: Normaliser | None,
    game: EnvSpec | None = None,
) -> Model:
    """`game` is the one that the options name, with whatever the agent's file adds to it."""
    inputs, game = "raw" if imported.raw_inputs else "unit", game or named_game(options, source)
    if options.inputs not in (None, inputs) or (normaliser and not imported.raw_inputs):
        raise UsageError(f"{source} brings its own range of inputs. Leave out --inputs and --normaliser.")
    if imported.family not in (None, family(game.id)) and not game.is_factory:
        raise UsageError(f"{source} is a checkpoint for {imported.family} games, not for {game.id}. Change --env.")
    if options.preprocessing not in (None, imported.preprocessing):
        raise UsageError(f"{source} needs --preprocessing {imported.preprocessing}. Leave that option out.")
    options = options.model_copy(update={"inputs": inputs})
    envs, network = possible_envs(options, imported.preprocessing, source, normaliser, game), imported.network
    if isinstance(network, Network):
        architecture = network.architecture
        env = with_actions(next(envs), architecture.actions, source)
        check_fit(source, architecture.obs_shape, architecture.actions, describe(env).spec, box=False)
        if not layers_before(env):
            return Model(name, env, policy_of(network), imported.agent, sha256, samples=imported.samples)
        envs = iter([env])
    policy = PolicyWithCritic(network, imported.critic) if imported.critic else as_policy(network, source)
    model = fitted(name, policy, envs, imported.agent, sha256)
    _check_actions(imported, source, model.env)
    return model


def _check_actions(imported: Imported, source: str, spec: EnvSpec) -> None:
    env = describe(spec)
    check_fit(source, env.obs_shape, env.actions, spec, imported.has_box_actions)
    trained, space = imported.action_bounds, env.action_space
    if trained and isinstance(space, Box) and not np.allclose(trained, (space.low, space.high)):
        raise UsageError(
            f"{source} was trained on actions from {trained[0]} to {trained[1]}, and {spec.id} has others. "
            "Pass --env file.py:function, with the wrappers that it was trained behind."
        )
