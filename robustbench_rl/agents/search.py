"""The quickest way that we have to find a policy's input gradients. The agent itself always acts by its own code."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_rl.accel.dense import RecurrentChains, dense_chain
from robustbench_rl.accel.frozen import pack_parts, search_copy
from robustbench_rl.accel.packed import Chain
from robustbench_rl.accel.straight_line import layers_of
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import Policy, State, builtin_network, is_builtin, is_hooked, scores_module
from robustbench_rl.agents.user_calls import UserCalls, copy_of
from robustbench_rl.networks.recurrent import RecurrentNetwork

Scores = Callable[[Tensor, State], Tensor]
_TOLERANCE = 1e-3  # as a share of the size of all the scores, or of the gradient


class Search(NamedTuple):
    scores: Scores  # up to a constant for each row, perhaps in reduced precision
    chain_for: Callable[[Any], Chain] | None = None  # from a state to the same scores, with their own backward pass

    @classmethod
    def by_chain(cls, chain_for: Callable[[Any], Chain]) -> "Search":
        return cls(lambda obs, state: chain_for(state)(obs), chain_for)


def quickest_search(policy: Policy, plain: Scores, sample: Tensor, state: State, dtype: torch.dtype) -> Search:
    """`policy` is frozen, and `plain` calls it. `sample` and `state` are a batch to try it on."""
    is_vector, network = sample.ndim == 2, builtin_network(policy)
    may_rebuild = sample.is_cpu and dtype == torch.float32 and not any(map(is_hooked, policy.modules()))
    if may_rebuild and (is_vector or not network):
        with suppress(Exception):  # a user's code runs on stand-ins here, and may fail in any way
            search = _as_chain(policy, sample.shape[1]) if is_vector else _with_packed_parts(policy)
            if search and (network or _agree(search.scores, plain, sample, state)):
                return search
    if network is None:
        return Search(plain)
    frozen = search_copy(network, dtype)
    if len(frozen) == 1 and isinstance(chain := frozen[0], Chain):
        return Search.by_chain(lambda state: chain)
    return Search(lambda obs, state: frozen(obs))


def _as_chain(policy: Policy, inputs: int) -> Search | None:
    if isinstance(recurrent := card_network(policy), RecurrentNetwork) and is_builtin(policy):
        return Search.by_chain(RecurrentChains(recurrent))
    if not policy.stateless:
        return None
    network = builtin_network(policy)
    layers = network.decision_layers() if network else layers_of(scores_module(copy_of(policy)), inputs)
    chain = dense_chain(layers, inputs)
    return Search.by_chain(lambda state: chain)


def _with_packed_parts(policy: Policy) -> Search | None:
    if not pack_parts(twin := copy_of(policy)):
        return None
    if card_network(policy) and is_builtin(policy):
        return Search(twin.scores)
    calls = UserCalls(twin, type(policy).__name__)

    def scores(obs: Tensor, state: State) -> Tensor:
        with _ViewsAsReshapes():
            return calls.scores(obs, state)

    return Search(scores)


class _ViewsAsReshapes(TorchFunctionMode):
    """Packed convolutions give images with their channels last in memory, which `view` cannot flatten."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return (Tensor.reshape if func is Tensor.view else func)(*args, **(kwargs or {}))


@torch.enable_grad()
def _agree(quick: Scores, plain: Scores, sample: Tensor, state: State) -> bool:
    """Whether both give the same scores and gradients, within and beyond the unit range."""
    for obs in (sample, 4 * sample - 2):
        found = []
        for function in (quick, plain):
            scores = function(point := obs.clone().requires_grad_(), state)
            mix = torch.linspace(-1, 2, scores.shape[1]).expand_as(scores)
            found.append((scores.detach().nan_to_num(neginf=0), *torch.autograd.grad(scores, point, mix)))
        for ours, theirs in zip(*found, strict=True):
            if ours.shape != theirs.shape or not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
                return False
    return True
