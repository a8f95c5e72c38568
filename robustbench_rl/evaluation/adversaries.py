"""Other people's learned adversaries, from a file or by the name of the agent that they were trained against."""

import hashlib
import os
from pathlib import Path

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.attacks.adversary import LearnedAdversary
from robustbench_rl.attacks.base import AnyAttack
from robustbench_rl.attacks.registry import NamedAttack
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.cards import read_card, zoo_cards
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import read_contents, read_file
from robustbench_rl.zoo.downloads import downloaded
from robustbench_rl.zoo.importers import atla

_SUFFIX = "-adversary"


def load_adversary(request: str | AnyAttack, options: LoadOptions) -> str | AnyAttack | NamedAttack:
    """The adversary that `request` names. Any other request is returned as it is."""
    if not isinstance(request, str):
        return request
    if request.lower().endswith(".model"):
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
