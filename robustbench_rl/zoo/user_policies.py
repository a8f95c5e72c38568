"""Making a model of a user's policy: finding the inputs that it takes, and recording its factory."""

import copy
import inspect
import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from robustbench_rl.agents.inputs import Masked, input_layers, wrap
from robustbench_rl.agents.kinds import card_network, policy_of
from robustbench_rl.agents.policy import Policy, as_policy, decision_module
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Encoding
from robustbench_rl.envs.registry import EnvInfo, describe, make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.user_code.imports import call_factory, is_installed, is_reference, portable, refuse_untrusted_code
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.policy_check import MisfitError, checked_policy, with_plain_scores

log = logging.getLogger(__name__)


def layers_before(spec: EnvSpec) -> list[nn.Module]:
    """Layers that turn the attacked observations into the inputs that `spec` says the policy takes."""
    env = describe(spec)
    if spec.inputs == "raw":
        wanted = spec.normaliser.repeated_to(env.obs_shape[0]).encoding if spec.normaliser else Encoding()
        return input_layers(env.obs_shape, env.encoding, wanted, env.raw)
    if spec.eps_unit is None:
        return []
    with closing(make_env(spec)) as game:
        return input_layers(env.obs_shape, env.encoding, game.unit_encoding(), None)


def fit_policy(name: str, policy: Policy, envs: Iterable[EnvSpec], agent: str, sha256: str) -> Model:
    """A model of the policy, on the first of `envs` that it can play."""
    first_error = None
    for spec in envs:
        try:
            unmasked = spec.model_copy(update={"masks": None})
            model = Model(name, unmasked, wrap(layers_before(unmasked), policy), agent, sha256)
            model = checked_policy(with_plain_scores(model) if agent == "own" else model)
        except MisfitError as error:
            first_error = first_error or error
            continue
        if first_error:
            log.info(f"{name} takes {spec.id}'s images as with --channels {spec.channels}.")
        return replace(model, env=spec, policy=Masked(model.policy, describe(spec).actions)) if spec.masks else model
    assert first_error
    raise first_error


def with_game_variant(model: Model, spec: EnvSpec) -> Model:
    """The same agent, where observations are attacked in another unit."""
    if model.smooth and describe(spec).encoding != describe(model.env).encoding:
        raise UsageError(f"{model.name} is smoothed in its own unit of eps. Leave out --eps-unit and --eps-scale.")
    return replace(model, env=spec, policy=_reencoded(model.policy, describe(model.env), describe(spec)))


def _reencoded(policy: Policy, old: EnvInfo, new: EnvInfo) -> Policy:
    if old.encoding == new.encoding:
        return policy
    if isinstance(policy, Masked):
        old, new = (describe(each.spec.model_copy(update={"masks": None})) for each in (old, new))
        return Masked(_reencoded(policy.policy, old, new), policy.actions)
    network = card_network(policy)
    if network and old.encoding._replace(gain=new.encoding.gain) == new.encoding:
        # Scaled weights keep it a network of ours, which plays faster and can be trained on.
        network = copy.deepcopy(network)
        if layers := network.layers_on_the_input():
            for layer in layers:
                layer.weight.data *= layer.weight.new_tensor(np.divide(old.encoding.gain, new.encoding.gain))
            return policy_of(network)
    return wrap(input_layers(new.obs_shape, new.encoding, old.encoding, None), policy)


def factory_of(module: object) -> str | None:
    """The module's class, if a file of the user's defines it and it takes no arguments."""
    kind = type(module)
    with suppress(TypeError, OSError):
        inspect.signature(kind).bind()
        file = Path(inspect.getfile(kind))
        if kind.__qualname__ == kind.__name__ and file.is_file() and not is_installed(file.absolute()):
            return portable(f"{file}:{kind.__name__}")
    return None


def run_factory(reference: str | None, card: Path) -> nn.Module:
    advice = f"Load {card.with_suffix('.safetensors')} into your module yourself; its keys start with 'module.'."
    if reference is None or not is_reference(reference):
        raise UsageError(f"{card} is for a network of your own, and names no file that makes it. {advice}")
    refuse_untrusted_code(reference, card, advice)
    log.warning(f"Running {reference}, which makes the network of {card}.")
    return decision_module(as_policy(call_factory(reference).value, reference))
