"""What a checkpoint holds beside its weights that bears on how the agent played: statistics and the activation."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import permutations

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.specs.loading import LoadOptions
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
_NAMES = (
    "ReLU", "Tanh", "LeakyReLU", "ELU", "GELU", "SiLU", "SELU", "CELU", "Mish", "Sigmoid", "Softplus", "Softsign",
    "ReLU6", "Hardtanh", "Hardswish",
)  # fmt: skip
_BY_NAME = {name.lower(): getattr(nn, name) for name in _NAMES} | {"leaky": nn.LeakyReLU, "swish": nn.SiLU}


def refuse_statistics(contents: Contents, used: Collection[str], source: object, module: nn.Module | None) -> None:
    """Refuse a file with input statistics beside the loaded (`used`) weights, unless `module` is seen to apply them."""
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
    """Whether the tensor belongs to a layer with weights, as the statistics of an unused network's BatchNorm do."""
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


def _named(name: str) -> type[nn.Module] | None:
    return _BY_NAME.get(name.rpartition(".")[2].lower().replace("_", "").replace("-", "").strip())


def stated_activation(contents: Contents, options: LoadOptions, source: str) -> type[nn.Module] | None:
    """The activation that the user, a file of whole modules, or the settings saved with the weights name."""
    setting = saved_setting(contents, r"(policy_|hidden_)?(activation|nonlinearity)(_fn|_function|_name)?")
    saved = setting.name if isinstance(setting, StandIn) else setting if isinstance(setting, str) else None
    in_layers = (_named(layer.name) for layer in contents.layers.values() if layer.name.startswith("torch.nn."))
    in_file = next(filter(None, in_layers), None) or (_named(saved) if saved else None)
    if saved and in_file is None:
        raise UsageError(f"{source} names the activation {saved[:40]!r}, which we do not know. Write a factory for it.")
    if options.activation is None:
        return in_file
    if (given := _named(options.activation)) is None:
        raise unknown("activation", options.activation, [name.lower() for name in _NAMES])
    if in_file not in (None, given):
        raise UsageError(f"{source} says itself that its activation is {in_file.__name__}. Leave out --activation.")
    return given


def ask_for_activation(source: str, title: str, library: str) -> UsageError:
    return UsageError(
        f"{source} has the layers of {title}, but weights do not show their activation. If that code made it with "
        f"its default, pass --library {library}. Otherwise name it, as in --activation relu."
    )


def with_activation(layers: nn.Sequential, usual: type[nn.Module], activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(activation() if type(layer) is usual else layer for layer in layers))
