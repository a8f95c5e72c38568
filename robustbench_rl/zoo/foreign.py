"""Models from other people's files, and from Stable-Baselines3's live objects."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from robustbench_rl.agents.critics import PolicyWithCritic
from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.envs.action_space import Box
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.zoo import atla
from robustbench_rl.zoo.cards import Card, read_card, zoo_cards
from robustbench_rl.zoo.checkpoints import read_contents, read_file, reading
from robustbench_rl.zoo.environments import adapted, env_id_of, possible_envs, warn_of_other_physics, with_actions
from robustbench_rl.zoo.importers import Imported, import_weights
from robustbench_rl.zoo.inert.torch_files import Archive, is_zip
from robustbench_rl.zoo.model import Model, check_fit, hash_weights
from robustbench_rl.zoo.options import LoadOptions, refuse_options
from robustbench_rl.zoo.own_policies import fitted, on_variant
from robustbench_rl.zoo.sb3 import files as stable_baselines
from robustbench_rl.zoo.sb3.live import from_live
from robustbench_rl.zoo.sb3.normalisers import NO_NORMALISER, read_normaliser
from robustbench_rl.zoo.sb3.rl_zoo import zoo_run


def import_file(content: bytes, source: str) -> Imported:
    with reading(source):
        archive = Archive(content, source) if is_zip(content) else None
    if archive and stable_baselines.is_model_zip(archive):
        return stable_baselines.from_model_zip(archive, source)
    contents = read_contents(content, source)
    if atla.is_atla(contents):
        return atla.agent_in(contents, source)
    if stable_baselines.is_saved_policy(contents):
        return stable_baselines.from_saved_policy(contents, source)
    if stable_baselines.is_bare_weights(contents.tensors):
        return stable_baselines.from_bare_weights(contents.tensors, source)
    return import_weights(contents, source)


def normaliser_in(options: LoadOptions) -> Normaliser | None:
    path = options.normaliser
    return None if path is None or str(path).lower() == NO_NORMALISER else read_normaliser(path)


def from_file(path: Path, name: str, options: LoadOptions) -> Model:
    content = read_file(path)
    imported, sha256 = import_file(content, str(path)), hashlib.sha256(content).hexdigest()
    if published := next((card for card in map(read_card, zoo_cards().values()) if card.sha256 == sha256), None):
        return published_model(published, imported, name, options)
    if imported.own_env:
        return _with_own_env(imported, imported.own_env, name, sha256, options)
    needs_normaliser = imported.needs_normaliser
    if run := zoo_run(path):
        options = options.model_copy(update={"env": options.env or run.env_id})
        warn_of_other_physics(name, run.env_id, env_id_of(options) or "")
        if imported.raw_inputs:
            options = options.model_copy(update={"normaliser": options.normaliser or run.normaliser})
            needs_normaliser |= run.normalised
            if run.wrappers and not EnvSpec(id=env_id_of(options) or "").is_factory:
                raise UsageError(
                    f"{path} was trained with the RL Zoo's {run.wrappers[0]}, which changes the game. "
                    "Write a function that makes it so, and pass --env file.py:function."
                )
    if needs_normaliser and options.normaliser is None:
        raise UsageError(
            f"{path} was trained behind VecNormalize. Name its file with --normaliser. "
            f"If only the rewards were normalised, pass --normaliser {NO_NORMALISER}."
        )
    return _model(imported, name, str(path), sha256, options, normaliser_in(options))


def published_model(card: Card, imported: Imported, name: str, options: LoadOptions) -> Model:
    """A card describes the file, and the file brings any normaliser."""
    env = imported.own_env.model_copy(update={"id": card.env.id}) if imported.own_env else card.env
    model = _with_own_env(imported, env, name, card.sha256, options)
    eps = card.eps if model.env.eps_unit == env.eps_unit else None
    return replace(model, agent=card.agent, eps=eps, samples=card.actions == "sampled")


def _with_own_env(imported: Imported, own: EnvSpec, name: str, sha256: str, options: LoadOptions) -> Model:
    network = imported.network
    assert isinstance(network, CardNetwork)
    if not (env_id := own.id or env_id_of(options)):
        raise UsageError(f"{name} does not say which game it plays. Name one with --env.")
    refuse_options(name, options, "weights", "normaliser")
    env = adapted(name, own.model_copy(update={"id": env_id}), options.model_copy(update={"eps_unit": None}))
    check_fit(name, network.architecture.obs_shape, network.architecture.actions, env, imported.has_box_actions)
    model = Model(name, env, policy_of(network), imported.agent, sha256)
    return on_variant(model, adapted(name, env, LoadOptions(eps_unit=options.eps_unit))) if options.eps_unit else model


def from_stable_baselines(thing: object, name: str, options: LoadOptions) -> Model:
    live = from_live(thing, name)
    if not (options.env or live.env_id):
        raise UsageError(
            f"{name} was not trained on a registered game as it stands. Pass env=: an id, or a function that makes "
            "the game with its wrappers."
        )
    options = options.model_copy(update={"env": options.env or live.env_id})
    normaliser = normaliser_in(options) if options.normaliser else live.normaliser
    return _model(live.imported, name, name, hash_weights(live.imported.network), options, normaliser)


def _model(
    imported: Imported, name: str, source: str, sha256: str, options: LoadOptions, normaliser: Normaliser | None
) -> Model:
    inputs = "raw" if imported.raw_inputs else "unit"
    if options.inputs not in (None, inputs) or (normaliser and not imported.raw_inputs):
        raise UsageError(f"{source} brings its own range of inputs. Leave out --inputs and --normaliser.")
    env_id = env_id_of(options)
    if env_id and imported.family not in (None, family(env_id)) and not EnvSpec(id=env_id).is_factory:
        raise UsageError(f"{source} is a checkpoint for {imported.family} games, not for {env_id}. Change --env.")
    if options.preprocessing not in (None, imported.preprocessing):
        raise UsageError(f"{source} needs --preprocessing {imported.preprocessing}. Leave that option out.")
    envs: Iterator[EnvSpec] = possible_envs(
        options.model_copy(update={"inputs": inputs}), imported.preprocessing, source, normaliser
    )
    if not isinstance(network := imported.network, Network):
        policy = PolicyWithCritic(network, imported.critic) if imported.critic else ModulePolicy(network)
        model = fitted(name, policy, envs, imported.agent, sha256)
        _check_actions(imported, source, model.env)
        return model
    architecture = network.architecture
    env = with_actions(next(envs), architecture.actions, source)
    check_fit(source, architecture.obs_shape, architecture.actions, describe(env).spec, box=False)
    return Model(name, env, policy_of(network), imported.agent, sha256, samples=imported.samples)


def _check_actions(imported: Imported, source: str, spec: EnvSpec) -> None:
    env = describe(spec)
    check_fit(source, env.obs_shape, env.actions, spec, imported.has_box_actions)
    trained, space = imported.action_bounds, env.action_space
    if trained and isinstance(space, Box) and not np.allclose(trained, (space.low, space.high)):
        raise UsageError(
            f"{source} was trained on actions from {trained[0]} to {trained[1]}, and {spec.id} has others. "
            "Pass --env file.py:function, with the wrappers that it was trained behind."
        )
