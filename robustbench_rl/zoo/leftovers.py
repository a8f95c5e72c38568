"""What a checkpoint holds beside the weights that were loaded, as far as it bears on how the agent was played."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import permutations

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.checkpoints import Contents
from robustbench_rl.zoo.inert.pickles import StandIn

_SCALES_INPUTS = re.compile(
    r"normali[sz]|norm(?![a-z])|rms(?!prop)|scaler|filter|mask|stat(s|istics)"
    r"|(?<![a-z])(mean|mu|shift|offset|scale|low|min)(_[a-z]+)?$"
)
# Parts of training, which no action depends on.
_OF_TRAINING = re.compile(
    r"opt|critic|value|(?<![a-z])(vf?|qf\d?|ret|rew|adv|rng|amp|lr|old|tgt)(?![a-z])|reward|return|advantage|target"
    r"|loss|grad|buffer|replay|sched|rnd|intrinsic|score"
)
_SAYS_NORMALISED = re.compile(
    r"(norm(ali[sz]e)?_(obs\w*|states?|inputs?)|(obs\w*|state|input)_norm\w*|empirical_normali[sz]ation|use_rms)$"
)
_STATISTICS_CLASS = re.compile(r"Running|Normali[sz]|Filter|Scaler")
_MOST_TRIED = 6


def refuse_statistics(contents: Contents, used: Collection[str], source: object, module: nn.Module | None) -> None:
    """Unless `module` is seen to normalise its input by them. `used` are the names of the tensors that were loaded."""
    tensors = {
        name: value
        for name, value in contents.tensors.items()
        if name not in used and _scales_inputs(name) and not _is_in_a_layer(name, contents.tensors)
    }
    names = [name for name, value in tensors.items() if value.ndim or "norm" in name.lower() or "rms" in name.lower()]
    names += [name for name, value in contents.plain.items() if _is_statistics(name.lower(), value)]
    if names and not (module and _applies(module, contents.tensors, used)):
        raise UsageError(
            f"{source} also holds {', '.join(name or 'statistics' for name in names[:3])}, so the agent seems to have "
            "been played behind a normaliser or a mask that its network lacks. Write a function that builds a module "
            "which applies them, and pass --model file.py:function. If they play no part, pass --normaliser none."
        )


def _scales_inputs(name: str) -> bool:
    return bool(_SCALES_INPUTS.search(name.lower()) and not _OF_TRAINING.search(name.lower()))


def _is_in_a_layer(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """As a BatchNorm's statistics are, in a network that is not played."""
    return "." in name and f"{name.rpartition('.')[0]}.weight" in tensors


def _is_statistics(name: str, value: object) -> bool:
    if _OF_TRAINING.search(name):
        return False
    if isinstance(value, StandIn):
        return value.args is not None and bool(_STATISTICS_CLASS.search(value.name)) and "Grad" not in value.name
    if isinstance(value, list | tuple):
        return bool(re.search(r"obs|state|input|norm|rms|^mean$", name)) and _scales_inputs(name)
    return value is True and bool(_SAYS_NORMALISED.search(name))


def _applies(module: nn.Module, tensors: Mapping[str, Tensor], used: Collection[str]) -> bool:
    """Whether its first layer gets 0 for an input at some mean of the file, and 1 a deviation above that."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Linear)), None)
    if first is None:
        return False
    fitting = [value for name, value in tensors.items() if name not in used and value.numel() == first.in_features]
    seen = list[Tensor]()
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        for mean, spread in permutations([value.float().flatten() for value in fitting[:_MOST_TRIED]], 2):
            for deviation in (spread, spread.sqrt()):
                with suppress(Exception):  # the user's module may take another shape
                    seen.clear()
                    module(torch.stack([mean, mean + deviation]))
                    if torch.allclose(seen[0], torch.tensor([[0.0], [1.0]]), atol=0.05):
                        return True
    return False


def saved_setting(contents: Contents, pattern: str) -> object:
    """The value of the first plain setting whose last name matches, or None."""
    found = (value for name, value in contents.plain.items() if re.fullmatch(pattern, name.rpartition(".")[2].lower()))
    return next(found, None)
