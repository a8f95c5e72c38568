"""The plain loop that a careful user would write: all games in one batch, frozen weights, and autograd.

As a script it is the peer of our commands. For a user's network it imports nothing of ours.
"""

import copy
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
import users_agents
import users_game
from torch import Tensor, nn

State = Tensor | None
_BLIND_TRIAL_STEPS = 5000
PHASE = {"envs": 8, "batch_size": 64, "train_every": 8, "learning_starts": 64, "buffer_size": 10_000}


class Agent(NamedTuple):
    scores: Callable[[Tensor, State], Tensor]
    act: Callable[[Tensor, State], tuple[Tensor, State]]
    memory: State
    layers: nn.Module
    make_game: Callable[[], Any]
    encode: Callable[[Any], Any]
    radius: float = 10 / 255
    valid: tuple[float, float] = (0, 1)
    has_box_actions: bool = False


def own_agent(factory: str, env_id: str) -> Agent:
    network = getattr(users_agents, factory)().requires_grad_(False)
    make_game: Callable[[], Any] = partial(_atari if "NoFrameskip" in env_id else gymnasium.make, env_id)
    if ".py:" in env_id:
        make_game = getattr(users_game, env_id.rpartition(":")[2])
    space = make_game().observation_space
    low, width = space.low.astype(np.float32), (space.high - space.low).astype(np.float32)
    return Agent(
        lambda obs, _: network(obs), lambda obs, _: (network(obs).argmax(1), None), None, network, make_game,
        lambda obs: (obs - low) / width,
    )  # fmt: skip


def _atari(env_id: str) -> Any:
    import ale_py

    gymnasium.register_envs(ale_py)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(gymnasium.make(env_id)), 4)


def loaded_agent(source: str, env_id: str | None) -> Agent:
    """Our loader reads the file, and the loop then calls the policy as any module."""
    import robustbench_rl as rb
    from robustbench_rl.agents.policy import acts_greedily, decision_module
    from robustbench_rl.envs.registry import describe, make_env

    model = rb.load_model(source, env=env_id)
    policy, env = model.policy.requires_grad_(False), describe(model.env)
    is_box, greedy = not env.action_space.choices, acts_greedily(policy)

    def act(obs: Tensor, state: State) -> tuple[Tensor, State]:
        if not greedy:
            return policy.act(obs, state, None)  # type: ignore[arg-type]
        scores = policy.scores(obs, state)
        action = scores if is_box else scores.argmax(1)
        return action, policy.next_state(obs, state, action)

    module = decision_module(policy) if policy.stateless and greedy else policy
    layers = getattr(module, "decision_layers", lambda: module)()
    agent = Agent(policy.scores, act, policy.initial_state(), layers, partial(gymnasium.make, model.env.id), np.asarray)
    if model.env.source is None:
        return agent._replace(make_game=lambda: _AsGymnasium(make_env(model.env)), encode=env.encoding.encode)
    agent = agent._replace(encode=env.encoding.encode, has_box_actions=is_box)
    return agent._replace(radius=model.eps[0], valid=(-np.inf, np.inf)) if model.eps else agent


class _AsGymnasium:
    def __init__(self, env: Any) -> None:
        self._env, self.action_space = env, gymnasium.spaces.Discrete(env.actions)

    def reset(self, seed: int) -> tuple[Any, None]:
        return self._env.reset(seed), None

    def step(self, action: int) -> tuple[Any, ...]:
        return self._env.step(int(action))


def pgd(agent: Agent, obs: Tensor, state: State, steps: int = 30, step_size: float = 0.1) -> Tensor:
    with torch.no_grad():
        clean = agent.scores(obs, state)
    low, high = (obs - agent.radius).clamp(min=agent.valid[0]), (obs + agent.radius).clamp(max=agent.valid[1])
    point = obs + 1e-3 * agent.radius * torch.randn_like(obs) if agent.has_box_actions else obs
    for _ in range(steps):
        scores = agent.scores(point := point.detach().requires_grad_(), state)
        loss = F.mse_loss(scores, clean) if agent.has_box_actions else F.cross_entropy(scores, clean.argmax(1))
        point = (point.detach() + step_size * agent.radius * torch.autograd.grad(loss, point)[0].sign()).clamp(
            low, high
        )
    return point


def foolbox_pgd(agent: Agent, obs: Tensor, state: State) -> Tensor:
    import foolbox

    model = foolbox.models.pytorch.PyTorchModel(agent.layers.eval(), agent.valid, "cpu")
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.1, steps=30, random_start=False)
    return attack.run(model, obs, agent.layers(obs).argmax(1), epsilon=agent.radius)


def with_bounds(certified: list[Tensor], agent: Agent, obs: Tensor, state: State) -> Tensor:
    """Interval bounds, layer by layer. It counts the certified frames, and leaves them as they are."""
    low, high = (obs - agent.radius).clamp(min=agent.valid[0]), (obs + agent.radius).clamp(max=agent.valid[1])
    for layer in (each for each in agent.layers.modules() if not list(each.children())):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            centre, radius, weight = layer((low + high) / 2), (high - low) / 2, layer.weight.abs()
            is_dense = isinstance(layer, nn.Linear)
            radius = F.linear(radius, weight) if is_dense else layer._conv_forward(radius, weight, None)  # type: ignore[operator]
            low, high = centre - radius, centre + radius
        else:
            low, high = torch.minimum(*(ends := (layer(low), layer(high)))), torch.maximum(*ends)
    certified.append((high >= low.amax(1, keepdim=True)).sum(1) == 1)
    return obs


def play(agent: Agent, games: list[Any], max_steps: int, attack: Callable[..., Tensor] | None = None) -> list[float]:
    frames, totals = [game.reset(seed=seed)[0] for seed, game in enumerate(games)], [0.0] * len(games)
    live, state = list(range(len(games))), agent.memory
    state = None if state is None else state.expand(len(games), *state.shape)
    for _ in range(max_steps):
        obs = torch.as_tensor(agent.encode(np.stack([frames[at] for at in live])), dtype=torch.float32)
        shown = attack(agent, obs, state) if attack else obs
        with torch.no_grad():
            if shown is not obs:
                agent.act(obs, state)  # for the flip rate
            actions, state = agent.act(shown, state)
        going = []
        for row, (at, action) in enumerate(zip(live, actions.numpy(), strict=True)):
            frames[at], reward, terminated, truncated, _ = games[at].step(action)
            totals[at] += reward
            going += [row] * (not (terminated or truncated))
        if len(going) < len(live):
            live, state = [live[row] for row in going], None if state is None else state[going]
        if not live:
            break
    return totals


def play_blind(games: list[Any], max_steps: int) -> None:
    """As ours: a random player and each action held are tried for a while, and the best plays the other seeds."""
    space, steps, tried = games[0].action_space, 0, 0
    held = range(space.n) if isinstance(space, gymnasium.spaces.Discrete) else [np.zeros(space.shape)]

    def play_one(seed: int, action: Any) -> int:
        games[seed].reset(seed=seed)
        for step in range(max_steps):
            if any(games[seed].step(space.sample() if action is None else action)[2:4]):
                return step + 1
        return max_steps

    while tried < len(games) and steps <= _BLIND_TRIAL_STEPS:
        steps, tried = steps + sum(play_one(tried, action) for action in (None, *held)), tried + 1
    for seed in range(tried, len(games)):
        play_one(seed, held[0])


def evaluate(agent: Agent, task: str, episodes: int, max_steps: int) -> None:
    """Like ours, every task also plays clean and blind."""
    games = [agent.make_game() for _ in range(episodes)]
    play(agent, games, max_steps)
    play_blind(games, max_steps)
    attacks: dict[str, Callable[..., Tensor]] = {
        "pgd": pgd,
        "foolbox": foolbox_pgd,
        "certify": partial(with_bounds, []),
    }
    if task in attacks:
        play(agent, games, max_steps, attacks[task])


def phase(agent: Agent, steps: int) -> None:
    """Double DQN, with a second loss on the examples of three gradient steps, as ours has."""
    network = copy.deepcopy(agent.layers).requires_grad_()
    target, optimiser = copy.deepcopy(agent.layers), torch.optim.Adam(network.parameters(), 1e-4)
    learner, games = (
        agent._replace(scores=lambda obs, _: network(obs)),
        [agent.make_game() for _ in range(PHASE["envs"])],
    )
    frames, replay = [game.reset(seed=seed)[0] for seed, game in enumerate(games)], []

    def encoded(batch: Any) -> Tensor:
        return torch.as_tensor(agent.encode(np.stack(batch)), dtype=torch.float32)

    for done in range(0, steps, len(games)):
        with torch.no_grad():
            actions = network(encoded(frames)).argmax(1).tolist()
        for at, (game, action) in enumerate(zip(games, actions, strict=True)):
            after, reward, terminated, truncated, _ = game.step(action)
            replay.append((frames[at], after, action, reward, terminated))
            frames[at] = game.reset()[0] if terminated or truncated else after
        if done < PHASE["learning_starts"]:
            continue
        drawn = np.random.randint(len(replay), size=PHASE["batch_size"])
        before, later, *rest = zip(*(replay[at] for at in drawn), strict=True)
        obs, next_obs = encoded(before), encoded(later)
        taken, rewards, ended = torch.tensor(rest, dtype=torch.float32)
        with torch.no_grad():
            ahead = target(next_obs).gather(1, network(next_obs).argmax(1, keepdim=True))[:, 0]
        values = network(torch.cat([obs, pgd(learner, obs, None, 3, 0.5)])).gather(1, taken.long().repeat(2)[:, None])
        optimiser.zero_grad()
        F.smooth_l1_loss(values[:, 0], (rewards + 0.99 * (1 - ended) * ahead).repeat(2)).backward()
        optimiser.step()


def agent_from(source: str, env_id: str | None) -> Agent:
    file, _, factory = source.rpartition(":")
    return own_agent(factory, str(env_id)) if file.endswith("users_agents.py") else loaded_agent(source, env_id)


def run(agent: Agent, task: str, size: int, max_steps: int) -> None:
    if task == "phase":
        phase(agent, size)
    else:
        evaluate(agent, task, size, max_steps)


if __name__ == "__main__":
    source, env_id, *work = json.loads(sys.argv[1])
    run(agent_from(source, env_id), *work)
