"""A policy made ready to be evaluated: frozen, on its device, and checked at every call."""

import gc
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import FixedBatchSizes, bfloat16_size, padded
from robustbench_rl.accel.cuda_graphs import CudaGraph, has_graphs, in_a_graph
from robustbench_rl.accel.frozen import search_copy
from robustbench_rl.accel.narrow_layers import narrow_layers, store_by_columns
from robustbench_rl.accel.packed import Chain
from robustbench_rl.agents.copies import copy_of
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import (
    Policy,
    SampledPolicy,
    State,
    acts_greedily,
    is_all_ours,
    own_network,
    sampled_action,
)
from robustbench_rl.agents.user_calls import UserCalls
from robustbench_rl.devices import allow_recurrent_gradients
from robustbench_rl.envs.action_space import ActionSpace
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import channels_last
from robustbench_rl.user_code import user_code

_SAMPLE_ROWS = 8


class Runner:
    """Everything but `search_scores` is float32. No result depends on the other rows of its batch."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        obs_shape: tuple[int, ...],
        action_space: ActionSpace,
        device: torch.device,
        search_dtype: torch.dtype = torch.float32,
        graphs: bool = True,
    ) -> None:
        self.name, self.action_space, self.device = name, action_space, device
        self.policy = copy_of(policy).to(device).eval()
        if device.type == "cuda":
            allow_recurrent_gradients(self.policy)
        for parameter in self.policy.parameters():
            parameter.requires_grad_(False)
        self.sample = torch.rand(_SAMPLE_ROWS, *obs_shape, generator=torch.Generator().manual_seed(0)).to(device)
        self.calls = self._calls_to(self.policy)
        self.search: Callable[[Tensor, State], Tensor] = self.calls.scores
        if weights := card_network(self.policy):
            channels_last(weights)
        self._only_size: int | None = None
        self._chain: Chain | None = None
        self.uses_graphs, self._graphs = False, dict[Hashable, CudaGraph]()
        if network := own_network(self.policy):
            self.uses_graphs = graphs and has_graphs(device)
            frozen = search_copy(network, search_dtype)
            self.search = lambda obs, state: frozen(obs)
            if len(frozen) == 1 and isinstance(frozen[0], Chain):
                self._chain = frozen[0]
            if search_dtype != torch.float32:
                self._only_size = bfloat16_size(device, bool(network.architecture.impala))
        elif device.type == "cpu" and narrow_layers(self.policy):
            store_by_columns(twin := copy_of(self.policy))
            self.search = self._calls_to(twin).scores

    def _calls_to(self, policy: Policy) -> Policy | UserCalls:
        """In-place layers of torch's own can change an input too, so only our networks are called directly."""
        return policy if card_network(policy) and is_all_ours(policy) else UserCalls(policy, self.name)

    def initial_state(self, rows: int) -> State:
        with user_code(f"The policy {self.name}"):
            state = self.policy.initial_state()
        return None if state is None else torch.stack([state.to(self.device)] * rows)

    @cached_property
    def _score_sizes(self) -> FixedBatchSizes:
        def outputs(obs: Tensor) -> Tensor:
            state = self.initial_state(len(obs))
            scores = self.calls.scores(obs, state)
            if state is None:
                return scores
            _, after = self.act_unchecked(obs, state, Draws.keyed([(0,)] * len(obs), self.device), scores)
            assert after is not None
            return torch.cat([scores, after.reshape(len(obs), -1)], 1)

        with torch.no_grad():
            return FixedBatchSizes.probe(outputs, self.sample)

    @cached_property
    def _act_sizes(self) -> FixedBatchSizes:
        """Only a state shows what `act` computes, so without one it always gets the same batch size."""
        hidden = self.policy.stateless and not isinstance(self.policy, SampledPolicy)
        return FixedBatchSizes(self._score_sizes.sizes[-1:]) if hidden else self._score_sizes

    @cached_property
    def _search_sizes(self) -> FixedBatchSizes:
        def gradient(obs: Tensor) -> Tensor:
            scores = self.search(obs.requires_grad_(), self.initial_state(len(obs)))
            (gradient,) = torch.autograd.grad(scores.square().sum(), obs)
            return torch.cat([scores.detach(), gradient.flatten(1)], 1)

        with torch.enable_grad():
            return FixedBatchSizes.probe(gradient, self.sample, self._only_size)

    def scores(self, obs: Tensor, state: State) -> Tensor:
        """Within a graph, it is for the caller to look for NaN."""
        if state is None and not obs.requires_grad:
            scores = self._score_sizes.map(self.as_graph("scores", partial(_without_state, self.calls)), obs)
        else:
            scores = self._score_sizes.map(self.calls.scores, obs, state)
        if not in_a_graph():
            self.refuse_nan(nan_if_broken(scores).isnan(), "scores")
        return scores

    def search_scores(self, obs: Tensor, state: State) -> Tensor:
        """Scores up to a constant for each row, perhaps in reduced precision."""
        return self._search_sizes.map(self.search, obs, state)

    def search_chain(self, rows: int) -> Chain | None:
        """`search_scores` with a backward pass of its own, if every layer has one and the batch needs no padding."""
        return self._chain if self._chain and rows in self._search_sizes.sizes else None

    def search_loop(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """`loop(*rows)`, which calls `search_scores` often, padded only once."""
        return self._search_sizes.map(self.as_graph(name, loop), *rows)

    def as_graph(self, name: Hashable, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """As a graph, where the policy's layers are ours and the device has them. Equal names must mean equal work."""
        if self.uses_graphs and name not in self._graphs:
            self._graphs[name] = CudaGraph(function)
        return self._graphs.get(name, function)

    def free_memory(self) -> None:
        """Each graph holds the memory of its batch size. They are captured again as they are needed."""
        self._graphs.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, Tensor, State]:
        """The scores, the actions really taken, and the next state."""
        scores = self.scores(obs, state)
        if acts_greedily(self.policy) and state is None:
            return scores, self.action_space.greedy(scores), state
        actions, states = [], []
        for span, size in self._act_sizes.cover(len(obs)):
            batch, rows = padded(obs, span, size), range(span.start, span.stop)
            assert batch is not None
            draws = rng.rows(rows)._padded(size)
            action, after = self.act_unchecked(batch, padded(state, span, size), draws, padded(scores, span, size))
            actions.append(self.action_space.checked(action, size, self.name)[: len(rows)])
            if after is not None:
                states.append(after[: len(rows)])
        action, state = torch.cat(actions), torch.cat(states) if states else None
        if state is not None:
            self.refuse_nan(state.isnan().any(), "state")
        return scores, action, state

    def act_unchecked(self, obs: Tensor, state: State, rng: Draws, scores: Tensor | None) -> tuple[Tensor, State]:
        """On the batch as it is, whose `scores` are known."""
        samples = isinstance(self.policy, SampledPolicy) and state is None
        if not (samples or acts_greedily(self.policy)):
            return self.calls.act(obs, state, rng)
        assert scores is not None
        if samples:
            return sampled_action(scores, rng), None
        action = self.action_space.greedy(scores)
        return action, self.calls.next_state(obs, state, action)

    def refuse_nan(self, found: Tensor, where: str) -> None:
        if found:
            raise UsageError(
                f"{self.name} gave NaN or infinity in its {where}, so the run stopped and no episode "
                "in play was scored. Check the model's weights and its preprocessing."
            )


def nan_if_broken(scores: Tensor) -> Tensor:
    """One number. Minus infinity is how policies rule an action out, so only each row's best must be finite."""
    return (scores.detach().amax(1) * 0).sum()


def _without_state(policy: Policy | UserCalls, obs: Tensor) -> Tensor:
    return policy.scores(obs, None)
