"""A policy made ready to be evaluated: frozen, on its device, and checked at every call."""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.graphs import Replayed, has_graphs, in_a_graph
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import Policy, SampledPolicy, State, acts_greedily, own_network
from robustbench_rl.agents.tiles import Tiles, padded
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.frozen import search_copy
from robustbench_rl.networks.network import channels_last

_SAMPLE_ROWS = 8


class Runner:
    """Everything but `search_scores` is float32. No result depends on the other rows of its batch."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        obs_shape: tuple[int, ...],
        device: torch.device,
        search_dtype: torch.dtype = torch.float32,
        graphs: bool = True,
    ) -> None:
        self.name, self.device = name, device
        self.policy = copy.deepcopy(policy).to(device).eval()
        for parameter in self.policy.parameters():
            parameter.requires_grad_(False)
        self.sample = torch.rand(_SAMPLE_ROWS, *obs_shape, generator=torch.Generator().manual_seed(0)).to(device)
        self._search: Callable[[Tensor, State], Tensor] = self.policy.scores
        if weights := card_network(self.policy):
            channels_last(weights)
        self.replays, self._graphs = False, dict[Hashable, Replayed]()
        if network := own_network(self.policy):
            self.replays = graphs and has_graphs(device)
            frozen = search_copy(network, search_dtype)
            self._search = lambda obs, state: frozen(obs)

    def initial_state(self, rows: int) -> State:
        state = self.policy.initial_state()
        return None if state is None else torch.stack([state.to(self.device)] * rows)

    @cached_property
    def _tiles(self) -> Tiles:
        def outputs(obs: Tensor) -> Tensor:
            state = self.initial_state(len(obs))
            scores = self.policy.scores(obs, state)
            if state is None:
                return scores
            _, after = self.policy.act(obs, state, Draws.keyed([(0,)] * len(obs), self.device))
            assert after is not None
            return torch.cat([scores, after.reshape(len(obs), -1)], 1)

        with torch.no_grad():
            return Tiles.probe(outputs, self.sample)

    @cached_property
    def _act_tiles(self) -> Tiles:
        """Only a state shows what `act` computes, so without one it always gets the same batch size."""
        hidden = self.policy.stateless and not isinstance(self.policy, SampledPolicy)
        return Tiles(self._tiles.sizes[-1:]) if hidden else self._tiles

    @cached_property
    def _search_tiles(self) -> Tiles:
        def gradient(obs: Tensor) -> Tensor:
            scores = self._search(obs.requires_grad_(), self.initial_state(len(obs)))
            (slope,) = torch.autograd.grad(scores.square().sum(), obs)
            return torch.cat([scores.detach(), slope.flatten(1)], 1)

        with torch.enable_grad():
            return Tiles.probe(gradient, self.sample)

    def scores(self, obs: Tensor, state: State) -> Tensor:
        """Within a graph, it is for the caller to look for NaN."""
        if state is None and not obs.requires_grad:
            scores = self._tiles.map(self.replayed("scores", partial(_without_state, self.policy)), obs)
        else:
            scores = self._tiles.map(self.policy.scores, obs, state)
        if not in_a_graph():
            self.refuse_nan(nan_if_broken(scores).isnan(), "scores")
        return scores

    def search_scores(self, obs: Tensor, state: State) -> Tensor:
        """Scores up to a constant for each row, perhaps in reduced precision."""
        return self._search_tiles.map(self._search, obs, state)

    def search_loop(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """`loop(*rows)`, which calls `search_scores` often, padded only once."""
        return self._search_tiles.map(self.replayed(name, loop), *rows)

    def replayed(self, name: Hashable, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """As a graph, where the policy's layers are ours and the device has them. Equal names must mean equal work."""
        if self.replays and name not in self._graphs:
            self._graphs[name] = Replayed(function)
        return self._graphs.get(name, function)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, Tensor, State]:
        """The scores, the actions really taken, and the next state."""
        scores = self.scores(obs, state)
        if acts_greedily(self.policy):
            return scores, scores.argmax(1), state
        actions, states = [], []
        for span, size in self._act_tiles.cover(len(obs)):
            tile, rows = padded(obs, span, size), range(span.start, span.stop)
            assert tile is not None
            action, after = self.policy.act(tile, padded(state, span, size), rng.rows(rows)._padded(size))
            if action.shape != (size,) or action.is_floating_point():
                raise UsageError(f"{self.name}: act() must return one whole-number action for each row.")
            actions.append(action[: len(rows)].long())
            if after is not None:
                states.append(after[: len(rows)])
        action, state = torch.cat(actions), torch.cat(states) if states else None
        if ((action < 0) | (action >= scores.shape[1])).any():
            raise UsageError(f"{self.name}: act() chose an action outside 0 to {scores.shape[1] - 1}.")
        if state is not None:
            self.refuse_nan(state.isnan().any(), "state")
        return scores, action, state

    def refuse_nan(self, found: Tensor, where: str) -> None:
        if found:
            raise UsageError(
                f"{self.name} gave NaN or infinity in its {where}, so the run stopped and no episode "
                "in play was scored. Check the model's weights and its preprocessing."
            )


def nan_if_broken(scores: Tensor) -> Tensor:
    """One number. Minus infinity is how policies rule an action out, so only each row's best must be finite."""
    return (scores.detach().amax(1) * 0).sum()


def _without_state(policy: Policy, obs: Tensor) -> Tensor:
    return policy.scores(obs, None)
