from dataclasses import dataclass

from robustbench_rl.attacks.episode import EpisodeAttack


@dataclass
class Director(EpisodeAttack):
    def advance(self, trajectories, simulator): ...
