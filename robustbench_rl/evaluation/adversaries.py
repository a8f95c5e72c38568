"""Other people's learned adversaries, from a file or by the name of the agent that they were trained against."""

import hashlib
import os
from pathlib import Path

from robustbench_rl.agents.kinds import policy_of
from robustbench_rl.attacks.adversary import LearnedAdversary
from robustbench_rl.attacks.registry import AnyAttack, NamedAttack
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo import atla
from robustbench_rl.zoo.cards import read_card, zoo_cards
from robustbench_rl.zoo.checkpoints import read_contents, read_file
from robustbench_rl.zoo.downloads import downloaded

_SUFFIX = "-adversary"


def opened(request: str | AnyAttack, checkpoints: Path | None) -> str | AnyAttack | NamedAttack:
    """The adversary that `request` names. Any other request is returned as it is."""
    if not isinstance(request, str):
        return request
    if request.lower().endswith(".model"):
        return _from_file(Path(request).expanduser(), Path(request).name)
    label = request.strip().lower()
    if label.endswith(_SUFFIX) and (path := zoo_cards().get(label.removesuffix(_SUFFIX))):
        if not (adversary := read_card(path).adversary):
            raise UsageError(f"The authors of {path.stem} published no adversary for it. Use --attack director.")
        return _from_file(downloaded(adversary, adversary.sha256, checkpoints), label)
    return request


def _from_file(path: Path, label: str) -> NamedAttack:
    content, source = read_file(path), os.fspath(path)
    contents = read_contents(content, source)
    network = atla.adversary_in(contents, source)
    attack = LearnedAdversary(policy_of(network), network.architecture.actions, atla.game_in(contents))
    return NamedAttack(label, attack, {"weights": hashlib.sha256(content).hexdigest()})
