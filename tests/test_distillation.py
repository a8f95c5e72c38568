import numpy as np
import pytest
import torch
from support import box, flip_rate, frames_of, perturb, runner_for, settings_for

import robustbench_rl as rb
from robustbench_rl.bounds.interval import score_bounds
from robustbench_rl.networks.layers import Gate
from robustbench_rl.training.algorithms.distillation.buffer import DistillationBuffer
from robustbench_rl.training.algorithms.distillation.students import keep_background_silent, student_of


def first_pixel(frames):
    return frames[:, :1].astype(np.float32)


def test_each_frame_is_kept_once_and_the_stalest_goes():
    buffer = DistillationBuffer(3, np.zeros((1, 1), np.uint8), actions=1)
    for batch in ([[1], [2], [2]], [[3]], [[4], [1]]):
        slots = buffer.visit(np.uint8(batch), first_pixel)
        assert buffer.scores[slots].tolist() == batch
    assert set(buffer.obs[buffer.choose(100, np.random.default_rng(0)), 0]) == {1, 3, 4}


def test_frames_that_can_look_alike_share_their_scores():
    def within_five(frames):
        return np.float32(frames) - 5, np.float32(frames) + 5

    buffer = DistillationBuffer(9, np.zeros((1, 2), np.uint8), 1, within_five)
    buffer.visit(np.uint8([[10, 50], [30, 50], [30, 50]]), first_pixel)
    slots = buffer.visit(np.uint8([[5, 41], [11, 70]]), first_pixel)  # near the first; near it in one pixel only
    assert buffer.scores[slots, 0].tolist() == [10, 11]
    buffer.visit(
        np.uint8([[20, 50]]), first_pixel
    )  # a bridge between the first two, of which the second is more visited
    assert buffer.scores[:5, 0].tolist() == [30, 30, 30, 11, 30]


def test_only_a_frame_that_nothing_depends_on_gets_another_action():
    def within_five(frames):
        return np.float32(frames) - 5, np.float32(frames) + 5

    buffer = DistillationBuffer(9, np.zeros((1, 1), np.uint8), 2, within_five)
    slots = buffer.visit(np.uint8([[10], [12], [50], [90]]), lambda frames: np.float32([[1, 0]] * len(frames)))
    buffer.settle([slots[2]])
    buffer.reconsider(slots, np.random.default_rng(0))
    assert buffer.scores[slots].argmax(1).tolist() == [0, 0, 0, 1]


def test_a_gate_marks_what_stands_out_from_the_background():
    gate = Gate((5,))
    gate.background.fill_(0.5)
    gate.width.fill_(0.1)
    torch.testing.assert_close(gate(torch.tensor([0.0, 0.41, 0.59, 0.62, 0.9])), torch.tensor([-1, 0, 0, 0.5, 1]))


def test_a_gate_does_not_blind_gradient_attacks():
    model = rb.load_model("pong-dqn-certified")
    obs = frames_of(model, 16, every=5)
    runner = runner_for(model.policy, obs)
    assert flip_rate(runner, obs, perturb("pgd", runner, obs, 35)) > 0.9


def student_for(name, **chosen):
    parent = rb.load_model(name)
    settings = settings_for(parent.agent, parent.env, parent, {"robust": "distill", "eps": 20} | chosen)
    return student_of(parent.policy.module, parent.env, settings), parent


def test_a_student_is_new_unless_the_parent_is_one():
    student, parent = student_for("pong-dqn-certified", student="gated")
    assert student is parent.policy.module
    assert student.trunk[0].width.item() == pytest.approx(20 / 255)
    student, parent = student_for("catch-ppo", student="mlp")
    assert (student.architecture.convs, student.architecture.head) == ((), "actor-critic")


def test_noise_on_the_background_stays_silent_as_eps_and_the_weights_move():
    student, _ = student_for("catch-dqn", student="tiny", eps_start=2)
    centre, conv = student.trunk[:2]
    eps = 2 / 255
    optimiser = torch.optim.SGD([conv.weight], lr=0.1)
    keep_background_silent(student, optimiser, lambda: eps)
    for eps in (2 / 255, 9 / 255, 20 / 255):
        conv.weight.grad, conv.bias.grad = torch.randn_like(conv.weight), torch.randn_like(conv.bias)
        optimiser.step()
        loudest = score_bounds([centre, conv], box((-centre.shift / centre.scale)[None], eps)).upper
        torch.testing.assert_close(loudest, torch.zeros_like(loudest), atol=1e-5, rtol=0)


@pytest.mark.parametrize("student", ["gated", "tiny"])
def test_a_new_student_is_certified_on_catch(cli, student):
    flags = "--steps 3000 --learning-starts 200 --train-every 8 --lr 3e-3 --margin-scale 1 --ramp-start 0.2"
    flags += " --no-final-attack"
    cli(f"train --from catch-dqn --robust distill --student {student} --merge-frames --eps 25 {flags} --out run")
    table = rb.certify("run", figure="absolute-worst-case", eps=25, episodes=50, workers=1)
    assert table["mean"].iloc[-1] >= 0.7
