"""The outer loop's decisions, with scripted scores."""

import pytest

from robustbench_rl.curriculum.loop import Curriculum
from robustbench_rl.specs.curriculum import Recipe, Thresholds, stages_of


class Script:
    """A model is (clean return, eps that it withstands); beyond that eps it scores 0. None diverges."""

    def __init__(self, models, width):
        self.models, self.width, self.trained = {"parent": (10, 0)} | models, width, []

    def train(self, phase, runs):
        names = [f"{phase.number}.{run}" for run in runs]
        self.trained += names
        return [name if self.models.get(name, (0, 0)) else None for name in names]

    def score(self, requests):
        described = [(*self.models.get(name, (0, 0)), eps) for name, eps in requests]
        return [clean if eps <= limit else 0 for clean, limit, eps in described]


def follow(variant, models, width=1, **settings):
    recipe = Recipe(variant=variant, **{"eps": 3, "increment": 1} | settings)
    curriculum = Curriculum(
        stages_of(recipe), Script(models, width), recipe.thresholds, recipe.start, recipe.max_failures
    )
    list(curriculum.run())
    return curriculum


def phases(curriculum):
    return [(o.phase.loss, o.phase.eps_before, o.phase.eps, o.phase.parent, o.met) for o in curriculum.outcomes]


def test_skipping_and_early_stop():
    result = follow("bcl-mos", {"parent": (10, 1), "1.1": (10, 4), "2.1": (10, 9)}, eps=6)
    assert phases(result) == [("at", 1, 2, "parent", True), ("at", 4, 5, "1.1", True)]
    assert [outcome.skipped for outcome in result.outcomes] == [[1], [3, 4]]
    assert (result.trainer.trained, result.best, result.best_eps) == (["1.1", "2.1"], "2.1", 6)


def test_a_parent_that_is_robust_already_needs_no_phase():
    result = follow("bcl-mos", {"parent": (10, 5)})
    assert (result.outcomes, result.best, result.best_eps) == ([], "parent", 3)


def test_ncl_trains_once_at_every_eps_above_the_start():
    result = follow("ncl", {"1.1": (10, 9), "2.1": (10, 9)}, start=1, loss="radial")
    assert phases(result) == [("radial", 1, 2, "parent", True), ("radial", 2, 3, "1.1", True)]


def test_at_ramps_straight_to_the_target():
    assert phases(follow("at", {"1.1": (10, 3)})) == [("at", 0, 3, "parent", True)]


def test_best_of_k():
    result = follow("bcl-c", {"1.1": (9, 1), "1.2": (11, 1), "1.3": (10, 1)}, eps=1)
    assert [run.score for run in result.outcomes[0].runs] == [18, 22, 20]
    assert result.best == "1.2"


def test_the_score_averages_this_eps_and_the_one_before():
    assert follow("ncl", {"1.1": (10, 1)}, start=1, eps=2).outcomes[0].winner.score == 10 + (0 + 10) / 2


def test_k_min_and_a_run_that_meets_the_thresholds_beats_one_that_does_not():
    result = follow("bcl-radial", {"1.1": (30, 0), "1.2": (9, 1), "1.3": (10, 1)}, eps=1, k=5, k_min=3)
    assert (len(result.trainer.trained), result.best) == (3, "1.3")


@pytest.mark.parametrize("width", [1, 2, 3])
def test_runs_side_by_side_change_no_decision(width):
    result = follow("bcl-mos", {"1.1": (5, 1), "1.2": (9, 3), "1.3": (20, 3)}, width)
    assert (result.best, len(result.outcomes[0].runs)) == ("1.2", 2)


def test_failures_in_a_row_end_the_stage_and_keep_the_best_model():
    result = follow("ncl", {"1.1": (10, 1), "2.1": (5, 2), "3.1": (4, 3)}, eps=9)
    assert phases(result) == [("at", 0, 1, "parent", True), ("at", 1, 2, "1.1", False), ("at", 2, 3, "2.1", False)]
    assert (result.best, result.best_eps) == ("1.1", 1)


def test_a_success_resets_the_count_of_failures():
    result = follow("ncl", {"2.1": (10, 2), "4.1": (10, 4)}, eps=4)
    assert [outcome.met for outcome in result.outcomes] == [False, True, False, True]
    assert result.best == "4.1"


def test_a_failed_winner_is_best_only_if_it_loses_nothing():
    recipe = Recipe(variant="at", eps=3, thresholds=Thresholds(clean=9, attacked=99, relative=False))
    curriculum = Curriculum(stages_of(recipe), Script({"1.1": (10, 3)}, 1), recipe.thresholds)
    assert [outcome.met for outcome in curriculum.run()] == [False]
    assert (curriculum.best, curriculum.best_eps) == ("1.1", 0)
    assert follow("at", {"1.1": (8, 3)}).best == "parent"


def test_a_diverged_run_fails_alone():
    result = follow("bcl-mos", {"1.1": None, "1.2": (10, 1), "2.1": None, "2.2": None, "2.3": None, "3.1": (10, 3)})
    assert phases(result) == [("at", 0, 1, "parent", True), ("at", 1, 2, "1.2", False), ("at", 2, 3, "1.2", True)]


def test_the_second_stage_takes_over_from_the_last_success():
    result = follow("bcl-radial-at", {"1.1": (10, 1), "3.1": (10, 3)}, max_failures=1)
    assert phases(result) == [
        ("radial", 0, 1, "parent", True),
        ("radial", 1, 2, "1.1", False),
        ("at", 1, 2, "1.1", True),
    ]
    assert (result.best, result.best_eps) == ("3.1", 3)


def test_distillation_ends_its_variant():
    result = follow("bcl-radial-distill", {"1.1": (10, 1), "2.1": (10, 25)}, eps=25, switch_at=1)
    assert phases(result) == [("radial", 0, 1, "parent", True), ("distill", 1, 25, "1.1", True)]


def test_relative_thresholds_allow_a_loss_whatever_the_sign():
    assert Thresholds().resolve(20) == pytest.approx((18, 16))
    assert Thresholds().resolve(-100) == pytest.approx((-110, -120))


def test_the_grid():
    assert Recipe(eps=12, start=1, grid=(1, 3, 7.5), increment=2).eps_grid() == [3, 7.5, 9.5, 11.5, 12]
    assert Recipe(eps=0.3, increment=0.1).eps_grid() == [0.1, 0.2, 0.3]
    assert Recipe(eps=2, grid=(1, 3)).eps_grid() == [1, 2]


def test_no_phase_passes_without_beating_blind_play_and_a_blind_winner_is_no_parent():
    recipe = Recipe(
        variant="ncl", eps=3, increment=1, max_failures=3, thresholds=Thresholds(clean=0, attacked=0, relative=False)
    )
    trainer = Script({"1.1": (5.5, 9), "2.1": (10, 1), "3.1": (10, 9)}, 1)
    curriculum = Curriculum(stages_of(recipe), trainer, recipe.thresholds, max_failures=3, blind=5, blind_error=1 / 3)
    list(curriculum.run())
    assert phases(curriculum) == [
        ("at", 0, 1, "parent", False),
        ("at", 1, 2, "parent", False),
        ("at", 2, 3, "2.1", True),
    ]
