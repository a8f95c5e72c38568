"""What an importer finds in a file, and how that becomes a model on the game that the user names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import nn

from robustbench_rl.agents.critics import Critic, PolicyWithCritic
from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import as_policy
from robustbench_rl.envs.base import EnvSpec, Preprocessing
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import Network
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import Contents, read_contents
from robustbench_rl.zoo.environments import named_game, possible_envs, with_actions
from robustbench_rl.zoo.model import Model, check_fit
from robustbench_rl.zoo.user_policies import fit_policy, layers_before

FACTORY_ADVICE = (
    "For another network, write a function that builds it and pass --model file.py:function --weights FILE."
)


@dataclass
class CheckpointFile:
    content: bytes
    source: str  # its name, for messages

    @cached_property
    def contents(self) -> Contents:
        return read_contents(self.content, self.source)


class Imported(NamedTuple):
    network: nn.Module
    agent: str
    family: str | None  # of the games that this format is for
    preprocessing: Preprocessing | None
    raw_inputs: bool = False  # whether it takes the game's own values
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # of a box, if the file records them
    critic: Critic | None = None  # for box actions, where the network has none of its own
    saved_env: EnvSpec | None = None  # with its normaliser. The id is empty if the file does not tell.
    samples: bool = False  # whether its authors played it with sampled actions

    @property
    def space(self) -> str:
        return "box" if self.action_bounds or self.saved_env else "discrete"


@contextmanager
def fitting_layers(source: str, title: str, advice: str = FACTORY_ADVICE) -> Iterator[None]:
    """Turns whatever goes wrong while a network is rebuilt into a message about the file."""
    try:
        yield
    except UsageError:
        raise
    except (KeyError, ValueError, IndexError, RuntimeError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{source} looks like {title}, but {problem}. {advice}") from None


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
        check_fit(source, architecture.obs_shape, architecture.actions, describe(env).spec, "discrete")
        if not layers_before(env):
            return Model(name, env, policy_of(network), imported.agent, sha256, samples=imported.samples)
        envs = iter([env])
    policy = PolicyWithCritic(network, imported.critic) if imported.critic else as_policy(network, source)
    model = fit_policy(name, policy, envs, imported.agent, sha256)
    _check_actions(imported, source, model.env)
    return model


def _check_actions(imported: Imported, source: str, spec: EnvSpec) -> None:
    env = describe(spec)
    check_fit(source, env.obs_shape, env.actions, spec, imported.space)
    trained, space = imported.action_bounds, env.action_space
    if trained and not np.allclose(trained, space.bounds):
        raise UsageError(
            f"{source} was trained on actions from {trained[0]} to {trained[1]}, and {spec.id} has others. "
            "Pass --env file.py:function, with the wrappers that it was trained behind."
        )
