"""The seam between agents and everything that evaluates them."""

from typing import cast

import torch
from torch import Tensor, nn

from robustbench_rl.agents.draws import Draws
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.network import Network
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.user_code.generators import GlobalGenerators

State = Tensor | None  # [B, ...] for a policy with memory


class Policy(nn.Module):
    """An agent. Subclasses define `scores`, and `act` too if they do not simply take the best score.

    With box actions the scores are the mean action, which is clipped to the game's bounds and taken.

    Observations are float32 in [0, 1], of shape [B, ...]. Rows must not affect each other.
    """

    averaged: bool = False
    """If `act` draws at random: whether `scores` are the mean over its draws. If not, results are flagged."""

    def scores(self, obs: Tensor, state: State) -> Tensor:
        """Differentiable [B, A]: Q-values, logits or a box action. Attacks work on these."""
        raise NotImplementedError(f"{type(self).__name__} must define scores(obs, state)")

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        """The actions really taken, [B] or for a box [B, A], and the next state. Draw only from `rng`."""
        action = self.scores(obs, state).argmax(1)
        return action, self.next_state(obs, state, action)

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        """The memory after taking `action`. A recurrent policy that defines this needs no `act`."""
        return state

    def initial_state(self) -> State:
        """One episode's memory at its start, without a batch axis. None if there is no memory."""
        return None

    @property
    def stateless(self) -> bool:
        return self.initial_state() is None

    @property
    def deterministic(self) -> bool:
        """Whether `act` ignores `rng`. A subclass with its own `act` may set this to True."""
        return acts_greedily(self)


class ModulePolicy(Policy):
    """A module that maps observations to scores."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def scores(self, obs: Tensor, state: State = None) -> Tensor:
        scores: Tensor = self.module(obs)
        return scores


class _Wrapper(Policy):
    """A policy that has another policy's scores and memory, and its own way to act."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.policy.scores(obs, state)

    def initial_state(self) -> State:
        return self.policy.initial_state()


class SampledPolicy(_Wrapper):
    """Draws each action from the softmax of the scores. A memory moves on by `next_state`, or else by `act`."""

    averaged = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.remembers_by_act = not (policy.stateless or acts_greedily(policy) or _defines(policy, "next_state"))
        if policy.stateless and not acts_greedily(policy):
            raise UsageError(f"{type(policy).__name__} chooses its actions itself. Leave out --actions sampled.")

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        action = sampled_action(self.scores(obs, state), rng)
        if self.remembers_by_act:
            return action, self.policy.act(obs, state, rng)[1]
        return action, self.policy.next_state(obs, state, action)


def sampled_action(scores: Tensor, rng: Draws) -> Tensor:
    cumulative = scores.softmax(1).cumsum(1)
    return (cumulative[:, :-1] <= rng.uniform(1) * cumulative[:, -1:]).sum(1)


class SeededPolicy(_Wrapper):
    """Wraps an `act` that draws from the global generators, and seeds them for each row from that row's stream."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.averaged = policy.averaged

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        actions, states = [], []
        for row, generator in enumerate(rng.generators()):
            seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
            with GlobalGenerators(seed).in_use():
                action, after = self.policy.act(obs[[row]], None if state is None else state[[row]], rng.rows([row]))
            actions.append(action.reshape(1, *action.shape[1:]))
            states += [] if after is None else [after]
        return torch.cat(actions), torch.cat(states) if states else None


class ExploringPolicy(_Wrapper):
    """Takes a random action with some chance."""

    def __init__(self, policy: Policy, chance: float) -> None:
        super().__init__(policy)
        self.chance = chance

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        actions = self.scores(obs, state).shape[1]
        action, state = self.policy.act(obs, state, rng)
        explores, which = rng.uniform(2).unbind(1)
        return action.where(explores >= self.chance, (which * actions).long()), state


def as_policy(candidate: object, source: str) -> Policy:
    if isinstance(candidate, Policy):
        return candidate
    if isinstance(candidate, nn.Module):
        return ModulePolicy(candidate)
    raise UsageError(f"{source} gave a {type(candidate).__name__}. It must be a torch.nn.Module or a Policy.")


def acts_greedily(policy: Policy) -> bool:
    return not _defines(policy, "act")


def _defines(policy: Policy, method: str) -> bool:
    return method in vars(policy) or getattr(type(policy), method) is not getattr(Policy, method)


def is_hooked(layer: nn.Module) -> bool:
    """Whether something other than its class decides what it computes."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(
        everywhere or layer._forward_hooks or layer._forward_pre_hooks or vars(layer).keys() & {"forward", "scores"}
    )


def is_builtin(policy: Policy) -> bool:
    """Whether it runs no code of the user's."""
    own = (type(layer).__module__.startswith(("torch.nn.modules.", "robustbench_rl.")) for layer in policy.modules())
    return all(own) and not any(isinstance(layer, UserNetwork) or is_hooked(layer) for layer in policy.modules())


def builtin_network(policy: Policy) -> Network | None:
    """The policy's network, if it is one of ours, whose layers we know."""
    if isinstance(policy, SampledPolicy):
        policy = policy.policy
    known = isinstance(policy, ModulePolicy) and type(policy.module) is Network and is_builtin(policy)
    return cast(Network, policy.module) if known else None


def decision_module(policy: Policy) -> nn.Module:
    """A module whose highest output is the action that the policy takes."""
    if not policy.stateless:
        raise UnsupportedError("Bounds cannot follow an agent with memory. Attack it instead.")
    if not acts_greedily(policy):
        raise UnsupportedError("Bounds cannot pass through a tree search or a random choice. Attack it instead.")
    if network := builtin_network(policy):
        return network.decision_layers()
    return scores_module(policy)


def scores_module(policy: Policy) -> nn.Module:
    """A module that gives the scores of a policy without memory."""
    if not isinstance(policy, ModulePolicy):
        return _Scores(policy)
    return policy.module.decision_layers() if isinstance(policy.module, UserNetwork) else policy.module


class _Scores(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Tensor) -> Tensor:
        return self.policy.scores(obs, None)
