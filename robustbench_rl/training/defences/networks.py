"""The networks and parameters that a user's defence holds, so that they are trained and checkpointed."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn, optim

from robustbench_rl.errors import UsageError
from robustbench_rl.training.defences.base import Defence


class DefenceNetworks(nn.Module):
    """Those in its attributes, and in the lists and dicts there. A module that is wholly frozen is left alone."""

    def __init__(self, defence: Defence) -> None:
        super().__init__()
        held = list(_held_in(vars(defence)))
        if any(type(part) is Tensor and part.requires_grad and part.is_leaf for part in held):
            raise UsageError(f"{type(defence).__name__} holds a tensor with gradients. Make it a torch.nn.Parameter.")
        modules = (part for part in held if isinstance(part, nn.Module))
        self.networks = nn.ModuleList(each for each in modules if any(p.requires_grad for p in each.parameters()))
        self.values = nn.ParameterList(part for part in held if isinstance(part, nn.Parameter))
        groups = (group for part in held if isinstance(part, optim.Optimizer) for group in part.param_groups)
        self._stepped_by_the_defence = {id(parameter) for group in groups for parameter in group["params"]}

    def learnt_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def parameters_to_optimise(self) -> list[nn.Parameter]:
        """All but those for which the defence has an optimiser of its own."""
        return [each for each in self.learnt_parameters() if id(each) not in self._stepped_by_the_defence]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Checkpoints of earlier releases lack these, and their runs never changed them."""
        for name, value in self.state_dict().items():
            state.setdefault(prefix + name, value)
        super()._load_from_state_dict(state, prefix, *others)


def _held_in(value: object, depth: int = 3) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _held_in(part, depth - 1)
