"""A policy with few inputs keeps its batches, and its gradients."""

import copy

import pytest
import torch
from torch import nn

import robustbench_rl as rb
from robustbench_rl.agents.runner import Runner
from robustbench_rl.spaces.discrete import Discrete


@pytest.mark.parametrize("inputs", [6, 11])
def test_a_policy_with_few_inputs_is_searched_in_batches(inputs):
    class Viewing(rb.Policy):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(inputs, 64), nn.Linear(64, 3)

        def scores(self, obs, state):
            return self.last(self.first(obs).tanh()) + self.first.weight.view(-1)[0]

    policy, obs = Viewing(), torch.rand(8, inputs, requires_grad=True)
    by_columns, weight = copy.deepcopy(policy), policy.first.weight.detach().T.contiguous().T
    by_columns.first.forward = lambda obs: nn.functional.linear(obs, weight, by_columns.first.bias.detach())
    runner, best = (Runner("a", each, (inputs,), Discrete(3), torch.device("cpu")) for each in (policy, by_columns))
    assert max(runner._search_sizes.sizes) == max(best._search_sizes.sizes)  # 1 for `runner`, if stored by rows
    found, expected = runner.search_scores(obs, None), policy.scores(obs, None)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(scores.sum(), obs) for scores in (found, expected)))
