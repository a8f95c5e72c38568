"""Which activation a checkpoint's network has. Its weights never tell."""

from torch import nn

from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.zoo.checkpoints import Contents
from robustbench_rl.zoo.inert.pickles import StandIn
from robustbench_rl.zoo.leftovers import saved_setting
from robustbench_rl.zoo.options import LoadOptions

_NAMES = (
    "ReLU", "Tanh", "LeakyReLU", "ELU", "GELU", "SiLU", "SELU", "CELU", "Mish", "Sigmoid", "Softplus", "Softsign",
    "ReLU6", "Hardtanh", "Hardswish",
)  # fmt: skip
_BY_NAME = {name.lower(): getattr(nn, name) for name in _NAMES} | {"leaky": nn.LeakyReLU, "swish": nn.SiLU}


def _named(name: str) -> type[nn.Module] | None:
    return _BY_NAME.get(name.rpartition(".")[2].lower().replace("_", "").replace("-", "").strip())


def stated_activation(contents: Contents, options: LoadOptions, source: str) -> type[nn.Module] | None:
    """By the user, by a file of whole modules, or by the settings that were saved with the weights."""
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
