"""Models that act in another way than their default."""

from collections.abc import Sequence
from dataclasses import replace

from robustbench_rl.agents.inputs import behind, taken_apart
from robustbench_rl.agents.kinds import KINDS, card_network, policy_of
from robustbench_rl.agents.options import ActOptions
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.model import Model


def with_acting(models: Sequence[Model], options: ActOptions) -> list[Model]:
    """Each option goes to the models that have it, and becomes part of their names: `catch-muzero:search=direct`."""
    if options.simulations and options.search != "mcts":
        raise UsageError(f"--search {options.search} runs no simulations. Leave out --simulations.")
    changed, unused = options.model_dump(exclude_defaults=True), set(options.model_fields_set)
    result = []
    for model in models:
        layers, policy = taken_apart(model.policy)
        if network := card_network(policy):
            offered = KINDS[network.architecture.head].options
            unused -= set(offered)
            if marks := [f"{key}={changed[key]}" for key in offered if key in changed]:
                model = replace(
                    model, name=":".join([model.name, *marks]), policy=behind(layers, policy_of(network, options))
                )
        result.append(model)
    if unused:
        help_text = ActOptions.model_fields[min(unused)].description or ""
        raise UsageError(f"--{min(unused)} is for {help_text.split(':')[0]}, and no model here is one. Leave it out.")
    return result
