"""Another agent, whose games a learner begins from."""

from robustbench_rl.agents.policy import acts_greedily
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.schema import differences
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model


def load_demonstrator(source: str, env: EnvSpec) -> Model:
    """It plays on the learner's own observations, so it must see the game as the learner does."""
    model = load(source, LoadOptions(env=env.id))
    if not (model.policy.stateless and acts_greedily(model.policy)):
        raise UnsupportedError(f"{model.name} has a memory or a search, so it cannot demonstrate. Use DQN or PPO.")
    if changes := differences(describe(model.env).spec.plain(), describe(env).spec.plain()):
        raise UsageError(
            f"The demonstrator {model.name} sees the game otherwise than this run does ({'; '.join(changes)}). "
            "Give the run the same --preprocessing and --frames."
        )
    return model
