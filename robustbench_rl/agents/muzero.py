"""MuZero's three ways to act."""

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.agents.tree_search import Floats, Found, Ints, Nodes, search
from robustbench_rl.networks.muzero import MuZeroNetwork, scalar
from robustbench_rl.specs.loading import ActOptions

NAIVE_DEPTH = 3
NOISE_WEIGHT = 0.25


@torch.no_grad()
def tree_search(network: MuZeroNetwork, obs: Tensor, simulations: int, noise: Floats | None = None) -> Found:
    """`noise` [B, A] is mixed into the root's prior, to explore."""

    def nodes(state: Tensor, reward: Tensor) -> Nodes:
        logits, value = network.predict(state)
        return Nodes(*(part.cpu().numpy() for part in (state, logits.softmax(1), scalar(value), reward)))

    def step(state: Floats, action: Ints) -> Nodes:
        after, reward = network.imagine(*(torch.from_numpy(part).to(obs.device) for part in (state, action)))
        return nodes(after, scalar(reward))

    root = nodes(network.represent(obs), torch.zeros(len(obs)))
    if noise is not None:
        root = root._replace(prior=(1 - NOISE_WEIGHT) * root.prior + NOISE_WEIGHT * noise)
    return search(root, step, simulations, network.planner.gamma)


def unrolled_values(network: MuZeroNetwork, state: Tensor, depth: int) -> Tensor:
    """[B, A]: the most that the model expects after each action, over all sequences of `depth` actions."""
    actions = network.architecture.actions
    every = torch.arange(actions, device=state.device).repeat(len(state))
    after, reward = network.imagine(state.repeat_interleave(actions, 0), every)
    ahead = unrolled_values(network, after, depth - 1).amax(1) if depth > 1 else scalar(network.predict(after)[1])
    return (scalar(reward) + network.planner.gamma * ahead).view(len(state), actions)


class Direct(Policy):
    def __init__(self, network: MuZeroNetwork) -> None:
        super().__init__()
        self.module = network

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.module.predict(self.module.represent(obs))[0]


class Naive(Direct):
    def scores(self, obs: Tensor, state: State) -> Tensor:
        return unrolled_values(self.module, self.module.represent(obs), NAIVE_DEPTH)


class TreeSearch(Direct):
    """A search has no gradient, so attacks work on the policy head that guides it."""

    deterministic = True

    def __init__(self, network: MuZeroNetwork, simulations: int) -> None:
        super().__init__(network)
        self.simulations = simulations

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        return torch.from_numpy(tree_search(self.module, obs, self.simulations).best()).to(obs.device), state


def muzero_policy(network: MuZeroNetwork, options: ActOptions) -> Policy:
    if options.search == "mcts":
        return TreeSearch(network, options.simulations or network.planner.simulations)
    return Naive(network) if options.search == "naive" else Direct(network)
