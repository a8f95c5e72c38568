"""A policy made ready to be evaluated: frozen, on its device, and checked at every call."""

import copy
import gc
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import WIDE_SIZE, FixedBatchSizes, Places, bfloat16_size, join
from robustbench_rl.accel.cuda_graphs import CudaGraph, has_graphs, in_a_graph
from robustbench_rl.accel.packed import Chain
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import (
    ModulePolicy,
    Policy,
    SampledPolicy,
    State,
    acts_greedily,
    builtin_network,
    is_builtin,
    sampled_action,
)
from robustbench_rl.agents.search import Search, quickest_search
from robustbench_rl.agents.user_calls import UserCalls, copy_of
from robustbench_rl.devices import allow_recurrent_gradients
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import ScoreNetwork, channels_last
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.user_code.imports import user_code

_SAMPLE_ROWS, _ACT_ROWS = 8, 64


class Runner:
    """Calls a frozen policy. All but `search_scores` is in float32, and no row's result depends on its batch."""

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
        # Any but a built-in network gets copies of its inputs, since it may change them.
        is_ours = card_network(self.policy) and is_builtin(self.policy)
        self.calls: Policy | UserCalls = self.policy if is_ours else UserCalls(self.policy, name)
        self._is_greedy = acts_greedily(self.policy)
        if weights := card_network(self.policy):
            channels_last(weights)
        self._search_dtype, self._network = search_dtype, builtin_network(self.policy)
        self.uses_graphs, self._graphs = (
            bool(graphs and self._network and has_graphs(device)),
            dict[Hashable, CudaGraph](),
        )
        self.searches = False  # whether its attack will ask for gradients
        self.wide_size = WIDE_SIZE.get(device.type, 0) if is_ours else 0  # a user's network may not fit in memory

    @cached_property
    def search(self) -> Search:
        state = self.initial_state(len(self.sample))
        return quickest_search(self.policy, self.calls.scores, self.sample, state, self._search_dtype)

    @cached_property
    def wide(self) -> "Runner":
        """The same policy in batches of `wide_size`. They round otherwise, so the caller must fix what each holds."""
        twin = copy.copy(self)
        twin.search, twin._graphs = self.search, {}
        twin._score_sizes = twin.search_sizes = FixedBatchSizes((self.wide_size,))
        return twin

    @cached_property
    def by_place(self) -> bool:
        """Whether it rounds a row by its place in the batch. Each episode then keeps one place, and shares nothing."""
        return self._score_sizes.by_place or (self.searches and self.search_sizes.by_place)

    def initial_state(self, rows: int) -> State:
        with user_code(f"The policy {self.name}"):
            state = self.policy.initial_state()
        return None if state is None else torch.stack([state.to(self.device)] * rows)

    @cached_property
    def _score_sizes(self) -> FixedBatchSizes:
        @torch.no_grad()
        def outputs(obs: Tensor) -> Tensor:
            state = self.initial_state(len(obs))
            scores = self.calls.scores(obs, state)
            if state is None:
                return scores
            _, after = self.act_unchecked(obs, state, Draws.keyed([(0,)] * len(obs), self.device), scores)
            assert after is not None
            return torch.cat([scores, after.reshape(len(obs), -1)], 1)

        return FixedBatchSizes.probe(outputs, self.sample)

    @cached_property
    def _act_sizes(self) -> FixedBatchSizes:
        """The batch sizes for `act`. Without a state we cannot probe its rounding, so it gets a single size."""
        hidden, sizes = self.policy.stateless and not isinstance(self.policy, SampledPolicy), self._score_sizes
        return replace(sizes, candidates=(sizes.size_for(_ACT_ROWS),)) if hidden else sizes

    @cached_property
    def search_sizes(self) -> FixedBatchSizes:
        @torch.enable_grad()
        def gradient(obs: Tensor) -> Tensor:
            scores = self.search.scores(obs.requires_grad_(), self.initial_state(len(obs)))
            (gradient,) = torch.autograd.grad(scores.square().sum(), obs)
            return torch.cat([scores.detach(), gradient.flatten(1)], 1)

        reduced = self._search_dtype != torch.float32 and self._network
        only = bfloat16_size(self.device, bool(reduced.architecture.impala)) if reduced else None
        return FixedBatchSizes.probe(gradient, self.sample, only)

    def scores(self, obs: Tensor, state: State, places: Places = None) -> Tensor:
        """The scores in float32. Within a CUDA graph, the caller must check them for NaN."""
        if state is None and not obs.requires_grad:
            function = self.as_graph("scores", partial(_without_state, self.calls))
            scores = self._score_sizes.map(function, obs, places=places)
        else:
            scores = self._score_sizes.map(self.calls.scores, obs, state, places=places)
        if not in_a_graph():
            self.refuse_nan(nan_if_broken(scores).isnan(), "scores")
        return scores

    def search_scores(self, obs: Tensor, state: State, places: Places = None) -> Tensor:
        """Scores up to a constant for each row, perhaps in reduced precision."""
        return self.search_sizes.map(self.search.scores, obs, state, places=places)

    def search_chain(self, rows: int, state: State, places: Places) -> Chain | None:
        """`search_scores` with a backward pass of its own, if every layer has one and the batch needs no padding."""
        chain_for = self.search.chain_for
        return chain_for(state) if chain_for and self.search_sizes.fits(rows, places) else None

    def search_loop(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor, places: Places) -> Tensor:
        """`loop(places, *rows)`, which calls `search_scores` often, padded only once."""
        sizes = self.search_sizes
        slots_will_do = sizes.by_place and self._score_sizes.period <= sizes.period  # for the exact scores too

        def in_its_slots(*batch: Tensor) -> Tensor:
            return loop(range(len(batch[0])) if slots_will_do else None, *batch)

        function: Callable[..., Tensor] = in_its_slots
        if self.uses_graphs and not self._score_sizes.by_place:  # a graph cannot look at rows to place them
            function = self.as_graph(name, function)
        return sizes.map(function, *rows, places=places)

    def rows_to_keep(self, rows: int, unfinished: int) -> int:
        """How many of a search's rows to go on with, so that they are still one batch."""
        return rows if self.search_sizes.by_place else min(self.search_sizes.size_for(unfinished), rows)

    def as_graph(self, name: Hashable, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function` as a CUDA graph, where that is possible. Functions with the same name must do the same work."""
        if self.uses_graphs and name not in self._graphs:
            self._graphs[name] = CudaGraph(function)
        return self._graphs.get(name, function)

    def free_memory(self) -> None:
        """Drop the CUDA graphs, each of which holds the memory of its batch. They are captured again when needed."""
        self._graphs.clear()
        vars(self).pop("wide", None)
        gc.collect()
        torch.cuda.empty_cache()

    def act(self, obs: Tensor, state: State, rng: Draws, places: Places = None) -> tuple[Tensor, Tensor, State]:
        """The scores, the actions really taken, and the next state."""
        scores = self.scores(obs, state, places)
        if self._is_greedy and state is None:
            return scores, self.action_space.greedy(scores), state
        batches, actions, states = self._act_sizes.batches(obs, places), [], []
        for batch in batches:
            filled, draws = batch.fill(obs), rng.rows(batch.row_at_each_slot(len(obs)))
            assert filled is not None
            action, after = self.act_unchecked(filled, batch.fill(state), draws, batch.fill(scores))
            actions.append(self.action_space.checked(action, batch.size, f"{self.name}: act()"))
            states += [] if after is None else [after]
        if (state := join(batches, states, len(obs)) if states else None) is not None:
            self.refuse_nan(state.isnan().any(), "state")
        return scores, join(batches, actions, len(obs)), state

    def act_unchecked(self, obs: Tensor, state: State, rng: Draws, scores: Tensor | None) -> tuple[Tensor, State]:
        """The actions and the next state for a batch whose `scores` are known, without padding or checks."""
        samples = isinstance(self.policy, SampledPolicy) and state is None
        if not (samples or self._is_greedy):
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
    """NaN if any row's best score is not finite, and else 0. Other scores may be minus infinity."""
    return (scores.detach().amax(1) * 0).sum()


def _without_state(policy: Policy | UserCalls, obs: Tensor) -> Tensor:
    return policy.scores(obs, None)


class TrainingRunner(Runner):
    """For attacking a network that is being trained. It is neither copied nor held to fixed batch sizes."""

    def __init__(self, network: ScoreNetwork, action_space: ActionSpace, device: torch.device) -> None:
        self.name, self.action_space, self.device = "The network in training", action_space, device
        self.policy, self.search = ModulePolicy(network), Search(lambda obs, state: network.decision_scores(obs))
        self.uses_graphs, self.by_place, self.wide_size = False, False, 0

    def scores(self, obs: Tensor, state: State, places: Places = None) -> Tensor:
        with torch.set_grad_enabled(obs.requires_grad):
            return self.policy.scores(obs, state)

    def search_scores(self, obs: Tensor, state: State, places: Places = None) -> Tensor:
        return self.search.scores(obs, state)

    def search_loop(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor, places: Places) -> Tensor:
        return loop(None, *rows)

    def rows_to_keep(self, rows: int, unfinished: int) -> int:
        return unfinished
