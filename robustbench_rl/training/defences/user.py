"""A user's defence: how a run records it, and the networks, optimisers and rollouts that it owns."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn, optim

from robustbench_rl.errors import UsageError
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.user_code.imports import call_factory, described, is_call, portable
from robustbench_rl.zoo.checkpoints import under


class ResolvedDefence(NamedTuple):
    setting: object  # for an own defence its name and plain attributes, so that a run notices a change in those
    flag: object  # as a card's command gives it
    user_defence: Defence | None = None


def resolve_defence(request: object) -> ResolvedDefence:
    """Make a user's defence. A built-in name, or a mistake, is passed on for the settings to check."""
    reference = request if isinstance(request, str) and is_call(request) else None
    if reference:
        request = call_factory(reference, Defence).value
    if isinstance(request, type) and issubclass(request, Defence):
        request = request()
    if not isinstance(request, Defence):
        if isinstance(request, str) and request.endswith(")"):
            raise UsageError(f"Name your defence as file.py:Class, not as {request}.")
        return ResolvedDefence(request, request)
    name = described(request)
    return ResolvedDefence(name, portable(reference) if reference else name, request)


class DefenceNetworks(nn.Module):
    """The modules in a defence's attributes, or in lists and dicts there. One that is wholly frozen is left alone."""

    def __init__(self, defence: Defence) -> None:
        super().__init__()
        held = list(_held_in(vars(defence) | {"rollouts": None}))
        if any(type(part) is Tensor and part.requires_grad and part.is_leaf for part in held):
            raise UsageError(f"{type(defence).__name__} holds a tensor with gradients. Make it a torch.nn.Parameter.")
        modules = (part for part in held if isinstance(part, nn.Module))
        self.networks = nn.ModuleList(each for each in modules if any(p.requires_grad for p in each.parameters()))
        self.values = nn.ParameterList(part for part in held if isinstance(part, nn.Parameter))
        self._defence, self._optimisers = defence, [part for part in held if isinstance(part, optim.Optimizer)]
        groups = (group for optimiser in self._optimisers for group in optimiser.param_groups)
        self._stepped_by_the_defence = {id(parameter) for group in groups for parameter in group["params"]}

    def learnt_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def parameters_to_optimise(self) -> list[nn.Parameter]:
        """All but those for which the defence has an optimiser of its own."""
        return [each for each in self.learnt_parameters() if id(each) not in self._stepped_by_the_defence]

    def optimisers_and_rollouts(self) -> dict[str, Tensor]:
        found = {f"rollouts/{name}": value for name, value in self._defence.rollouts.items()}
        if not all(isinstance(value, Tensor) for value in found.values()):
            raise UsageError(f"The rollouts of {type(self._defence).__name__} must be tensors, to be checkpointed.")
        for number, optimiser in enumerate(self._optimisers):
            found |= {f"{number}/{name}": value for name, value in optimiser_state(optimiser).items()}
        return found

    def restore(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        self._defence.rollouts = {name: value.to(device) for name, value in under("rollouts/", saved).items()}
        for number, optimiser in enumerate(self._optimisers):
            restore_optimiser(optimiser, under(f"{number}/", saved))


def _held_in(value: object, depth: int = 3) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _held_in(part, depth - 1)


def optimiser_state(optimiser: optim.Optimizer) -> dict[str, Tensor]:
    by_parameter = optimiser.state_dict()["state"].items()
    return {
        f"{at}.{name}": value for at, state in by_parameter for name, value in state.items() if torch.is_tensor(value)
    }


def restore_optimiser(optimiser: optim.Optimizer, saved: Mapping[str, Tensor]) -> None:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for key, value in saved.items():
        parameter = parameters[int(key.split(".")[0])]
        # Fused Adam walks raw memory, so each moment must be laid out like its parameter.
        like = parameter.detach().clone() if value.shape == parameter.shape else value.to(parameter.device)
        optimiser.state[parameter][key.split(".")[1]] = like.copy_(value)
