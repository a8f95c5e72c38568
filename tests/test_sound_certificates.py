"""No point of a box lies outside its bounds, and what goes wrong anyway certifies nothing."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import episodes
from torch import nn

import robustbench_rl as rb
from robustbench_rl.bounds import interval, lirpa, traced
from robustbench_rl.bounds.backends import interval_bounds
from robustbench_rl.bounds.interval import Interval
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.layers import Centre, Gate, MeanOverQuantiles, Quantiles, Rearrange, Residual
from robustbench_rl.networks.space_to_depth import Conv
from robustbench_rl.results.summary import summarise

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (2, 4, 4)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.function(x, self.weight)


def flat(*layers):
    return nn.Sequential(nn.Flatten(), *layers, nn.Unflatten(1, SHAPE))


def halved(pool):
    return nn.Sequential(pool, flat(nn.Linear(8, 32)))


# Each keeps the shape of its input.
LAYERS = [
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Identity, nn.Dropout, nn.Dropout2d, nn.ReLU6, nn.LeakyReLU, nn.ELU),
    *(nn.Hardtanh, nn.Softplus, nn.SELU),
    lambda: nn.Conv2d(2, 2, 3, padding=1),
    lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect", groups=2),
    lambda: Conv(2, 2, 3, padding=1),
    lambda: flat(nn.Linear(32, 32), nn.BatchNorm1d(32)),
    lambda: nn.BatchNorm2d(2),
    lambda: Centre(SHAPE),
    lambda: Gate(SHAPE),
    lambda: Rearrange(SHAPE, channels_last=True),
    lambda: flat(Quantiles(32), MeanOverQuantiles()),
    lambda: Residual(nn.Conv2d(2, 2, 1), nn.Tanh()),
    lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.ZeroPad2d(1)),
    lambda: halved(nn.MaxPool2d(2)),
    lambda: halved(nn.AvgPool2d(2)),
    lambda: halved(nn.AdaptiveAvgPool2d(2)),
    lambda: halved(nn.AdaptiveMaxPool2d(2)),
]
FUNCTIONS = [
    lambda x, w: F.relu(x) - torch.tanh(x) + x.sigmoid() * w,
    lambda x, w: torch.sub(torch.relu(x), F.sigmoid(x)).add(F.tanh(x).mul(x.relu())) / -3,
    lambda x, w: x * x.tanh() * torch.sigmoid(x) - x * x,
    lambda x, w: torch.div(torch.mul(torch.add(x, w), w), 2).div(w.exp()).sub(w),
    lambda x, w: F.leaky_relu(x, 0.3) - F.elu(-x) + torch.neg(x).neg(),
    lambda x, w: torch.log(1 + torch.exp(x.clamp(-3, 3))) - (torch.clamp(x, min=0.1).log() / 4).exp(),
    lambda x, w: x - x.mean((2, 3), keepdim=True) - torch.sum(x, 1, keepdim=True),
    lambda x, w: x - torch.mean(x, 3, keepdim=True).expand_as(x) + x.sum(2).unsqueeze(2).expand(-1, -1, 4, -1),
    lambda x, w: x.amax(1, keepdim=True) - x.float().contiguous().clone(),
    lambda x, w: torch.cat([x[:, 1:], -x[:, :1]], 1).transpose(2, 3),
    lambda x, w: torch.reshape(torch.flatten(x.permute(0, 2, 3, 1), 1), x.shape).flatten(1).view(x.size(0), 2, 4, 4),
    lambda x, w: x.unsqueeze(1).squeeze(1).reshape(-1, 2, 4, x.dim()),
    lambda x, w: F.pad(F.max_pool2d(x, 2) - F.avg_pool2d(x, 2), (1, 1, 1, 1), value=0.5),
    lambda x, w: F.dropout(x, training=False) - F.adaptive_avg_pool2d(x, 1) * F.adaptive_max_pool2d(x, 1),
    # Only auto_LiRPA has rules for these.
    lambda x, w: x.abs() @ w,
    lambda x, w: x - x[:, 0].unsqueeze(1).abs(),
]
PARTS = [*LAYERS, *(lambda function=function: Calling(function) for function in FUNCTIONS)]


def random_network(parts):
    network = nn.Sequential(nn.Conv2d(2, 2, 1), *(part() for part in parts), nn.Flatten(), nn.Linear(32, 3)).eval()
    for name, value in network.state_dict().items():
        if value.is_floating_point():
            value.normal_(0, 0.7).abs_().add_(0.1) if name.endswith(("running_var", "width")) else value.normal_(0, 0.7)
    return network


def assert_sound(network, bounds):
    for radius in (0.01, 0.3, 2.0):
        centre = torch.randn(1, *SHAPE)
        with torch.no_grad():
            scores, gaps = bounds.scores(box := Interval.around(centre, radius)), bounds.gaps(box)
        points, mix = centre + radius * torch.randn(48, *SHAPE).clamp(-1, 1), torch.randn(48, 3)
        for step in (1, 0.5, 0.25, 0.1, 0.1, 0):
            found = network(points.requires_grad_())
            room = 1e-4 * (1 + found.abs().max())
            for ends, values in ((scores, found), (gaps, found[:, :, None] - found[:, None])):
                assert not ((values < ends.lower - room) | (values > ends.upper + room)).any(), network
            (gradient,) = torch.autograd.grad(found, points, mix)
            points = (points.detach() + step * radius * gradient.sign()).clamp(*box)


def test_the_parts_cover_every_rule():
    layers = {type(layer) for part in PARTS for layer in random_network([part]).modules()}
    assert set(interval._RULES) <= layers
    graphs = (traced._Tracer().trace(nn.Sequential(Calling(function))) for function in FUNCTIONS)
    assert set(traced._RULES) - {node.target for graph in graphs for node in graph.nodes} <= {F.tanh, F.sigmoid}


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_no_point_of_a_box_leaves_its_interval_bounds(seed):
    """Each part comes alone, and then between two others."""
    torch.manual_seed(seed)
    ours = np.random.default_rng(seed).choice(PARTS[:-2], 2)
    for parts in ([PARTS[seed]], [ours[0], PARTS[seed], ours[1]])[: 1 if seed >= len(PARTS) - 2 else 2]:
        network = random_network(parts)
        assert_sound(network, interval_bounds(network, torch.rand(2, *SHAPE)))


@pytest.mark.parametrize("method", ["IBP", "CROWN-IBP", "CROWN"])
def test_no_point_of_a_box_leaves_auto_lirpas_bounds(method):
    met = set()
    for seed, part in enumerate(PARTS):
        torch.manual_seed(seed)
        network = random_network([part])
        try:
            bounds = LirpaBounds(network, torch.rand(1, *SHAPE), method)
        except UnsupportedError:
            continue
        assert_sound(network, bounds)
        met |= {type(node).__name__.removeprefix("Bound") for node in bounds._by_batch_size[1]._modules.values()}
    if method == "IBP":
        assert met >= lirpa._SOUND


@pytest.mark.parametrize(
    "part",
    [
        nn.Softsign,
        lambda: nn.LeakyReLU(-1.0),
        lambda: nn.Softplus(threshold=1),
        lambda: nn.Softmax(1),
        lambda: Calling(lambda x, w: (x.abs() + 1) ** -1),
        lambda: Calling(lambda x, w: 1 / (x.abs() + 1)),
        lambda: Calling(lambda x, w: x @ x),
        lambda: Calling(lambda x, w: F.leaky_relu(x, -0.5)),
    ],
)
def test_operations_without_a_sound_rule_are_refused(part):
    with pytest.raises(UnsupportedError):
        interval_bounds(random_network([part]), torch.rand(2, *SHAPE))


class OneStep(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, actions=None):
        self.action_space = actions or gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0.5]), {}

    def step(self, action):
        return np.float32([0.5]), -float(np.sum(action)), True, False, {}


def with_weights(activation, weight, bias, outputs=2):
    network = nn.Sequential(nn.Linear(1, 1), activation, nn.Linear(1, outputs))
    values = {
        "0.weight": [[weight]],
        "0.bias": [bias],
        "2.weight": [[1.0], [0.0]][:outputs],
        "2.bias": [-0.5, 0.0][:outputs],
    }
    network.load_state_dict({name: torch.tensor(value) for name, value in values.items()}, strict=False)
    return network


def test_a_wrong_rule_is_caught_before_the_run(monkeypatch):
    monkeypatch.setitem(interval._RULES, nn.SiLU, interval._rising)  # which it is not
    network, settings = with_weights(nn.SiLU(), 40.0, -24.0), {"env": OneStep, "episodes": 1, "workers": 1}
    with pytest.raises(rb.UsageError, match="are wrong: at eps 25"):
        rb.certify(network, eps=25, figure="certification-rate", **settings)


@pytest.mark.parametrize("actions", [gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(-1, 1, (1,))])
def test_bounds_that_overflow_prove_nothing(actions):
    softplus = Calling(lambda x, w: torch.log(1 + torch.exp(x)))
    network = with_weights(softplus, 50.0, -25.0, outputs=1 + (not actions.shape))
    network.insert(1, nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False)))
    network[1][0].weight.data, network[1][1].weight.data = torch.tensor([[20.0], [20.0]]), torch.tensor([[1.0, -0.95]])
    rows = rb.certify(network, env=lambda: OneStep(actions), eps=[10, 100], figure="certification-rate", episodes=1)
    assert rows["certified_rate"].dropna().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("figure", "proof"),
    [("certification-rate", {"certified": 10}), ("absolute-worst-case:crown", {"certified": 0, "complete": True})],
)
def test_an_attack_that_contradicts_a_certificate_is_an_error(figure, proof):
    def table(eps):
        rows = episodes(("m", "pgd", eps, [1, -1]), ("m", figure, 10, [1, 1]))
        for column, value in proof.items():
            rows.loc[rows["attack"] == figure, column] = value
        return summarise(rows)

    assert len(table(11))
    with pytest.raises(rb.UsageError, match="A certificate is false"):
        table(10)


def test_a_folder_with_a_false_certificate_loses_its_tables(cli, monkeypatch):
    shared = "--model catch-dqn --eps 25 --episodes 2 --workers 1 --out both"
    with monkeypatch.context() as patch:
        patch.setattr("robustbench_rl.bounds.certifier.Certifier.possible", lambda _, ball, z: z == z.amax(1, True))
        cli(f"certify --figure certification-rate {shared}")
    assert "A certificate is false" in cli(f"evaluate --attack pgd {shared}", code=2).err
    assert sorted(path.name for path in Path("both").glob("*.*") if path.name != ".lock") == [
        "episodes.csv",
        "run.json",
    ]
