"""Models from other people's files."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.specs.cards import Card, read_card, zoo_cards
from robustbench_rl.specs.loading import LoadOptions, refuse_options
from robustbench_rl.zoo.checkpoints import read_file
from robustbench_rl.zoo.environments import env_id_of, requested_variant
from robustbench_rl.zoo.importers.atla import import_atla
from robustbench_rl.zoo.importers.base import CheckpointFile, Imported, imported_model
from robustbench_rl.zoo.importers.sb3.files import import_stable_baselines
from robustbench_rl.zoo.importers.sb3.layers import Sb3Agent
from robustbench_rl.zoo.importers.sb3.models import model_of_file
from robustbench_rl.zoo.importers.sb3.normalisers import normaliser_in
from robustbench_rl.zoo.importers.state_dicts import import_state_dict
from robustbench_rl.zoo.model import Model, check_fit
from robustbench_rl.zoo.user_policies import with_game_variant

# Each gives None for a file that is not in its format. The last one never does: it raises an error that lists them.
Importer = Callable[[CheckpointFile, LoadOptions], Imported | Sb3Agent | None]
IMPORTERS: tuple[Importer, ...] = (import_stable_baselines, import_atla, import_state_dict)


def import_file(content: bytes, source: str, options: LoadOptions) -> Imported | Sb3Agent:
    file = CheckpointFile(content, source)
    return next(filter(None, (importer(file, options) for importer in IMPORTERS)))


def from_file(path: Path, name: str, options: LoadOptions) -> Model:
    content = read_file(path)
    sha256 = hashlib.sha256(content).hexdigest()
    if published := next((card for card in map(read_card, zoo_cards().values()) if card.sha256 == sha256), None):
        return published_model(published, content, str(path), name, options)
    imported = import_file(content, str(path), options)
    if isinstance(imported, Sb3Agent):
        return model_of_file(imported, path, name, sha256, options)
    if imported.saved_env:
        return _with_saved_env(imported, imported.saved_env, name, sha256, options)
    return imported_model(imported, name, str(path), sha256, options, normaliser_in(options))


def published_model(card: Card, content: bytes, source: str, name: str, options: LoadOptions) -> Model:
    """A card describes the file, and the file brings any normaliser."""
    imported = import_file(content, source, LoadOptions(library="atla" if card.env.eps_unit == "std" else None))
    assert isinstance(imported, Imported)
    env = imported.saved_env.model_copy(update={"id": card.env.id}) if imported.saved_env else card.env
    model = _with_saved_env(imported, env, name, card.sha256, options)
    eps = card.eps if model.env.eps_unit == env.eps_unit else None
    return replace(model, agent=card.agent, eps=eps, samples=card.actions == "sampled")


def _with_saved_env(imported: Imported, own: EnvSpec, name: str, sha256: str, options: LoadOptions) -> Model:
    network = imported.network
    if not (env_id := own.id or env_id_of(options)):
        raise UsageError(f"{name} does not say which game it plays. Name one with --env.")
    refuse_options(name, options, "weights", "normaliser")
    env = requested_variant(name, own.model_copy(update={"id": env_id}), options.model_copy(update={"eps_unit": None}))
    if isinstance(network, CardNetwork):
        policy, obs_shape, actions = policy_of(network), network.architecture.obs_shape, network.architecture.actions
    else:  # an MLP with another activation than ours
        first, *_, last = network.parameters()
        policy, obs_shape, actions = ModulePolicy(network), (first.shape[1],), len(last)
    check_fit(name, obs_shape, actions, env, imported.space)
    model = Model(name, env, policy, imported.agent, sha256)
    return (
        with_game_variant(model, requested_variant(name, env, LoadOptions(eps_unit=options.eps_unit)))
        if options.eps_unit
        else model
    )
