"""Models from other people's files."""

import hashlib
from dataclasses import replace
from pathlib import Path

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.zoo import atla
from robustbench_rl.zoo.cards import Card, read_card, zoo_cards
from robustbench_rl.zoo.checkpoints import read_contents, read_file, reading
from robustbench_rl.zoo.environments import adapted, env_id_of
from robustbench_rl.zoo.imported_models import imported_model
from robustbench_rl.zoo.importers import Imported, import_weights
from robustbench_rl.zoo.inert.torch_files import Archive, is_zip
from robustbench_rl.zoo.model import Model, check_fit
from robustbench_rl.zoo.options import LoadOptions, refuse_options
from robustbench_rl.zoo.own_policies import on_variant
from robustbench_rl.zoo.sb3 import files as stable_baselines
from robustbench_rl.zoo.sb3.agent import Sb3Agent
from robustbench_rl.zoo.sb3.models import model_of_file
from robustbench_rl.zoo.sb3.normalisers import normaliser_in


def import_file(content: bytes, source: str, options: LoadOptions) -> Imported | Sb3Agent:
    with reading(source):
        archive = Archive(content, source) if is_zip(content) else None
    if archive and stable_baselines.is_model_zip(archive):
        return stable_baselines.from_model_zip(archive, source)
    contents = read_contents(content, source)
    if atla.is_atla(contents):
        return atla.agent_in(contents, source, options)
    if stable_baselines.is_saved_policy(contents):
        return stable_baselines.from_saved_policy(contents, source)
    if stable_baselines.is_bare_weights(contents.tensors):
        return stable_baselines.from_bare_weights(contents.tensors, source)
    return import_weights(contents, source, options)


def from_file(path: Path, name: str, options: LoadOptions) -> Model:
    content = read_file(path)
    sha256 = hashlib.sha256(content).hexdigest()
    if published := next((card for card in map(read_card, zoo_cards().values()) if card.sha256 == sha256), None):
        return published_model(published, content, str(path), name, options)
    imported = import_file(content, str(path), options)
    if isinstance(imported, Sb3Agent):
        return model_of_file(imported, path, name, sha256, options)
    if imported.own_env:
        return _with_own_env(imported, imported.own_env, name, sha256, options)
    return imported_model(imported, name, str(path), sha256, options, normaliser_in(options))


def published_model(card: Card, content: bytes, source: str, name: str, options: LoadOptions) -> Model:
    """A card describes the file, and the file brings any normaliser."""
    imported = import_file(content, source, LoadOptions(library="atla" if card.env.eps_unit == "std" else None))
    assert isinstance(imported, Imported)
    env = imported.own_env.model_copy(update={"id": card.env.id}) if imported.own_env else card.env
    model = _with_own_env(imported, env, name, card.sha256, options)
    eps = card.eps if model.env.eps_unit == env.eps_unit else None
    return replace(model, agent=card.agent, eps=eps, samples=card.actions == "sampled")


def _with_own_env(imported: Imported, own: EnvSpec, name: str, sha256: str, options: LoadOptions) -> Model:
    network = imported.network
    if not (env_id := own.id or env_id_of(options)):
        raise UsageError(f"{name} does not say which game it plays. Name one with --env.")
    refuse_options(name, options, "weights", "normaliser")
    env = adapted(name, own.model_copy(update={"id": env_id}), options.model_copy(update={"eps_unit": None}))
    if isinstance(network, CardNetwork):
        policy, obs_shape, actions = policy_of(network), network.architecture.obs_shape, network.architecture.actions
    else:  # an MLP with another activation than ours
        first, *_, last = network.parameters()
        policy, obs_shape, actions = ModulePolicy(network), (first.shape[1],), len(last)
    check_fit(name, obs_shape, actions, env, imported.has_box_actions)
    model = Model(name, env, policy, imported.agent, sha256)
    return on_variant(model, adapted(name, env, LoadOptions(eps_unit=options.eps_unit))) if options.eps_unit else model
