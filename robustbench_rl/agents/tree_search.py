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
    for simulation in range(1, simulations + 1):
        path = trees.descend()
        parent, action = np.divmod(path.last_edge, trees.actions)
        trees.grow(trees.roots + simulation, path, step(trees.state[parent], action))
    visits, q = trees.visits[trees.roots], trees.q[trees.roots]
    return Found(visits, q, (visits * q).sum(1) / simulations)


class _Path(NamedTuple):
    trees: list[Ints]  # at each depth, those that went so far
    edges: list[Ints]  # and the edge that each took there
    last_edge: Ints  # [B]


class _Trees:
    """Each tree's nodes lie together, in the order of the simulations that added them.

    Statistics are kept on the edges, [B * nodes, A], and an edge's number is its place in the flattened array.
    NumPy's calls cost more than their arithmetic here, so as few as possible are made at each depth.
    """

    def __init__(self, root: Nodes, nodes: int, gamma: float) -> None:
        count, self.actions = root.prior.shape
        self.all, self.roots, self.gamma = np.arange(count), nodes * np.arange(count), gamma
        self.state = np.zeros((count * nodes, *root.state.shape[1:]), root.state.dtype)
        self.prior, self.bonus, self.visits, self.q, self.reward = np.zeros((5, count * nodes, self.actions))
        self.child = np.zeros((count * nodes, self.actions), np.int64)  # 0 until expanded
        self.low, self.high = root.value.astype(np.float64), root.value.astype(np.float64)  # of the values seen
        self.state[self.roots], self.prior[self.roots] = root.state, root.prior
        self._update_bonus(self.roots)

    def descend(self) -> _Path:
        path, tree, node = _Path([], [], np.zeros_like(self.all)), self.all, self.roots
        low, span = self.low[:, None], np.maximum(self.high - self.low, 1e-8)[:, None]
        while len(tree):
            worth = (self.q.take(node, 0) - low.take(tree, 0)) / span.take(tree, 0)
            score = (self.visits.take(node, 0) > 0) * worth + self.bonus.take(node, 0)
            path.last_edge[tree] = edge = node * self.actions + score.argmax(1)
            path.trees.append(tree)
            path.edges.append(edge)
            child = self.child.take(edge)
            (going_on,) = child.nonzero()
            tree, node = tree[going_on], child[going_on]
        return path

    def grow(self, node: Ints, path: _Path, new: Nodes) -> None:
        self.child.put(path.last_edge, node)
        self.reward.put(path.last_edge, new.reward)
        self.state[node], self.prior[node] = new.state, new.prior
        ahead, earned = new.value.astype(np.float64), list[Floats]()
        for tree, edge in zip(reversed(path.trees), reversed(path.edges), strict=True):
            ahead[tree] = returned = self.reward.take(edge) + self.gamma * ahead[tree]
            earned.insert(0, returned)
        tree, edge = np.concatenate(path.trees), np.concatenate(path.edges)
        visits, before = self.visits.take(edge) + 1, self.q.take(edge)
        q = before + (np.concatenate(earned) - before) / visits
        self.visits.put(edge, visits)
        self.q.put(edge, q)
        np.minimum.at(self.low, tree, q)
        np.maximum.at(self.high, tree, q)
        self._update_bonus(np.concatenate([node, edge // self.actions]))

    def _update_bonus(self, node: Ints) -> None:
        """The pUCT term for exploring, which changes only with a node's visits."""
        visits = self.visits.take(node, 0)
        total = visits.sum(1, keepdims=True) + 1
        weight = C1 + np.log((total + C2 + 1) / C2)
        self.bonus[node] = self.prior.take(node, 0) * np.sqrt(total) * weight / (1 + visits)
