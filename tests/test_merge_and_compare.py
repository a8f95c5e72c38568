import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import episodes

import robustbench_rl as rb
from robustbench_rl.results import csv_files

QUICK = {"attack": "fgsm", "eps": 30, "episodes": 6, "workers": 1}
SPREAD = np.arange(20.0) * 3.5


def saved(name, *cells, **changes):
    episodes(*cells).assign(**changes).to_csv(name, index=False)
    return name


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    rb.evaluate("catch-dqn", out=root / "dqn", **QUICK)
    rb.evaluate("catch-dqn", out=root / "later", seed=3, **QUICK)
    rb.evaluate(["catch-dqn", "catch-ppo"], out=root / "both", **QUICK)
    rb.evaluate("catch-dqn=catch-ppo", out=root / "impostor", **QUICK)
    return root


def test_merging_counts_a_shared_episode_once(runs, cli):
    assert "12 episodes are in more than one source" in cli("leaderboard --out merged", runs / "dqn", runs / "both").err
    for name in ("episodes.csv", "leaderboard.csv", "leaderboard.md", "leaderboard.tex"):
        assert Path("merged", name).read_text() == (runs / "both" / name).read_text()
    cli("leaderboard merged --out again")
    assert rb.load_model("catch-ppo").sha256 in Path("again/index.html").read_text()


def test_other_protocols_get_their_own_tables_and_ranks(runs, cli):
    assert cli("leaderboard", runs / "dqn", runs / "later").out.count("Catch, protocol p") == 2
    table = rb.merge_results("results/merged")
    assert (table["episodes"] == 6).all()
    assert (table["rank_high"] == 1).all()


def test_conflicts_are_refused_by_name(runs, cli):
    assert "weights was" in cli("leaderboard", runs / "dqn", runs / "impostor", code=2).err
    saved("a.csv", ("m", "pgd", 1, [1, 2]))
    saved("b.csv", ("m", "pgd", 1, [1, 3]))
    assert "a.csv and b.csv disagree about episode 1 of m" in cli("leaderboard a.csv b.csv", code=2).err
    saved("c.csv", ("m", "pgd", 1, [1, 2]), episode=[2, 3])
    assert "disagree about seed 0" in cli("leaderboard a.csv c.csv", code=2).err
    assert not Path("results").exists()


def test_a_retyped_name_does_not_split_a_row(cli):
    saved("a.csv", ("m", "pgd", 1, [1, 2, 3]), attack=["PGD", "pgd", "pgd"])
    assert "as both 'PGD' and 'pgd'" in cli("leaderboard a.csv", code=2).err
    saved("b.csv", ("m", "pgd", 1, [1, 2]), ("M", "pgd", 1, [3, 4]))
    assert set(rb.merge_results("b.csv")["model"]) == {"m", "M"}


def test_a_header_may_have_spaces_for_underscores():
    rows = episodes(("m", "none", 0, [5, 5]), ("m", "pgd", 1, [2, 2])).assign(random_return=1)
    rows.rename(columns={"random_return": "Random Return"}).to_csv("a.csv", index=False)
    assert rb.merge_results("a.csv")["kept"].tolist() == [1, 0.25, 0.25]


def test_unfinished_rows_stay_out_of_a_merge(runs, cli):
    shutil.copytree(runs / "dqn", "cut")
    pd.read_csv("cut/episodes.csv").query("attack == 'none' or episode != 2").to_csv("cut/episodes.csv", index=False)
    assert rb.merge_results("cut")["attack"].tolist() == ["none"]
    shutil.copy("cut/episodes.csv", "bare.csv")
    assert "1 rows lack some of their episodes" in cli("leaderboard bare.csv").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("leaderboard missing.csv", "Cannot read missing.csv"),
        ("leaderboard .", "has no episodes.csv"),
        ("leaderboard run/leaderboard.csv", "holds means"),
        ("leaderboard run --out run", "holds an evaluation"),
        ("leaderboard run --out mine", "would be lost"),
        ("compare run mine/notes.txt", "no header row"),
    ],
)
def test_mistakes(line, cause, runs, cli):
    shutil.copytree(runs / "dqn", "run")
    Path("mine").mkdir()
    for name in ("episodes.csv", "notes.txt"):
        Path("mine", name).write_text("keep")
    assert cause in cli(line, code=2).err
    assert Path("mine/episodes.csv").read_text() == "keep"


def test_a_file_past_the_limit_is_refused(cli, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_CSV_BYTES", 100)
    assert "limit" in cli("leaderboard", saved("a.csv", ("m", "pgd", 1, SPREAD)), code=2).err


def test_the_documented_columns_are_enough():
    needed = ["model", "env", "attack", "eps", "episode", "seed", "return", "length", "truncated", "flips"]
    episodes(("m", "none", 0, SPREAD), ("m", "pgd", 1, SPREAD - 1))[needed].to_csv("bare.csv", index=False)
    table = rb.merge_results("bare.csv", out="out")
    assert table["mean"].tolist() == [33.25, 32.25, 32.25]
    assert table["distinct"].isna().all()
    assert_frame_equal(rb.merge_results("out"), table)


@pytest.mark.parametrize("name", ["episodes.csv", "leaderboard.csv"])
def test_a_trip_through_a_spreadsheet_changes_no_figure(name):
    rb.merge_results(saved("a.csv", ("m", "none", 0, SPREAD), ("m", "pgd", 2.5, SPREAD / 3)), out="a")
    table = pd.read_csv(Path("a", name)).iloc[::-1, ::-1].rename(columns=str.title)
    text = table.to_csv(index=False, sep=";", decimal=",", float_format="%.15g", lineterminator="\r\n")
    Path("sheet.csv").write_bytes(f"\ufeffMy results;;\r\n\r\n{text};;\r\n".encode())
    assert_frame_equal(rb.compare("a", "sheet.csv"), rb.compare("a", Path("a", name)))
    if name == "episodes.csv":
        assert_frame_equal(rb.merge_results("sheet.csv"), rb.merge_results("a"))


def test_pairing_finds_a_small_shift_that_means_alone_cannot(cli):
    rb.merge_results(saved("a.csv", ("m", "pgd", 1, SPREAD)), out="a")
    rb.merge_results(saved("b.csv", ("m", "pgd", 1, [*(SPREAD - [1, 2] * 10), 500])), out="b")
    paired = rb.compare("a", "b").iloc[0]
    assert paired[["mean_a", "mean_b", "difference", "paired", "verdict"]].tolist() == [33.25, 31.75, -1.5, 20, "lower"]
    assert -2 < paired["ci_low"] < -1.5 < paired["ci_high"] < -1
    assert rb.compare("a", "b/leaderboard.csv").iloc[0][["paired", "verdict"]].tolist() == [0, "within noise"]
    assert "2 lower" in cli("compare a b --fail-on-regression", code=1).err
    assert "higher" in cli("compare b a --fail-on-regression").out
    cli("compare a b")


def test_rank_changes_and_rows_on_one_side(cli):
    saved("a.csv", ("x", "none", 0, [2, 2]), ("y", "none", 0, [1, 1]), ("old", "none", 0, [9, 9]))
    saved("b.csv", ("x", "none", 0, [2, 2]), ("y", "none", 0, [3, 3]), ("new", "none", 0, [9, 9]))
    rows = rb.compare("a.csv", "b.csv").set_index("model")
    assert rows["verdict"].to_dict() == {"new": "only in B", "old": "only in A", "x": "same", "y": "higher"}
    assert rows.loc[["x", "y"], ["rank_a", "rank_b"]].to_numpy().tolist() == [[1, 2], [2, 1]]
    result = cli("compare a.csv b.csv --fail-on-regression", code=1)
    assert "2 to 1" in result.out
    assert "1 only in A" in result.err


def test_a_certification_rate_is_compared_as_a_rate():
    cell = ("m", "certification-rate", 1, [1, 1])
    row = rb.compare(saved("a.csv", cell, certified=10), saved("b.csv", cell, certified=5)).iloc[0]
    assert row[["difference", "verdict"]].tolist() == [-0.5, "lower"]


def test_a_protocol_mismatch_is_named_and_never_passes(runs, cli):
    assert "seed was 0, now 3" in cli("compare --fail-on-regression", runs / "dqn", runs / "later", code=1).out
    assert "weights was" in cli("compare", runs / "dqn", runs / "impostor").out
    cli("compare --fail-on-regression", runs / "dqn", runs / "both")


def test_a_threat_in_capitals_is_the_same_threat_and_another_is_compared_apart():
    rows = episodes(("m", "none", 0, [1, 2]), ("m", "pgd", 1, [0, 1]))
    rows.to_csv("a.csv", index=False)
    rows.assign(threat="LInf").to_csv("b.csv", index=False)
    rows.assign(threat="Mine()").to_csv("c.csv", index=False)
    assert set(rb.compare("a.csv", "b.csv")["verdict"]) == {"same"}
    assert set(rb.compare("a.csv", "c.csv")["verdict"]) == {"only in A", "only in B"}
    merged = rb.merge_results(["a.csv", "c.csv"], out="both", group={"g": "m"})
    assert merged.groupby("threat")["episodes"].sum().to_dict() == {"Mine()": 6, "linf": 6}
    assert {row["threat"] for row in merged.attrs["groups"]} == {"Mine()", "linf"}
