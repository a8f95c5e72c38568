"""Attacks that bring weights: other people's learned adversaries, and the source of a transfer attack."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.attacks.adversary import LearnedAdversary
from robustbench_rl.attacks.base import AnyAttack
from robustbench_rl.attacks.registry import NamedAttack
from robustbench_rl.attacks.transfer import Transfer, view_of
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import game
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.attacks import names_a_file
from robustbench_rl.specs.cards import read_card, zoo_cards
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import read_contents, read_file
from robustbench_rl.zoo.downloads import downloaded
from robustbench_rl.zoo.importers import atla
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.user_policies import with_game_variant

_SUFFIX = "-adversary"
_OF_ONE_AGENT = {"weights", "normaliser", "eps_unit", "eps_scale"}


def load_adversary(request: str | AnyAttack, options: LoadOptions) -> str | AnyAttack | NamedAttack:
    """The adversary that `request` names. Any other request is returned as it is."""
    if not isinstance(request, str):
        return request
    if names_a_file(request, ".model"):
        return _from_file(Path(request).expanduser(), Path(request).name, options)
    label = request.strip().lower()
    if label.endswith(_SUFFIX) and (path := zoo_cards().get(label.removesuffix(_SUFFIX))):
        if not (adversary := read_card(path).adversary):
            raise UsageError(f"The authors of {path.stem} published no adversary for it. Use --attack director.")
        return _from_file(downloaded(adversary, adversary.sha256, options.checkpoints), label, options)
    return request


def _from_file(path: Path, label: str, options: LoadOptions) -> NamedAttack:
    content, source = read_file(path), os.fspath(path)
    contents = read_contents(content, source)
    sha256, cards = hashlib.sha256(content).hexdigest(), map(read_card, zoo_cards().values())
    is_published = any(card.adversary and card.adversary.sha256 == sha256 for card in cards)
    network = atla.adversary_in(contents, source, LoadOptions(library="atla") if is_published else options)
    attack = LearnedAdversary(policy_of(network), network.architecture.actions, atla.game_in(contents))
    return NamedAttack(label, attack, {"weights": sha256})


def with_source(named: NamedAttack, victims: Sequence[Model], options: LoadOptions) -> NamedAttack:
    """A transfer attack with its source loaded, to take what each victim sees. Any other is returned as it is."""
    if not isinstance(named.attack, Transfer):
        return named
    if not (request := named.attack.source):
        raise UsageError("Say whose gradients to follow, as in --attack transfer:source=pong-dqn.")
    alike = {"checkpoints"} if request.lower() in zoo_cards() else LoadOptions.model_fields.keys() - _OF_ONE_AGENT
    source = load(request, LoadOptions(**{key: getattr(options, key) for key in alike}))
    if not source.policy.stateless:
        raise UsageError(
            f"{source.name} has a memory, which another agent's episode cannot fill. Choose another source."
        )
    stand_ins = {
        view_of(victim.env): with_game_variant(replace(source, smooth=0), victim.env).policy
        for victim in victims
        if _senses(victim.env) == _senses(source.env)
    }
    attack = replace(named.attack, stand_ins=stand_ins)
    return named._replace(attack=attack, definition=named.definition | {"weights": source.sha256})


def _senses(spec: EnvSpec) -> object:
    """Equal for agents whose observations and actions differ at most in their scale."""
    env = describe(spec)
    return game(spec.id), spec.preprocessing, spec.masks, env.obs_shape, env.actions
