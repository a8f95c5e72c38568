"""What a stranger may take from a leaderboard: ranks, bold figures, flags, plots and commands."""

import html
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, episodes

import robustbench_rl as rb
from robustbench_rl.report import files
from robustbench_rl.report.bcl_tables import bcl_tables
from robustbench_rl.report.method_tables import method_tables
from robustbench_rl.report.panels import panels
from robustbench_rl.report.paper_tables import paper_tables
from robustbench_rl.report.tables import UNRANKED, attack_table, by_game, overview
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.results.merging import merge
from robustbench_rl.results.schema import PEERS, ROW
from robustbench_rl.results.sources import read_results
from robustbench_rl.results.summary import summarise

SPREAD = np.linspace(-0.5, 0.5, 20)
STANDARD = "lookahead", "square"  # as a CSV without a manifest has it


def game_of(*cells, blind=-21):
    rows = episodes(*cells).assign(blind_return=blind).astype({"blind_return": "Float64"})
    return by_game(summarise(rows))[0]


def lines_of(table):
    return {(line[0], line[1]): dict(zip(table.header, line, strict=True)) for line in table.body}


def test_agents_are_ranked_only_on_the_same_seeds():
    game = game_of(("a", "pgd", 10, 5 + SPREAD), ("b", "pgd", 10, 3 + SPREAD), ("few", "pgd", 10, 9 + SPREAD[:10]))
    ranked, apart = game.sections
    assert [agent.name for agent in ranked.agents] == ["a", "b"]
    assert apart.why_apart == "attacked on other episodes"
    lines = lines_of(attack_table(game))
    assert lines["a", "pgd"]["eps 10"].best
    assert (lines["few", "pgd"]["rank"], lines["few", "pgd"]["eps 10"].best) == ("-", False)


def test_an_attack_with_fewer_episodes_sets_worst_apart_too():
    strongest = [(name, "pgd", 10, 1 + SPREAD) for name in "abc"]
    others = [(name, "square", 10, 5 + SPREAD[:count]) for name, count in (("a", 5), ("b", 5), ("c", 20))]
    game = game_of(*strongest, *others)
    assert [[agent.name for agent in section.agents] for section in game.sections] == [["a", "b"], ["c"]]


def test_seeds_with_gaps_are_told_apart():
    rows = episodes(*((name, "pgd", 10, [1, 2, 3]) for name in "abc")).assign(seed=[0, 1, 4, 0, 2, 4, 0, 1, 4])
    first, second, third = summarise(rows).query("attack == 'pgd'")["seeds"]
    assert first == third != second


def test_on_the_published_board_ranked_rows_share_their_seeds():
    results = merge([read_results(folder) for folder in sorted(ROOT.glob("results/runs/*"))])
    played = results.episodes.groupby(ROW)["seed"].agg(frozenset).rename("played")
    rows = pd.read_csv(ROOT / "results/leaderboard.csv", dtype={"cohort": str}).join(played, on=ROW, how="inner")
    assert len(rows) == len(played)
    assert (rows.groupby(PEERS, dropna=False)["played"].nunique() == 1).all()


def test_a_lost_game_is_never_bold_or_first():
    clean = [(name, "none", 0, 20 + SPREAD) for name in "ab"]
    game = game_of(*clean, *((name, "pgd", 10, [-21] * 20) for name in "ab"))
    for table in (attack_table(game), overview(game, game.sections[0])):
        assert not any(getattr(cell, "best", False) for line in table.body for cell in line)
    assert {line["rank"] for line in lines_of(attack_table(game)).values()} == {"-"}
    game = game_of(*clean, ("a", "pgd", 10, [-21] * 20), ("b", "pgd", 10, [-21] * 19 + [-20]))
    assert not lines_of(attack_table(game))["b", "pgd"]["eps 10"].best


def test_a_flag_stays_with_its_figure():
    cells = ("a", "none", 0, 20 + SPREAD), ("a", "pgd", 10, 20 + SPREAD), ("a", "pgd", 20, [-21] * 20)
    line = lines_of(attack_table(game_of(*cells)))["a", "pgd"]
    assert (line["eps 10"][:5], line["eps 20"], line["flags"]) == ("20.00", "† -21.00 ± 0.00", "few-games (20)")
    line = lines_of(attack_table(game_of(*cells, blind=25)))["a", "pgd"]
    assert line["flags"].startswith("no-better-than-blind (clean)")


def test_a_line_joins_only_points_that_met_the_same_attacks():
    cells = [("a", "pgd", eps, SPREAD - eps) for eps in (5, 10, 20, 25)]
    cells += [("a", "lookahead", eps, SPREAD - 2 * eps) for eps in (10, 20)]
    (panel,) = panels(game_of(("a", "none", 0, SPREAD), *cells))
    assert [row["eps"] for row in panel.curves["a"] if row["joined"]] == [0, 10, 20]


def plotted_agents(page):
    return [name for names in re.findall(r'<img alt="Worst .*? for (.*?)\. The', page) for name in names.split(", ")]


def test_every_attacked_agent_of_the_published_page_has_a_line():
    parts = (ROOT / "results/index.html").read_text("utf-8").split('<h2 id="game-')[1:]
    assert len(parts) > 10
    for part in parts:
        assert sorted(plotted_agents(part)) == sorted(re.findall(r'data-name="([^"]+)"', part))


def test_a_page_with_too_many_plots_says_how_many_agents_have_no_line(monkeypatch):
    monkeypatch.setattr(files, "_MOST_PANELS", 2)
    write_table(Path("rows.csv"), episodes(*((f"m{at}", "pgd", 10, at + SPREAD) for at in range(11))))
    rb.merge_results("rows.csv", out="out")
    page = Path("out/index.html").read_text("utf-8")
    assert len(plotted_agents(page)) == 4
    assert "7 of these have no line" in page


def statistics_in(page):
    """The lines of the page's tables of all statistics."""
    header = ["model", "attack", "eps", "episodes", "distinct", "mean", "interval", "iqm", "kept", "auc", "flips"]
    header += ["rank", "strongest", "flags", "command"]
    rows = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in re.findall(r"<tr>(.*?)</tr>", page))
    lines = ([html.unescape(re.sub("<[^>]+>", "", cell)) for cell in row] for row in rows if len(row) == len(header))
    return [dict(zip(header, line, strict=True)) for line in lines]


def test_a_command_from_the_page_gives_its_row_again_in_its_own_precision(cli):
    for model, precision in (("catch-dqn", "bf16"), ("catch-ppo", "fp32")):
        cli(f"evaluate --model {model} --attack pgd --eps 8 --precision {precision} --workers 1 --out {precision}")
    cli("leaderboard bf16 fp32 --out first")
    cli("leaderboard first --out board")
    lines = [line for line in statistics_in(Path("board/index.html").read_text("utf-8")) if line["attack"] == "pgd"]
    assert [line["command"].split("--precision ")[1] for line in lines] == ["bf16", "fp32"]
    for at, line in enumerate(lines):
        cli("", *shlex.split(line["command"]), "--workers=1", f"--out={at}")
        assert Path(f"{at}/episodes.csv").read_text() == Path(line["command"][-4:], "episodes.csv").read_text()


@pytest.mark.parametrize(("attack", "ending"), [("certification-rate", "%"), ("absolute-worst-case", "(bound)")])
def test_all_statistics_give_a_certificate_as_what_it_is(cli, attack, ending):
    cli(f"certify --model catch-dqn-bcl --figure {attack} --eps 5 --episodes 3 --workers 1 --out run")
    (line,) = (line for line in statistics_in(Path("run/index.html").read_text("utf-8")) if line["attack"] == attack)
    assert line["mean"].endswith(ending)
    assert (line["interval"] == "-") == (ending == "%")


def test_standard_ranks_agents_that_further_attacks_would_set_apart():
    cells = [(name, attack, 10, level + SPREAD) for name, level in (("a", 9), ("b", 5)) for attack in STANDARD]
    game = game_of(*cells, ("a", "a-adversary", 10, 1 + SPREAD))
    (section,) = game.sections
    table = overview(game, section)
    first, second = (dict(zip(table.header, line, strict=True)) for line in table.body)
    assert [(line["rank"], line["model"], line["standard"].value) for line in (first, second)] == [
        ("1", "a", 9),
        ("2", "b", 5),
    ]
    assert [(line[UNRANKED].value, line[UNRANKED].best) for line in (first, second)] == [(1, False), (5, False)]
    assert lines_of(attack_table(game))["a", "a-adversary"]["rank"] == "-"
    game = game_of(*cells, ("a", "a-adversary", 10, 15 + SPREAD))
    assert UNRANKED not in overview(game, game.sections[0]).header


def test_bcls_table_puts_no_figure_of_fewer_episodes_in_bold():
    cells = [(model, "none", 0, np.linspace(8, 10, 20)) for model in "ab"]
    cells += [("a", "pgd", 10, np.linspace(6, 7, 20)), ("b", "pgd", 10, np.linspace(4, 5, 20))]
    cells += [("a", "ri-fgsm-multi", 10, np.linspace(3, 4, 5)), ("b", "ri-fgsm-multi", 10, np.linspace(1, 2, 5))]
    games = [episodes(*cells).assign(env=env) for env in ("PongNoFrameskip-v4", "procgen:jumper")]
    pong, _ = bcl_tables(by_game(summarise(pd.concat(games, ignore_index=True))))
    assert [[cell.best for cell in line[3:]] for line in pong.body] == [[True, False], [False, False]]


def test_bcls_table_has_its_games_and_says_where_episodes_are_fewer():
    cells = [("a", "none", 0, 9 + SPREAD), ("a", "pgd", 10, 5 + SPREAD), ("only-pgd", "pgd", 10, SPREAD)]
    on_atari = episodes(*cells, ("a", "ri-fgsm-multi", 10, [3] * 5)).assign(env="PongNoFrameskip-v4")
    others = [episodes(*cells).assign(env=env) for env in ("procgen:jumper", "procgen:coinrun")]
    pong, jumper = bcl_tables(by_game(summarise(pd.concat([on_atari, *others], ignore_index=True))))
    assert pong.header == ["model", "eps", "clean", "pgd", "ri-fgsm-multi"]
    assert pong.body == [["a", "10", "9.00 ± 0.07", "5.00 ± 0.07", "3.00 ± 0.00 (5)"]]
    assert pong.title.endswith("in 20 episodes, or as many as in brackets")
    assert [line[0] for line in jumper.body] == ["a", "only-pgd"]
    assert not bcl_tables(by_game(summarise(on_atari)))


def test_a_claim_stands_beside_our_figure_in_its_authors_own_box():
    shared, own, adversaries = (ROOT / "results/runs" / name for name in ("hopper", "own-box-hopper", "adversaries"))
    rb.merge_results(shared, out="shared")
    assert "claimed" not in Path("shared/leaderboard.md").read_text("utf-8")
    board = rb.merge_results([shared, own, adversaries], out="both")
    assert len([plot for plot in Path("both").glob("plot-hopper*.svg") if "threat" not in plot.name]) == 2
    assert "Hopper-v2, protocol" not in Path("both/leaderboard.md").read_text("utf-8")
    claims = Path("both/leaderboard.md").read_text("utf-8").split("## What papers claim")[1].split("##")[0]
    (line,) = (line for line in claims.splitlines() if line.startswith("| hopper-ppo-wocar"))
    cells = [cell.split()[0] for cell in line.strip("|").split("|")]
    ours = board.query("model == 'hopper-ppo-wocar' and eps_unit == 'std'").set_index("attack")["mean"]
    assert cells[1:] == ["0.075", "2642", f"{ours['standard']:.0f}", "-", "3624", f"{ours['none']:.0f}"]


def test_a_method_gets_a_score_across_games_without_being_a_group(cli):
    def played(game, level):
        rows = episodes((f"{game}-mine", "none", 0, level + SPREAD), (f"{game}-best", "none", 0, 10 + SPREAD))
        return rows.assign(env=game, blind_return=0.0)

    write_table(Path("rows.csv"), pd.concat([played("one", 5), played("two", 7)]))
    cli("leaderboard rows.csv --across mine=*-mine --out out")
    assert pd.read_csv("out/scores.csv")[["name", "games", "score"]].to_numpy().tolist() == [["mine", 2, 0.6]]
    assert not Path("out/groups.csv").exists()


def test_groups_and_comparisons_rank_only_on_the_same_seeds(cli):
    cells = [("a1", "pgd", 10, 5 + SPREAD), ("b1", "pgd", 10, 3 + SPREAD), ("few1", "pgd", 10, 9 + SPREAD[:10])]
    write_table(Path("rows.csv"), episodes(*cells))
    board = rb.merge_results("rows.csv", group=["a=a*", "b=b*", "few=few*"])
    best = {line[0] for table in method_tables(board) for line in table.body if line[4].best}
    assert best == {"a"}
    assert not any(getattr(cell, "best", False) for line in paper_tables(board)[0].body for cell in line)
    ranks = rb.compare("rows.csv", "rows.csv").query("attack == 'pgd'").set_index("model")["rank_a"]
    assert ranks.to_dict() == {"a1": 1, "b1": 2, "few1": 1}
