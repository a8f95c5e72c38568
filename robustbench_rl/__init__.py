"""How robust is a deep RL agent? The names in `__all__` are the public API; submodules are not."""

from pkgutil import resolve_name as _resolve_name
from typing import TYPE_CHECKING, Any

from robustbench_rl.errors import RunError, UsageError

if TYPE_CHECKING:
    from robustbench_rl.agents.draws import Draws
    from robustbench_rl.agents.policy import Policy
    from robustbench_rl.api import certify, evaluate, load_model
    from robustbench_rl.attacks.base import Attack
    from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
    from robustbench_rl.attacks.victim import Victim
    from robustbench_rl.envs.gym_ids import PushBlockEnv, register_games
    from robustbench_rl.results_api import compare, merge_results
    from robustbench_rl.study.conduct import run_study
    from robustbench_rl.threats.base import Norm, Threat
    from robustbench_rl.training.algorithms.intrinsic import IntrinsicReward
    from robustbench_rl.training.defences.base import Defence, Minibatch
    from robustbench_rl.training_api import run_curriculum, train
    from robustbench_rl.zoo.model import Model

__all__ = [
    "Attack",
    "Defence",
    "Draws",
    "EpisodeAttack",
    "IntrinsicReward",
    "Minibatch",
    "Model",
    "Norm",
    "Policy",
    "PushBlockEnv",
    "RunError",
    "Simulator",
    "Threat",
    "Trajectory",
    "UsageError",
    "Victim",
    "certify",
    "compare",
    "evaluate",
    "load_model",
    "merge_results",
    "register_games",
    "run_curriculum",
    "run_study",
    "train",
]

# Imported on first use, so that --help does not wait for torch.
_HOMES = {
    "Attack": "attacks.base",
    "Defence": "training.defences.base",
    "Draws": "agents.draws",
    "EpisodeAttack": "attacks.episode",
    "IntrinsicReward": "training.algorithms.intrinsic",
    "Minibatch": "training.defences.base",
    "Model": "zoo.model",
    "Norm": "threats.base",
    "Policy": "agents.policy",
    "PushBlockEnv": "envs.gym_ids",
    "Simulator": "attacks.episode",
    "Threat": "threats.base",
    "Trajectory": "attacks.episode",
    "Victim": "attacks.victim",
    "certify": "api",
    "compare": "results_api",
    "evaluate": "api",
    "load_model": "api",
    "merge_results": "results_api",
    "register_games": "envs.gym_ids",
    "run_curriculum": "training_api",
    "run_study": "study.conduct",
    "train": "training_api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
