"""MuZero's Monte Carlo tree search, for a batch of trees at once. It sees a model only through one step function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.int64]

C1, C2 = 1.25, 19652.0


class Nodes(NamedTuple):
    """What a model says of one node in each tree."""

    state: Floats  # [B, ...]
    prior: Floats  # [B, A]
    value: Floats  # [B]
    reward: Floats  # [B], for the step that led here


class Found(NamedTuple):
    visits: Floats  # [B, A], at the root
    q: Floats  # [B, A]; 0 for an action never tried
    value: Floats  # [B]

    def best(self) -> Ints:
        """The most visited action; of equals, the one worth most."""
        return np.where(self.visits == self.visits.max(1, keepdims=True), self.q, -np.inf).argmax(1)


def search(root: Nodes, step: Callable[[Floats, Ints], Nodes], simulations: int, gamma: float) -> Found:
    """`step(state, action)` expands one node in each tree. No tree affects another."""
    trees = _Trees(root, simulations + 1, gamma)
    for node in range(1, simulations + 1):
        path, parent, action = trees.descend()
        trees.grow(node, path, parent, action, step(trees.state[trees.all, parent], action))
    visits, q = trees.visits[:, 0], trees.q[:, 0]
    return Found(visits, q, (visits * q).sum(1) / simulations)


class _Trees:
    """Node k of each tree is the one that simulation k added. Statistics are kept on the edges, [B, nodes, A]."""

    def __init__(self, root: Nodes, nodes: int, gamma: float) -> None:
        count, actions = root.prior.shape
        self.all, self.gamma = np.arange(count), gamma
        self.state = np.zeros((count, nodes, *root.state.shape[1:]), root.state.dtype)
        self.prior, self.visits, self.q, self.reward = np.zeros((4, count, nodes, actions))
        self.child = np.zeros((count, nodes, actions), np.int64)  # 0 until expanded
        self.low, self.high = root.value.astype(np.float64), root.value.astype(np.float64)  # of the values seen
        self.state[:, 0], self.prior[:, 0] = root.state, root.prior

    def descend(self) -> tuple[list[tuple[Ints, Ints, Ints]], Ints, Ints]:
        """The edges passed at each depth as (tree, node, action), and each tree's last node and action."""
        path, tree = [], self.all
        node, action = np.zeros((2, len(tree)), np.int64)
        span = np.maximum(self.high - self.low, 1e-8)
        while len(tree):
            at = node[tree]
            visits = self.visits[tree, at]
            total = visits.sum(1, keepdims=True) + 1
            bonus = self.prior[tree, at] * np.sqrt(total) * (C1 + np.log((total + C2 + 1) / C2)) / (1 + visits)
            worth = (visits > 0) * (self.q[tree, at] - self.low[tree, None]) / span[tree, None]
            action[tree] = chosen = (worth + bonus).argmax(1)
            path.append((tree, at, chosen))
            child = self.child[tree, at, chosen]
            tree = tree[child > 0]
            node[tree] = child[child > 0]
        return path, node, action

    def grow(self, node: int, path: list[tuple[Ints, Ints, Ints]], parent: Ints, action: Ints, new: Nodes) -> None:
        self.child[self.all, parent, action], self.reward[self.all, parent, action] = node, new.reward
        self.state[:, node], self.prior[:, node] = new.state, new.prior
        ahead = new.value.astype(np.float64)
        for edge in reversed(path):
            tree = edge[0]
            ahead[tree] = earned = self.reward[edge] + self.gamma * ahead[tree]
            self.visits[edge] = visits = self.visits[edge] + 1
            self.q[edge] = q = self.q[edge] + (earned - self.q[edge]) / visits
            self.low[tree], self.high[tree] = np.minimum(self.low[tree], q), np.maximum(self.high[tree], q)
