"""From whatever names a model to the model itself."""

import fnmatch
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_rl import factories
from robustbench_rl.agents.kinds import build_network, policy_of
from robustbench_rl.agents.policy import as_policy
from robustbench_rl.envs.base import EnvSpec, Preprocessing
from robustbench_rl.envs.names import canonical, family, game
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.networks.own import OwnNetwork
from robustbench_rl.zoo.cards import Card, read_card, zoo_cards
from robustbench_rl.zoo.checkpoints import file_hash, read_tensors
from robustbench_rl.zoo.importers import import_checkpoint
from robustbench_rl.zoo.model import Model, check_fit, check_own_policy, hash_weights
from robustbench_rl.zoo.options import LoadOptions
from robustbench_rl.zoo.own_networks import factory_of, portable, run_factory

Source = str | os.PathLike[str] | nn.Module | type[nn.Module] | Model

# A file with such a name is better known by its folder.
_GENERIC_STEMS = {"model", "model_final"}
_MAX_NAME_LENGTH = 200
_RUN_WEIGHTS = {"best": "best.toml", "final": "model.toml"}


def load_models(sources: Iterable[Source], options: LoadOptions) -> list[Model]:
    """With no sources: every bundled model, on `options.env` if given."""
    expanded = [each for source in sources for each in _expand(source, options)]
    return [load(source, options) for source in expanded or _default_names(options)]


def _on_game(names: Iterable[str], env: str | None) -> list[str]:
    cards = zoo_cards()
    return [name for name in names if not env or game(read_card(cards[name]).env.id) == game(canonical(env))]


def _default_names(options: LoadOptions) -> list[str]:
    cards = zoo_cards()
    names = _on_game(cards, options.env)
    if not names:
        raise UsageError(f"The zoo has no model for {options.env}. Name your own with --model.")
    return [name for name in names if not read_card(cards[name]).download] or names


def _expand(source: Source, options: LoadOptions) -> list[Source]:
    if not isinstance(source, str) or not set(source) & set("*?[") or "=" in source or os.path.exists(source):
        return [source]
    if not (names := _on_game(fnmatch.filter(zoo_cards(), source.lower()), options.env)):
        where = f" on {options.env}" if options.env else ""
        raise UsageError(f"No model in the zoo matches '{source}'{where}. See: robustbench-rl models")
    return list(names)


def load(source: Source, options: LoadOptions, name: str | None = None) -> Model:
    if isinstance(source, str) and "=" in source and not _is_path(source):
        name, source = _split_name(source)
    with torch.random.fork_rng(devices=[]):  # building a network draws weights; the caller's stream is not ours
        model = _load(source, options)
    name = (model.name if name is None else name).strip()
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise UsageError(f"A model's name must be 1 to {_MAX_NAME_LENGTH} printable characters, not {name[:40]!r}.")
    return replace(model, name=name)


def _split_name(text: str) -> tuple[str, str]:
    """`NAME=SOURCE`, where either side may hold more equals signs."""
    splits = [(text[:at], text[at + 1 :]) for at, character in enumerate(text) if character == "="]
    return next((pair for pair in splits if _is_path(pair[1])), splits[-1])


def _is_path(text: str) -> bool:
    return os.path.exists(text) or (factories.is_factory(text) and os.path.exists(text.rpartition(":")[0]))


def _load(source: Source, options: LoadOptions) -> Model:
    if isinstance(source, Model):
        return replace(source, env=_adapted(source.name, source.env, options))
    if isinstance(source, type) and issubclass(source, nn.Module):
        torch.manual_seed(0)  # as for a factory
        source = source()
    if isinstance(source, nn.Module):
        return replace(_own(source, type(source).__name__, "", options), factory=factory_of(source))
    text = os.fspath(source)
    path = Path(text).expanduser()
    if isinstance(source, str) and (card := zoo_cards().get(text.lower())):
        if os.path.exists(path / "model.toml") and read_card(path / "model.toml").sha256 != read_card(card).sha256:
            raise UsageError(f"'{text}' is both a zoo model and a folder. Write ./{text} for the folder.")
        return load_card(card, card.stem, options)
    if path.name in _RUN_WEIGHTS and not os.path.exists(path) and os.path.exists(path.parent / "train.json"):
        path = path.with_name(_RUN_WEIGHTS[path.name])
        if not path.exists():
            raise UsageError(f"There is no {path}. Best weights need --eval-every, and final ones a finished run.")
    if os.path.isdir(path):
        if not (path / "model.toml").exists():
            raise UsageError(f"The folder {path} has no model.toml. If it is a training run, let that finish first.")
        path /= "model.toml"
    if os.path.exists(path):
        return _from_file(path, options)
    if factories.is_factory(text):
        return replace(_own(*factories.call_factory(text), options), factory=portable(text))
    if path.suffix or os.sep in text:
        raise UsageError(f"There is no file or folder {path}. Check the path.")
    raise unknown("model", text, zoo_cards(), "See: robustbench-rl models")


def _from_file(path: Path, options: LoadOptions) -> Model:
    folder = Path(os.path.abspath(path)).parent.name
    name = folder if path.stem in _GENERIC_STEMS else f"{folder}-best" if path.stem == "best" else path.stem
    if path.suffix == ".py":
        raise UsageError(f"Say which function in {path} makes the policy, as in {path}:make_policy.")
    if path.suffix == ".toml" or (path.suffix == ".safetensors" and path.with_suffix(".toml").exists()):
        return load_card(path.with_suffix(".toml"), name, options)
    sha256 = file_hash(path)
    imported = import_checkpoint(read_tensors(path), str(path))
    if published := next((card for card in map(read_card, zoo_cards().values()) if card.sha256 == sha256), None):
        env = _adapted(str(path), published.env, options)
    elif options.env and family(canonical(options.env)) != imported.family:
        raise UsageError(f"{path} is a checkpoint for {imported.family} games, not for {options.env}. Change --env.")
    else:
        env = _adapted(str(path), new_env(options, imported.preprocessing, str(path)), options)
        if options.preprocessing not in (None, imported.preprocessing):
            raise UsageError(f"{path} needs --preprocessing {imported.preprocessing}. Leave that option out.")
    architecture = imported.network.architecture
    check_fit(str(path), architecture.obs_shape, architecture.actions, env)
    return Model(name, env, policy_of(imported.network), imported.agent, sha256)


def load_card(path: Path, name: str, options: LoadOptions, module: nn.Module | None = None) -> Model:
    """For a network of the user's own, `module` takes the weights in place of what the card's factory makes."""
    card = read_card(path)
    env = _adapted(name, card.env, options)
    check_fit(name, card.architecture.obs_shape, card.architecture.actions, env)
    model = Model(name, env, policy_of(_network(path, card, options, module)), card.agent, card.sha256, card.history)
    if card.architecture.own:
        check_own_policy(model)
    return model


def _network(path: Path, card: Card, options: LoadOptions, module: nn.Module | None) -> CardNetwork:
    weights = path.with_suffix(".safetensors")
    if card.download:
        from robustbench_rl.zoo.downloads import fetch

        weights = fetch(card.download, card.sha256, options.checkpoints)
    if file_hash(weights) != card.sha256:
        raise UsageError(f"{weights} is cut off or changed: its SHA-256 is not the one in {path.name}. Copy it again.")
    tensors = read_tensors(weights)
    if card.download:
        return import_checkpoint(tensors, str(weights)).network
    if own := card.architecture.own:
        module = run_factory(own.factory, path) if module is None else module
        return _own_network(card, module, tensors, f"{weights} does not fit {own.factory}")
    with torch.device("meta"):  # allocate nothing until the weights have shown the card to be true
        network = build_network(card.architecture)
    try:
        network.load_state_dict({key: value.float().clone() for key, value in tensors.items()}, assign=True)
    except RuntimeError:
        raise UsageError(f"{weights} does not fit the architecture in {path.name}. Restore the card.") from None
    return network


def _own_network(card: Card, module: nn.Module, tensors: dict[str, Tensor], misfit: str) -> OwnNetwork:
    with torch.device("meta"):
        network = OwnNetwork(card.architecture, module)
    try:
        if network.critic:
            critic = {key.removeprefix("critic."): value for key, value in tensors.items() if key.startswith("critic.")}
            network.critic.load_state_dict({key: value.clone() for key, value in critic.items()}, assign=True)
        network.load_state_dict(tensors)
    except RuntimeError:
        raise UsageError(f"{misfit}. Has its code changed since the training?") from None
    return network


def _own(candidate: object, name: str, source_hash: str, options: LoadOptions) -> Model:
    policy = as_policy(candidate, name)
    model = Model(name, new_env(options, "standard", name), policy, "own", hash_weights(policy, source_hash))
    check_own_policy(model)
    return model


def new_env(options: LoadOptions, atari_default: Preprocessing | None, who: str) -> EnvSpec:
    """The game that the options describe, for a model that has no card."""
    if not options.env:
        raise UsageError(f"{who} does not say which game it plays. Name one with --env.")
    env_id = canonical(options.env)
    preprocessing = options.preprocessing or (atari_default if family(env_id) == "atari" else None)
    spec = EnvSpec(
        id=env_id, preprocessing=preprocessing, frames=options.frames, low=options.obs_low, high=options.obs_high
    )
    return describe(spec).spec


def _adapted(name: str, own: EnvSpec, options: LoadOptions) -> EnvSpec:
    """The model's own game, in the variant that the user asks for: with sticky actions, say."""
    env_id = canonical(options.env or own.id)
    if game(env_id) != game(own.id):
        raise UsageError(f"{name} was trained on {own.id}, not on {env_id}. Leave out --env, or pass that game.")
    spec = describe(own.model_copy(update={"id": env_id})).spec
    asked = options.preprocessing or options.frames or options.obs_low or options.obs_high
    if asked and new_env(options.model_copy(update={"env": env_id}), own.preprocessing, name) != spec:
        raise UsageError(f"{name} has its own preprocessing. Leave out the options that set it.")
    return spec
