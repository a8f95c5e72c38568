"""A default may change. A recipe that made a bundled model must still give that model's settings."""

import re
import shlex

import pytest

from robustbench_rl.cli.flags import Parser
from robustbench_rl.cli.training import configure_train
from robustbench_rl.curriculum.loop import Phase
from robustbench_rl.curriculum.request import make_plan
from robustbench_rl.specs.cards import read_card, zoo_cards
from robustbench_rl.specs.curriculum import bundled_recipes
from robustbench_rl.training.request import checked_run

HISTORIES = {name: read_card(path).history for name, path in zoo_cards().items()}
MADE_BY = {
    name: found[1]
    for name, history in HISTORIES.items()
    if history and (found := re.match(r"robustbench-rl curriculum ([a-z]\S*)", history[-1].command))
}


def test_the_curriculums_agents_name_bundled_recipes():
    assert {"pong-dqn-radial-at", "roadrunner-dqn-bcl"} <= MADE_BY.keys()
    assert set(MADE_BY.values()) <= bundled_recipes().keys()


@pytest.mark.parametrize("model", MADE_BY)
def test_a_recipe_gives_the_settings_on_its_models_card(model):
    plan, history = make_plan({"recipe": MADE_BY[model]}), HISTORIES[model]
    for entry in (each for each in history if each.command == history[-1].command):
        made = entry.settings
        today = plan.settings(Phase(1, made["robust"], made["eps_start"], made["eps"], ""), 1).plain()
        assert {key: today.get(key) for key in made} | {"seed": made["seed"]} == made


@pytest.mark.parametrize("model", ["roadrunner-dqn", "bankheist-dqn", "pong-muzero"])
def test_a_cards_command_gives_its_settings(model):
    [entry] = HISTORIES[model]
    configure_train(parser := Parser("train", ""))
    arguments = parser.parse(shlex.split(entry.command)[2:])
    arguments.pop("dry_run", None)
    today = checked_run(arguments, dry_run=True)[0].settings.plain()
    assert {key: today.get(key) for key in entry.settings} == entry.settings
