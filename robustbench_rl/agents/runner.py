"""A policy made ready to be evaluated: frozen, on its device, and checked at every call."""

import gc
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import FixedBatchSizes, bfloat16_size, narrow_layers, padded, store_by_columns
from robustbench_rl.accel.cuda_graphs import CudaGraph, has_graphs, in_a_graph
from robustbench_rl.accel.frozen import search_copy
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
from robustbench_rl.agents.user_calls import UserCalls, copy_of
from robustbench_rl.devices import allow_recurrent_gradients
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.network import ScoreNetwork, channels_last
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.user_code.imports import user_code

_SAMPLE_ROWS = 8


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
        self.calls = self._calls_to(self.policy)
        self.search: Callable[[Tensor, State], Tensor] = self.calls.scores
        if weights := card_network(self.policy):
            channels_last(weights)
        self._only_size: int | None = None
        self._chain: Chain | None = None
        self.uses_graphs, self._graphs = False, dict[Hashable, CudaGraph]()
        if network := builtin_network(self.policy):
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
        """What to call the policy through. Any but a built-in network gets copies, since it may change its input."""
        return policy if card_network(policy) and is_builtin(policy) else UserCalls(policy, self.name)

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
        """The batch sizes for `act`. Without a state we cannot probe its rounding, so it gets a single size."""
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
        """The scores in float32. Within a CUDA graph, the caller must check them for NaN."""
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
        """`function` as a CUDA graph, where that is possible. Functions with the same name must do the same work."""
        if self.uses_graphs and name not in self._graphs:
            self._graphs[name] = CudaGraph(function)
        return self._graphs.get(name, function)

    def free_memory(self) -> None:
        """Drop the CUDA graphs, each of which holds the memory of its batch. They are captured again when needed."""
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
            actions.append(self.action_space.checked(action, size, f"{self.name}: act()")[: len(rows)])
            if after is not None:
                states.append(after[: len(rows)])
        action, state = torch.cat(actions), torch.cat(states) if states else None
        if state is not None:
            self.refuse_nan(state.isnan().any(), "state")
        return scores, action, state

    def act_unchecked(self, obs: Tensor, state: State, rng: Draws, scores: Tensor | None) -> tuple[Tensor, State]:
        """The actions and the next state for a batch whose `scores` are known, without padding or checks."""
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
    """NaN if any row's best score is not finite, and else 0. Other scores may be minus infinity."""
    return (scores.detach().amax(1) * 0).sum()


def _without_state(policy: Policy | UserCalls, obs: Tensor) -> Tensor:
    return policy.scores(obs, None)


class TrainingRunner(Runner):
    """For attacking a network that is being trained. It is neither copied nor held to fixed batch sizes."""

    def __init__(self, network: ScoreNetwork, action_space: ActionSpace, device: torch.device) -> None:
        self.name, self.action_space, self.device = "The network in training", action_space, device
        self.policy, self.search = ModulePolicy(network), lambda obs, state: network.decision_scores(obs)
        self.uses_graphs, self._chain = False, None

    def scores(self, obs: Tensor, state: State) -> Tensor:
        with torch.set_grad_enabled(obs.requires_grad):
            return self.policy.scores(obs, state)

    def search_scores(self, obs: Tensor, state: State) -> Tensor:
        return self.search(obs, state)

    def search_loop(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        return loop(*rows)
