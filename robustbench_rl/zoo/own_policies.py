"""Making a model of a policy that brings no card: finding the layout that it takes, and giving it its inputs."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from torch import nn

from robustbench_rl.agents.inputs import Masked, behind, input_layers
from robustbench_rl.agents.policy import Policy
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Encoding
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.policy_check import MisfitError, checked_policy, with_plain_scores

log = logging.getLogger(__name__)


def layers_before(spec: EnvSpec) -> list[nn.Module]:
    """From the observations that are attacked to the inputs that `spec` says the policy takes."""
    env = describe(spec)
    if spec.inputs == "raw":
        wanted = spec.normaliser.repeated_to(env.obs_shape[0]).encoding if spec.normaliser else Encoding()
        return input_layers(env.obs_shape, env.encoding, wanted, env.raw)
    if spec.eps_unit is None:
        return []
    with closing(make_env(spec)) as game:
        return input_layers(env.obs_shape, env.encoding, game.unit_encoding(), None)


def fitted(name: str, policy: Policy, envs: Iterable[EnvSpec], agent: str, sha256: str) -> Model:
    """On the first of `envs` that the policy can play."""
    first_error = None
    for spec in envs:
        try:
            unmasked = spec.model_copy(update={"masks": None})
            model = Model(name, unmasked, behind(layers_before(unmasked), policy), agent, sha256)
            model = checked_policy(with_plain_scores(model) if agent == "own" else model)
        except MisfitError as error:
            first_error = first_error or error
            continue
        if first_error:
            log.info(f"{name} takes {spec.id}'s images as with --channels {spec.channels}.")
        return replace(model, env=spec, policy=Masked(model.policy, describe(spec).actions)) if spec.masks else model
    assert first_error
    raise first_error


def on_variant(model: Model, spec: EnvSpec) -> Model:
    """The same agent, where observations are attacked in another unit."""
    old, new = describe(model.env), describe(spec)
    if spec.masks and old.encoding != new.encoding:
        raise UsageError(f"{model.name} plays with action masks. Give its unit of eps when you first load it.")
    layers = input_layers(new.obs_shape, new.encoding, old.encoding, None)
    return replace(model, env=spec, policy=behind(layers, model.policy))
