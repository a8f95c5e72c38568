import html
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from support import episodes, episodes_in

import robustbench_rl as rb
from robustbench_rl.results.csv_files import read_episodes, write_table
from robustbench_rl.results.summary import summarise
from robustbench_rl.specs.attacks import suites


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


def one_row(returns):
    return summarise(episodes(("a", "none", 0, returns))).iloc[0]


@pytest.mark.parametrize("count", [400, 5000])
def test_the_interval_matches_the_normal_one_for_large_samples(count):
    returns = np.random.default_rng(0).normal(3, 2, count)
    half = 1.96 * returns.std() / count**0.5
    expected = [returns.mean() - half, returns.mean() + half]
    assert one_row(returns)[["ci_low", "ci_high"]].tolist() == pytest.approx(expected, abs=half / 8)


def test_share_kept_and_area_with_negative_returns():
    rows = episodes(("a", "none", 0, [-5, -5]), ("a", "pgd", 10, [-10, -8]), ("a", "pgd", 40, [-21, -21]))
    rows.loc[0, "random_return"] = -21
    table = summarise(rows).query("attack != 'worst'")
    assert table["kept"].tolist() == [1, 0.75, 0]
    assert table["auc"].tolist()[1:] == [-7, (10 * -7 + 30 * -15) / 40]
    rows.loc[0, "random_return"] = -5
    assert summarise(rows)["kept"].isna().all()


def test_ranks_show_ties():
    returns = {"a": [9, 10] * 10, "b": [0, 8] * 10, "c": [3, 4] * 10, "d": [-5, -5] * 10}
    table = summarise(
        episodes(*((name, "none", 0, values) for name, values in returns.items()), ("a", "pgd", 1, [-9, -9]))
    )
    ranks = table[["rank", "rank_low", "rank_high"]].to_numpy().tolist()
    assert ranks == [[1, 1, 1]] * 3 + [[2, 2, 3], [3, 2, 3], [4, 4, 4]]


def test_a_suite_has_a_row_only_when_all_its_attacks_do():
    cells = [("a", name, 10, [value] * 2) for value, name in enumerate(reversed(suites()["bcl"]), 1)]
    table = summarise(episodes(*cells, ("a", "fgsm", 10, [0, 0]), ("b", "pgd", 10, [0, 0]))).query("strongest != ''")
    expected = [["a", "bcl", 1, "ri-fgsm-multi-t"], ["a", "worst", 0, "fgsm"], ["b", "worst", 0, "pgd"]]
    assert table[["model", "attack", "mean", "strongest"]].to_numpy().tolist() == expected


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_every_output_and_read_back_unchanged():
    names = ["=1+1", "a|b", "<script>", "'=x", "-3", "NA", "007", 'say "hi", twice; ok', r"_$\x{%&$"]
    rows = episodes(
        *((name, attack, eps, [0.1 + 0.2, -1]) for name in names for attack, eps in (("none", 0), ("pgd", 1)))
    )
    write_table(Path("rows.csv"), rows)
    assert read_episodes(Path("rows.csv")).equals(rows)
    assert set(rb.merge_results("rows.csv", out="out")["model"]) == set(names)
    for file in ("rows.csv", "out/episodes.csv", "out/leaderboard.csv"):
        assert not pd.read_csv(file, dtype=str, na_filter=False)["model"].str.contains("^[-=+@]").any()
    assert set(rb.compare("out", "out/leaderboard.csv").dropna(subset=["mean_a", "mean_b"])["model"]) == set(names)

    cells = re.findall(
        "<td[^>]*>(.*)</td>", MarkdownIt().enable("table").render(Path("out/leaderboard.md").read_text())
    )
    assert set(names) <= set(map(html.unescape, cells))
    assert not any("<" in re.sub(r"^<strong>(.*)</strong>$", r"\1", cell) for cell in cells)  # the best is in bold
    page = Page("out/index.html")
    assert set(names) <= set(page.texts)
    assert page.tags.count("script") == 1
    ours = {"leaderboard.csv", "https://arxiv.org/abs/2206.10057"}
    assert {link for link in page.links if not link.startswith(("#", "data:"))} == ours
    assert set(names) <= set(ElementTree.parse("out/plot-catch.svg").getroot().itertext())
    latex = Path("out/leaderboard.tex").read_text()
    assert r"\_\$\textbackslash{}x\{\%\&\$" in latex
    assert r"a\textbar{}b" in latex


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
        (lambda text: text.replace(",10,", ",0,"), "line 2: length must be at least 1"),
        (lambda text: text.replace(",1,1,", ",1,0,"), "line 3: this seed is listed twice"),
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
