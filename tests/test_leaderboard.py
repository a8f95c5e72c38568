import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import episodes_in

import robustbench_rl as rb
from robustbench_rl.leaderboard.columns import EPISODE_COLUMNS
from robustbench_rl.leaderboard.csv_files import read_episodes, write_table
from robustbench_rl.leaderboard.summary import confidence_interval, summarise
from robustbench_rl.leaderboard.tables import as_markdown


def episodes(*cells):
    rows = [
        (model, "Catch", attack, eps, index, index, value, 10, False, 2 * bool(eps), None, None, f"t{value}", "p1")
        for model, attack, eps, returns in cells
        for index, value in enumerate(returns)
    ]
    return pd.DataFrame(rows, columns=list(EPISODE_COLUMNS)).astype(EPISODE_COLUMNS)


def test_a_worked_example():
    table = summarise(
        episodes(
            ("a", "none", 0, [4, 4]), ("b", "none", 0, [4, 4]),
            ("a", "pgd", 10, [1, 3]), ("a", "fgsm", 10, [0, 5]), ("b", "pgd", 10, [3, 3]),
            ("a", "greedy-worst-case", 10, [-9, -9]),
        )
    ).set_index(["model", "attack"])  # fmt: skip
    assert table.loc[("a", "pgd"), ["mean", "sem", "distinct", "flip_rate", "rank"]].tolist() == [2, 1, 2, 0.2, 2]
    assert table.loc[("a", "worst"), ["mean", "strongest"]].tolist() == [2, "pgd"]  # by mean, and among attacks only
    assert table.loc[("b", "pgd"), ["distinct", "rank"]].tolist() == [1, 1]
    assert table.xs("none", level="attack")["rank"].tolist() == [1, 1]


@pytest.mark.parametrize("count", [400, 5000])
def test_the_interval_matches_the_normal_one_for_large_samples(count):
    returns = np.random.default_rng(0).normal(3, 2, count)
    half = 1.96 * returns.std() / count**0.5
    assert confidence_interval(returns) == pytest.approx((returns.mean() - half, returns.mean() + half), abs=half / 8)


@pytest.mark.parametrize("name", ["=1+1", "a|b", "<script>", "'=x", "-3", "NA", "007", 'say "hi", twice; ok'])
def test_names_stay_text_and_read_back_unchanged(name):
    rows = episodes((name, "none", 0, [0.1 + 0.2, -1]))
    write_table(Path("rows.csv"), rows)
    assert read_episodes(Path("rows.csv")).equals(rows)
    assert pd.read_csv("rows.csv", dtype=str, na_filter=False)["model"][0][0] not in "=+-@"
    line = next(line for line in as_markdown(summarise(rows), []).splitlines() if "none" in line)
    assert "<" not in line
    assert line.replace("\\|", "").count("|") == 5


SAMPLE = episodes(("a", "pgd", 2.5, [1.5, -2]))


@pytest.mark.parametrize(
    "resave",
    [
        lambda rows: rows.to_csv(index=False, sep=";", decimal=","),
        lambda rows: rows.to_csv(index=False, sep="\t"),
        lambda rows: "\ufeff" + rows.to_csv(index=False, lineterminator="\r\n"),
        lambda rows: rows.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False),
        lambda rows: "My results,,\n\n" + rows.to_csv(index=False).replace("\n", "\n,,\n\n").replace("False", "FALSE"),
    ],
)
def test_a_file_that_went_through_a_spreadsheet(resave):
    Path("rows.csv").write_bytes(resave(SAMPLE).encode())
    assert read_episodes(Path("rows.csv")).equals(SAMPLE)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace(",1.5,", ",lots,"), "line 2: 'lots' is not a valid return"),
        (lambda text: text.replace(",1.5,", ",,"), "not a valid return"),
        (lambda text: text.replace(",1.5,", ',"1,500",'), "decimals or thousands"),
        (lambda text: text + text.splitlines()[1], "line 4: this episode is listed twice"),
        (lambda text: text.replace("flips", "flops"), "one column 'flips'"),
        (lambda text: text[:-12], "line 3"),
        (lambda text: "", "no header row"),
    ],
)
def test_a_damaged_file_names_the_cause(damage, cause):
    Path("rows.csv").write_text(damage(SAMPLE.to_csv(index=False)))
    with pytest.raises(rb.UsageError, match=cause):
        read_episodes(Path("rows.csv"))


def test_the_files_of_an_output_folder(cli, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    result = cli("evaluate --model a|b=catch-dqn --attack fgsm --eps 0.5 25/255 25 0 --episodes 3 --workers 1")
    assert "eps 0.5 means 0.5/255" in result.err
    assert "eps 25" in result.out
    assert len(episodes_in("results/latest")) == 9
    table = pd.read_csv("results/latest/leaderboard.csv")
    assert ",".join(table.columns).startswith(
        "env,model,attack,eps,episodes,distinct,mean,sem,ci_low,ci_high,flip_rate,rank,protocol"
    )
    assert table["attack"].tolist() == ["none", "fgsm", "worst", "fgsm", "worst"]
    assert "a\\|b" in Path("results/latest/leaderboard.md").read_text()
    manifest = Path("results/latest/run.json").read_text()
    assert json.loads(manifest)["models"]["a|b on Catch"]["weights"] == rb.load_model("catch-dqn").sha256
    assert "hunter2" not in manifest
