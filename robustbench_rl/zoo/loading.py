"""From whatever names a model to the model itself."""

import fnmatch
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from robustbench_rl.agents.inputs import wrap
from robustbench_rl.agents.kinds import build_network, policy_of
from robustbench_rl.agents.policy import ModulePolicy, as_policy, decision_module
from robustbench_rl.agents.user_calls import copy_of
from robustbench_rl.devices import without_autocast
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import game
from robustbench_rl.envs.registry import describe, require_extra
from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.specs.cards import Card, read_card, zoo_cards
from robustbench_rl.specs.loading import LoadOptions, refuse_options
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import (
    call_factory,
    each_file_run_once,
    is_reference,
    portable,
    refuse_untrusted_code,
)
from robustbench_rl.zoo.checkpoints import check_hash, read_file, read_tensors, refuse_other_folder
from robustbench_rl.zoo.downloads import downloaded
from robustbench_rl.zoo.environments import env_id_of, named_game, possible_envs, requested_variant
from robustbench_rl.zoo.importers.registry import from_file, published_model
from robustbench_rl.zoo.importers.sb3.live import is_stable_baselines
from robustbench_rl.zoo.importers.sb3.models import model_of_live
from robustbench_rl.zoo.importers.sb3.normalisers import normaliser_in
from robustbench_rl.zoo.importers.sb3.training_game import is_in_rl_zoo, model_in
from robustbench_rl.zoo.model import Model, check_fit, hash_weights
from robustbench_rl.zoo.policy_check import checked_policy, with_plain_scores
from robustbench_rl.zoo.user_policies import factory_of, fit_policy, layers_before, run_factory, with_game_variant
from robustbench_rl.zoo.weights import load_weights

log = logging.getLogger(__name__)


class StableBaselinesModel(Protocol):
    policy: Any


Source = str | os.PathLike[str] | nn.Module | type[nn.Module] | Model | StableBaselinesModel

# A file with such a name is better known by its folder.
_GENERIC_STEMS = {"model", "model_final"}
_MAX_NAME_LENGTH = 200
_RUN_WEIGHTS = {"best": "best.toml", "final": "model.toml"}


def load_models(sources: Iterable[Source], options: LoadOptions) -> list[Model]:
    """Load each source. Without any, load the bundled models whose eps is in 1/255, or those for `options.env`."""
    expanded = [each for source in sources for each in _expand(source, options)]
    return [load(source, options) for source in expanded or _default_names(options)]


def _on_game(names: Iterable[str], options: LoadOptions) -> list[str]:
    cards, env = zoo_cards(), env_id_of(options)
    return [name for name in names if not env or game(read_card(cards[name]).env.id) == game(env)]


def _default_names(options: LoadOptions) -> list[str]:
    cards = zoo_cards()
    names = _on_game(cards, options)
    if not names:
        raise UsageError(f"The zoo has no model for {options.env}. Name your own with --model.")
    bundled = [name for name in names if not read_card(cards[name]).download]
    return [name for name in bundled if not read_card(cards[name]).env.eps_unit] or bundled or names


def _expand(source: Source, options: LoadOptions) -> list[Source]:
    if not isinstance(source, str) or not set(source) & set("*?[") or "=" in source or os.path.exists(source):
        return [source]
    if not (names := _on_game(fnmatch.filter(zoo_cards(), source.lower()), options)):
        where = f" on {options.env}" if options.env else ""
        raise UsageError(f"No model in the zoo matches '{source}'{where}. See: robustbench-rl models")
    return list(names)


def load(source: Source, options: LoadOptions, name: str | None = None) -> Model:
    if isinstance(source, str) and "=" in source and not _is_path(source):
        name, source = _split_name(source)
    # Building a network draws weights, and the caller's stream is not ours.
    with torch.random.fork_rng(devices=[]), without_autocast(), each_file_run_once():
        model = _load(source, options)
    name = (model.name if name is None else name).strip()
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise UsageError(f"A model's name must be 1 to {_MAX_NAME_LENGTH} printable characters, not {name[:40]!r}.")
    about = {**model.about, "flags": _loading_flags(source, model, options)}
    return replace(model, name=name, chosen_unit=options.eps_unit or model.chosen_unit, about=about)


def _loading_flags(source: Source, model: Model, options: LoadOptions) -> dict[str, Any]:
    """What loads the model again, without this machine's folders. Empty for an object that was made in Python."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        flags = {"model": model.factory or (path.name if path.is_absolute() else os.fspath(source))}
    elif not (flags := dict(model.about.get("flags", {}))):
        return {}
    given = {key: value for key, value in options.as_flags(model.env.id).items() if value is not None}
    return {} if callable(options.env) else flags | given


def _split_name(text: str) -> tuple[str, str]:
    """`NAME=SOURCE`, where either side may hold more equals signs."""
    splits = [(text[:at], text[at + 1 :]) for at, character in enumerate(text) if character == "="]
    return next((pair for pair in splits if _is_path(pair[1])), splits[-1])


def _is_path(text: str) -> bool:
    return os.path.exists(text) or (is_reference(text) and os.path.exists(text.rpartition(":")[0]))


def _load(source: Source, options: LoadOptions) -> Model:
    if isinstance(source, Model):
        return _on_asked_variant(source, options)
    if isinstance(source, type) and issubclass(source, nn.Module):
        with GlobalGenerators(0).in_use():  # as for a factory
            source = source()
    if isinstance(source, nn.Module) or is_stable_baselines(source):
        return replace(
            _user_model(source, type(source).__name__, "", options),
            factory=None if is_stable_baselines(source) else factory_of(source),
        )
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A {type(source).__name__} is not a model. Pass a name, a path or a torch.nn.Module.")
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
    if os.path.isdir(path) and not (path / "model.toml").exists() and (in_rl_zoo := model_in(path)):
        path = in_rl_zoo
    if os.path.isdir(path):
        if not (path / "model.toml").exists():
            refuse_other_folder(path)
            raise UsageError(f"The folder {path} has no model.toml. If it is a training run, let that finish first.")
        path /= "model.toml"
    if os.path.exists(path):
        return _from_file(path, options)
    if is_reference(text):
        return replace(_user_model(*call_factory(text), options), factory=portable(text))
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
    refuse_options(str(path), options, "weights")
    if is_in_rl_zoo(path):  # its files are all named for the game
        name = "-".join([*Path(os.path.abspath(path)).parts[-3:-1], *[path.stem] * (path.stem not in folder)])
    return from_file(path, name, options)


def load_card(
    path: Path, name: str, options: LoadOptions, module: nn.Module | None = None, env: EnvSpec | None = None
) -> Model:
    """`module` and `env` take the place of what the card's factories make."""
    card = read_card(path)
    if card.download:
        require_extra(card.env.id)
        file = downloaded(card.download, card.sha256, options.checkpoints)
        return replace(published_model(card, read_file(file), str(file), name, options), about=card.about)
    if card.env.is_factory and not (env or options.env) and not card.env.id.startswith("<"):
        refuse_untrusted_code(card.env.id, path, "If you trust it, name it yourself with --env.")
        log.warning(f"Running {card.env.id}, which makes the game of {path}.")
    # The network takes its card's observations. Another unit of eps puts layers before it.
    env = env or requested_variant(name, card.env, options.model_copy(update={"eps_unit": None}))
    check_fit(name, card.architecture.obs_shape, card.architecture.actions, env, card.architecture.space)
    policy = policy_of(_network(path, card, env, module))
    from_card: dict[str, Any] = {"eps": card.eps, "samples": card.actions == "sampled", "about": card.about}
    if card.smooth:  # its noise is in this unit, so it must not be moved to the shared box
        from_card |= {"smooth": card.smooth, "chosen_unit": card.env.eps_unit}
    model = Model(name, env, policy, card.agent, card.sha256, card.history, **from_card)
    refuse_options(name, options, "weights", "normaliser")
    if options.eps_unit:
        model = _on_asked_variant(model, LoadOptions(eps_unit=options.eps_unit))
    return checked_policy(model) if card.architecture.own else model


def _network(path: Path, card: Card, env: EnvSpec, module: nn.Module | None) -> CardNetwork:
    weights = path.with_suffix(".safetensors")
    check_hash(weights, card.sha256)
    tensors = read_tensors(weights)
    if own := card.architecture.own:
        if module is None:
            policy = wrap(layers_before(env), ModulePolicy(run_factory(own.factory, path).cpu()))
            module = decision_module(with_plain_scores(Model(str(own.factory), env, policy, "own", "")).policy)
        return _user_network(card, module, tensors, f"{weights} does not fit {own.factory}")
    with torch.device("meta"):  # allocate nothing until the weights have shown the card to be true
        network = build_network(card.architecture)
    try:
        network.load_state_dict({key: value.float().clone() for key, value in tensors.items()}, assign=True)
    except RuntimeError:
        raise UsageError(f"{weights} does not fit the architecture in {path.name}. Restore the card.") from None
    return network


def _user_network(card: Card, module: nn.Module, tensors: dict[str, Tensor], misfit: str) -> UserNetwork:
    with torch.device("meta"):
        network = UserNetwork(card.architecture, module)
    try:
        if network.critic:
            critic = {key.removeprefix("critic."): value for key, value in tensors.items() if key.startswith("critic.")}
            network.critic.load_state_dict({key: value.clone() for key, value in critic.items()}, assign=True)
        network.load_state_dict(tensors)
    except RuntimeError:
        raise UsageError(f"{misfit}. Has its code changed since the training?") from None
    return network


def _user_model(candidate: object, name: str, source_hash: str, options: LoadOptions) -> Model:
    if is_stable_baselines(candidate):
        refuse_options(name, options, "weights")
        return model_of_live(candidate, name, options)
    policy = as_policy(candidate, name)
    if options.weights or not all(each.is_cpu for each in (*policy.parameters(), *policy.buffers())):
        policy = copy_of(policy).cpu()  # a job moves it to its own device
    if options.weights:
        module = policy.module if type(policy) is ModulePolicy else policy
        load_weights(module, options.weights, may_drop_statistics=options.normaliser is not None)
    game = named_game(options, name)
    if game.source and game.source.has_masks and options.masks is None:
        raise UsageError(
            f"{game.id} gives action masks. If {name} plays only the actions that they allow, pass --masks. "
            "Otherwise pass --no-masks."
        )
    sha256, normaliser = hash_weights(policy, source_hash), normaliser_in(options)

    def model_for(options: LoadOptions) -> Model:
        return fit_policy(name, policy, possible_envs(options, "standard", name, normaliser, game), "own", sha256)

    if options.inputs or normaliser:
        return model_for(options)
    return replace(model_for(options), with_raw_inputs=partial(model_for, options.model_copy(update={"inputs": "raw"})))


def _on_asked_variant(model: Model, options: LoadOptions) -> Model:
    refuse_options(model.name, options, "weights", "normaliser")
    spec = requested_variant(model.name, model.env, options)
    before = describe(model.env)
    check_fit(model.name, before.obs_shape, before.actions, spec)
    same_unit = spec.eps_unit == model.env.eps_unit or {spec.eps_unit, model.env.eps_unit} == {"std", "shared"}
    raw = model.with_raw_inputs if spec.id == model.env.id else None
    return replace(with_game_variant(model, spec), eps=model.eps if same_unit else None, with_raw_inputs=raw)
