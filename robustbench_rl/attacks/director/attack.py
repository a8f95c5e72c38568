"""The director: two learners race, the one that does more harm goes on, and the best that was tried is kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.attacks.choosing import STEERABLE
from robustbench_rl.attacks.director.evolution import DirectorCMA
from robustbench_rl.attacks.director.ppo import DirectorPPO
from robustbench_rl.attacks.director.practice import Direct, Features, Layers, Practice, forward, listed, named, pushing
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory

# Shares of the budget. A stage ends with a trial: the first is evolution's, the second PPO's, the rest the winner's.
_SURVEY = 0.01
_STAGE_ENDS = (0.25, 0.5, 0.75, 1.0)
_TRIAL = 0.02
_TRIAL_GAMES = range(40_000, 40_012)  # the same for every trial
_STEPS_BETWEEN_SAVES = 10_000


@dataclass
class Director(EpisodeAttack):
    train_steps: int = 600_000
    steps: int | None = None  # by default as many as the kind of action needs
    deterministic = True
    cost = 3.0
    threats = STEERABLE
    _needs_every_step = True

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        if trajectories[0].memory is None:
            direct = _in_float64(simulator.learned)
            for trajectory in trajectories:
                trajectory.memory = direct
        return simulator.step(trajectories, pushing(trajectories[0].memory, self.steps))

    def train(self, simulator: Simulator) -> Iterator[Mapping[str, Tensor]]:
        learned, budget = dict(simulator.learned), self.train_steps
        practice = Practice(simulator, self.steps, *learned.get("played", torch.zeros(2, dtype=torch.int64)).tolist())
        if not learned:
            inputs, usual_reward = practice.survey(_SURVEY * budget)
            learned = named("features", Features.fit(inputs)) | {"usual_reward": torch.tensor(usual_reward)}
        features, actions = Features(*listed("features", learned)), len(simulator.effects)
        learners = (
            DirectorCMA(features, actions, learned, simulator.attack_seed),
            DirectorPPO(features, actions, float(learned["usual_reward"]), learned, simulator.attack_seed),
        )
        trials, best = listed("trials", learned), listed("best", learned)

        def state() -> dict[str, Tensor]:
            kept = {name: value for name, value in learned.items() if name.startswith(("features.", "usual_reward"))}
            progress = named("trials", trials) | {"played": torch.tensor([practice.steps, practice.games])}
            to_go_on = learners[0].state() | learners[1].state() if len(trials) < len(_STAGE_ENDS) else {}
            return kept | progress | named("best", best) | to_go_on

        saved_at = practice.steps
        for stage in range(len(trials), len(_STAGE_ENDS)):
            learner = learners[stage if stage < len(learners) else int(trials[1] <= trials[0])]
            while practice.steps < (end := (_STAGE_ENDS[stage] - _TRIAL) * budget):
                learner.learn(practice, end, practice.steps / budget)
                if practice.steps - saved_at >= _STEPS_BETWEEN_SAVES:
                    saved_at = practice.steps
                    yield state()
            trials.append(_trial(practice, features, learner.layers(), _TRIAL * budget))
            if trials[-1] == min(trials):
                best = list(learner.layers())
            yield state()


def _trial(practice: Practice, features: Features, layers: Layers, most_steps: float) -> Tensor:
    """The agent's mean return under this director, on the trial games."""
    until = practice.steps + most_steps
    return practice.returns(_TRIAL_GAMES, lambda inputs, _: forward(layers, features.of(inputs)), until).mean()


def _in_float64(learned: Mapping[str, Tensor]) -> Direct:
    """The best director that was trained. It computes in float64, so that no direction depends on its batch."""
    features = Features(*(each.double() for each in listed("features", learned)))
    layers = [each.double() for each in listed("best", learned)]
    return lambda inputs: forward(layers, features.of(inputs))
