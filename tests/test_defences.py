"""The field's defences, each beside its formula. On a linear network the corners of the box give every extreme."""

from itertools import product

import pytest
import torch
from torch import nn

import robustbench_rl as rb
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.spaces.box import Box
from robustbench_rl.spaces.discrete import Discrete
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.defences.base import PlayedStep
from robustbench_rl.training.hardening.terms import CleanPass, Hardening

ROWS, INPUTS, ACTIONS, EPS = 16, 3, 3, 0.2
SIGNS = torch.tensor(list(product((-1.0, 1.0), repeat=INPUTS)))
EVERY = torch.arange(ROWS)
BOX = Box((-9.0,) * ACTIONS, (9.0,) * ACTIONS)


class Phase:
    def __init__(self, robust, space=Discrete(ACTIONS), **settings):  # noqa: B008
        torch.manual_seed(0)
        self.network = Network(Architecture(obs_shape=(INPUTS,), actions=ACTIONS, head="plain"))
        nn.init.normal_(self.network.head[0].weight, std=2)
        self.network.log_std = nn.Parameter(torch.tensor([-0.5, 0.0, 0.5]))
        self.obs, self.next_obs = 0.25 + torch.rand(2, ROWS, INPUTS) / 2
        self.reward, self.td_target, self.advantage = torch.randn(3, ROWS)
        self.action = torch.randint(ACTIONS, (ROWS,)) if space.choices else torch.randn(ROWS, ACTIONS)
        self.space, self.scores = space, self.network(self.obs)
        chosen = Settings(robust=robust, eps=1, inner_attack="pgd", inner_steps=20, bounds="margin", **settings)
        self.hardening = Hardening(self.network, Linf(), space, chosen, None, torch.Generator().manual_seed(0))
        self.defence = self.hardening.defence

    def corners(self, obs=None):
        """[corners, B, A]"""
        return torch.stack([self.network((self.obs if obs is None else obs) + EPS * signs) for signs in SIGNS])

    def batch(self):
        outcome = self.reward, torch.full((ROWS,), 0.9), self.next_obs
        clean = CleanPass(self.obs, None, self.scores, self.action, None, None, lambda: outcome)
        batch = self.hardening._minibatch(clean, EPS, lambda batch: (batch.scores.detach(), batch.action))
        batch.std = None if self.space.choices else self.network.log_std.detach().exp()
        return batch

    def q_loss(self):
        batch = self.batch()
        batch.td_target = self.td_target
        return self.defence.q_loss(batch)

    def surrogate(self, scores):
        """One that is linear in the scores, so that its extremes lie at corners too."""
        return self.advantage * (scores[..., 0] - scores[..., 1])

    def policy_loss(self):
        batch = self.batch()
        batch.surrogate = self.surrogate
        return self.defence.policy_loss(batch) if self.space.choices else self.defence.gaussian_loss(batch)


def assert_same_loss(phase, ours, formula):
    weights = phase.network.head[0].weight
    torch.testing.assert_close(ours, formula)
    gradients = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in (ours, formula)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_sa_dqn_is_a_hinge_on_the_worst_lead_of_a_rival():
    phase = Phase("sa")
    best = phase.scores.argmax(1)
    leads = (phase.corners() - phase.corners()[:, EVERY, best, None]).amax(0)
    rivals = torch.stack([leads[row, torch.arange(ACTIONS) != best[row]].max() for row in EVERY])
    assert_same_loss(phase, phase.q_loss(), rivals.clamp(min=-1).mean())


def test_sa_ppo_bounds_the_divergence_of_the_attacked_policy():
    phase = Phase("sa")
    p, corners = phase.scores.softmax(1), phase.corners()
    most_gaps = (corners[..., :, None] - corners[..., None, :]).amax(0)
    least_q = 1 / most_gaps.exp().sum(1)
    assert_same_loss(phase, loss := phase.policy_loss(), (p * (p / least_q).log()).sum(1).mean())
    assert loss >= (p * (p / corners.softmax(2)).log()).sum(2).amax(0).mean() > 0


def test_sa_ppo_in_a_box_bounds_the_shift_of_the_mean_in_deviations():
    phase = Phase("sa", BOX)
    shifts = (phase.corners() - phase.scores).abs().amax(0)
    assert_same_loss(phase, phase.policy_loss(), (shifts**2 / phase.network.log_std.exp() ** 2).sum(1).mean())


def test_car_dqn_is_a_soft_maximum_of_the_worst_td_errors():
    phase = Phase("car", car_temperature=0.5)
    worst = (phase.corners()[:, EVERY, phase.action] - phase.td_target).abs().amax(0)
    errors = torch.minimum(worst**2, worst)
    assert_same_loss(phase, phase.q_loss(), (torch.softmax(errors.detach() / 0.5, 0) * errors).sum())


@pytest.mark.parametrize("space", [Discrete(ACTIONS), BOX], ids=["discrete", "box"])
def test_car_ppo_is_a_soft_maximum_of_the_worst_surrogates(space):
    phase = Phase("car", space, car_temperature=2)
    worst = (-phase.surrogate(phase.corners())).amax(0)
    assert_same_loss(phase, phase.policy_loss(), (torch.softmax(worst.detach() / 2, 0) * worst).sum())


@pytest.mark.parametrize(
    ("loss", "space"), [("q_loss", Discrete(ACTIONS)), ("policy_loss", Discrete(ACTIONS)), ("policy_loss", BOX)]
)
def test_mtl_ibp_mixes_the_interval_loss_and_the_adversarial_one(loss, space):
    mixed, interval, adversarial = (
        getattr(phase, loss)().item()
        for phase in (Phase("mtl-ibp", space, ibp_weight=0.3), Phase("radial", space), Phase("at", space))
    )
    assert interval != pytest.approx(adversarial, rel=0.01)
    assert mixed == pytest.approx(0.3 * interval + 0.7 * adversarial, rel=1e-5)


def test_wocars_critic_backs_up_the_worst_action_that_an_attack_can_cause():
    phase = Phase("wocar")
    nn.init.normal_(phase.defence.critic["target"].head[0].weight)
    corners = phase.corners(phase.next_obs)
    can_overtake = (corners[..., :, None] >= corners[..., None, :]).any(0)
    values = phase.defence.critic["target"](phase.next_obs).masked_fill(~can_overtake.all(2), torch.inf)
    assert 0 < values.isinf().sum() < ROWS * (ACTIONS - 1)
    torch.testing.assert_close(phase.defence.critic_target(phase.batch()), phase.reward + 0.9 * values.amin(1))


def test_in_a_box_it_backs_up_the_worst_action_within_the_bounds():
    phase = Phase("wocar", BOX)
    phase.defence.critic["target"] = critic = nn.Linear(INPUTS + ACTIONS, 1)
    corners = phase.corners(phase.next_obs)
    worst = torch.where(critic.weight[0, INPUTS:] > 0, corners.amin(0), corners.amax(0))
    value = critic(torch.cat([phase.next_obs, worst], 1)).squeeze(1)
    torch.testing.assert_close(phase.defence.critic_target(phase.batch()), phase.reward + 0.9 * value)


def test_wocar_fits_its_critic_and_adds_its_value_to_the_advantage():
    phase = Phase("wocar", worst_weight=0.8)

    def values():
        return phase.defence.critic["online"](phase.obs)[EVERY, phase.action].detach()

    target, before = phase.defence.critic_target(phase.batch()), values()
    torch.testing.assert_close(phase.policy_loss(), Phase("sa").policy_loss())
    assert nn.functional.smooth_l1_loss(values(), target) < nn.functional.smooth_l1_loss(before, target)
    standard = (values() - values().mean()) / values().std()
    halfway = phase.defence._advantage(phase.obs, phase.action, phase.advantage, 0.5)
    torch.testing.assert_close(halfway, phase.advantage + 0.4 * standard, rtol=0.04, atol=0.04)


def test_atlas_adversary_learns_the_perturbation_that_lowers_the_reward():
    phase = Phase("atla", adversary="ppo", envs=ROWS, kappa=1)
    weights, over = torch.tensor([1.0, -1.0, 1.0]), torch.ones(ROWS, dtype=torch.bool)
    victim = type("Victim", (), {"_threat": Linf()})
    for _ in range(64 * 25):
        shown = phase.defence.attack.perturb(victim, phase.obs, torch.tensor(EPS), None)
        torch.testing.assert_close(shown, phase.obs + EPS * phase.defence._output.clamp(-1, 1))
        step = PlayedStep(phase.obs, shown, phase.action, (shown - phase.obs) @ weights, phase.obs, over, over)
        phase.defence.after_step(step)
    assert (phase.defence.rival.actor(phase.obs) * weights < -0.5).all()


@pytest.mark.parametrize("robust", ["sa", "car", "wocar", "atla", "mtl-ibp"])
@pytest.mark.parametrize("parent", ["catch-dqn", "catch-ppo", "hopper-ppo-bcl"])
def test_a_phase_trains_and_goes_on_from_its_checkpoint(parent, robust):
    brief = {"robust": robust, "envs": 4, "max_steps": 11, "final_attack": False, "guard": False, "guard_episodes": 2}
    brief |= {"eps": 0.05 if "hopper" in parent else 5} | ({"learning_starts": 32} if "dqn" in parent else {})
    first, longer = (rb.train(parent, steps=steps, out="run", **brief) for steps in (256, 512))
    assert len({rb.load_model(parent).sha256, first.sha256, longer.sha256}) == 3
    assert longer.history[-1].settings["robust"] == robust


def test_a_curriculum_takes_them_in_any_variant(cli):
    line = "curriculum --from catch-ppo --variant bcl-mos --robust sa --eps 10 --phase-steps 400 --k 1 --workers 1"
    cli(f"{line} --no-final-attack --out run")
    assert rb.load_model("run/phase-01").history[-1].settings["robust"] == "sa"
