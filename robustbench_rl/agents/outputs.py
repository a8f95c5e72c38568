"""Finding the scores in what a user's module returns: a tuple, a dict, a distribution or probabilities."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn
from torch.overrides import TorchFunctionMode

from robustbench_rl.errors import UsageError

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)


class Reading(NamedTuple):
    """Where the scores are in an output."""

    place: int | str | None = None  # in a tuple or a dict
    form: Literal["scores", "logits", "mean", "before softmax", "probabilities"] = "scores"

    def scores_from(self, call: Callable[[], Any]) -> Tensor:
        if self.form == "before softmax":  # its logarithm would lose every probability that rounds to 0
            with _LastSoftmax() as softmax:
                call()
            return softmax.input
        output = call() if self.place is None else call()[self.place]
        if self.form == "probabilities":
            return output.clamp(min=torch.finfo(torch.float32).tiny).log()
        return output if self.form == "scores" else getattr(output, self.form)


class _LastSoftmax(TorchFunctionMode):
    input: Any = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _SOFTMAXES and args:
            self.input = args[0]
        return func(*args, **(kwargs or {}))


def reading_of(call: Callable[[], Any], rows: int, actions: int, discrete: bool, name: str) -> Reading:
    """Find out where a policy's scores are. `call` runs the policy on `rows` observations."""
    with _LastSoftmax() as softmax:
        output = call()
    place = _place_in(output, rows, actions, name) if isinstance(output, tuple | list | dict) else None
    output = output if place is None else output[place]
    if isinstance(output, distributions.Normal | distributions.Independent | distributions.MultivariateNormal):
        return Reading(place, "mean")
    is_categorical = isinstance(output, distributions.Categorical)
    values = output.probs if is_categorical else output
    if not (discrete and _are_probabilities(values)):
        return Reading(place)
    logits = softmax.input
    if isinstance(logits, Tensor) and logits.shape == values.shape and torch.allclose(logits.softmax(1), values):
        return Reading(place, "before softmax")
    return Reading(place, "logits" if is_categorical else "probabilities")


def _are_probabilities(values: object) -> bool:
    if not (isinstance(values, Tensor) and values.ndim == 2 and values.is_floating_point()):
        return False
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-3).all())


def _place_in(output: Any, rows: int, actions: int, name: str) -> int | str:
    """The index or key of the scores. Every other part of the output must be empty, or one value for each row."""

    def is_idle(part: Any) -> bool:
        if isinstance(part, tuple | list | dict):
            return all(map(is_idle, part.values() if isinstance(part, dict) else part))
        return part is None or (isinstance(part, Tensor) and part.numel() <= rows and (actions > 1 or part.ndim < 2))

    parts = output if isinstance(output, dict) else dict(enumerate(output))
    if len(places := [place for place, part in parts.items() if not is_idle(part)]) != 1:
        shown = ", ".join(
            str(tuple(part.shape)) if isinstance(part, Tensor) else type(part).__name__ for part in parts.values()
        )
        raise UsageError(
            f"{name} returns several things ({shown}), and we cannot tell which are its scores or whether another is "
            "a memory. Wrap it in a module that returns only the scores, or with a memory in a robustbench_rl.Policy."
        )
    return places[0]


class Scores(nn.Module):
    """A module that gives only another's scores. Its weights keep their names, so that saved ones still fit."""

    def __init__(self, module: nn.Module, reading: Reading) -> None:
        super().__init__()
        self.module, self.reading = module, reading

    def forward(self, obs: Tensor) -> Tensor:
        return self.reading.scores_from(lambda: self.module(obs))

    def state_dict(self, *arguments: Any, **settings: Any) -> Any:
        return self.module.state_dict(*arguments, **settings)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        named = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        state.update({f"{prefix}module.{key.removeprefix(prefix)}": value for key, value in named.items()})
