"""The leaderboard's page in a real browser."""

import os
import shutil
import sys
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from playwright.sync_api import sync_playwright
from support import ROOT, episodes

import robustbench_rl as rb
from robustbench_rl.report.panels import LINES
from robustbench_rl.results.csv_files import write_table

OFFLINE = [
    "--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic",
    "--no-first-run", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip
CONTROLS = "a, button:not([popover] *), summary, [tabindex]"


@pytest.fixture(scope="module")
def browser():
    found = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert found, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=OFFLINE)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Groups, two games, a long name, agents that stand apart, and numbers that sort otherwise as text."""
    folder, long = tmp_path_factory.mktemp("page"), "w" * 90
    returns = {"m-1": -5, "m-2": 9, "m-10": 100, "m-3": -12, long: 1e-3}
    cells = [
        (name, *cell, [value, value + 1]) for name, value in returns.items() for cell in (("none", 0), ("pgd", 10))
    ]
    rows = episodes(*cells, (long, "square", 10, [0, 0]), ("idle", "none", 0, [1, 2])).assign(blind_return=-20)
    write_table(folder / "rows.csv", pd.concat([rows, rows.assign(env="Other")]))
    rb.merge_results(folder / "rows.csv", out=folder / "out", group={"m": "m-*"})
    return folder / "out/index.html"


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def visit(browser, request):
    page, problems = browser.new_page(viewport={"width": request.param, "height": 800}), []
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda asked: asked.url.startswith(("file:", "data:")) or problems.append(asked.url))

    def opened(path):
        page.goto(Path(path).as_uri())
        return page

    yield opened
    page.close()
    assert problems == []


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")


def serious_findings(page):
    page.add_script_tag(path=Path(sys.prefix, "node_modules/axe-core/axe.min.js"))  # `make test` installs it
    found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
    return [(each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")]


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_published_page(visit):
    page = visit(ROOT / "results/index.html")
    assert not scrolls_sideways(page)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    agent = page.locator("tr", has=page.locator("[data-name='pong-dqn-bcl']")).inner_text()
    assert "distilled" in agent
    assert "sticky actions" in agent
    assert serious_findings(page) == []
    unfold(page)
    assert not scrolls_sideways(page)


def test_every_control_is_reached_by_keyboard_and_passes_axe(visit, mixed):
    unfold(page := visit(mixed))
    assert not scrolls_sideways(page)
    assert serious_findings(page) == []
    page.evaluate("addEventListener('focusin', event => event.target.dataset.reached = '')")
    for _ in range(page.locator(CONTROLS).count()):
        page.keyboard.press("Tab")
    assert page.locator(f":is({CONTROLS}):not([data-reached])").count() == 0


def test_terms_are_explained_where_they_appear(visit, mixed):
    page = visit(mixed)
    for control, words in (
        ("[aria-label='What worst of pgd means']", "this eps or below"),
        (".overview .flags button", "different games"),
    ):
        page.locator(control).first.press("Enter")
        meaning = page.locator(":popover-open")
        assert words in meaning.inner_text()
        box = meaning.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= page.viewport_size["width"]
        page.keyboard.press("Escape")
        assert meaning.count() == 0


def test_numbers_sort_as_numbers(visit, mixed):
    table = visit(mixed).locator(".overview").nth(1)

    def sorted_by(column):
        table.get_by_role("button", name=column, exact=True).press("Enter")
        return table.locator(".name").all_inner_texts()

    assert sorted_by("worst of pgd") == ["m-10", "m-2", "m-1", "m-3"]
    assert sorted_by("worst of pgd") == ["m-3", "m-1", "m-2", "m-10"]
    assert sorted_by("model") == ["m-1", "m-2", "m-3", "m-10"]


def test_ranks_sort_as_they_read(visit):
    table = visit(ROOT / "results/index.html").locator(".overview", has_text="hopper-ppo-car").first
    table.get_by_role("button", name="rank", exact=True).press("Enter")
    ranks = [tuple(map(int, text.split("-"))) for text in table.locator("tbody td:first-child").all_inner_texts()]
    assert len(set(ranks)) > 2
    assert ranks == sorted(ranks)


def test_a_wide_table_keeps_its_names_and_headings_beside_an_interval(visit):
    unfold(page := visit(ROOT / "results/index.html"))
    frame = page.get_by_role("group", name="All statistics on PongNoFrameskip-v4", exact=True)
    column = frame.locator("th").evaluate_all("all => all.findIndex(each => each.textContent.startsWith('95%'))")
    row = frame.locator("tbody tr").nth(60)
    frame.scroll_into_view_if_needed()
    row.locator("td").nth(column).evaluate("cell => cell.scrollIntoView({block: 'center', inline: 'end'})")
    name, interval, heading = (
        each.bounding_box()
        for each in (row.locator("td").first, row.locator("td").nth(column), frame.locator("th").nth(column))
    )
    assert 0 <= name["x"] < name["x"] + name["width"] <= interval["x"]
    assert interval["x"] + interval["width"] <= page.viewport_size["width"]
    assert frame.bounding_box()["y"] - 1 <= heading["y"] < interval["y"]


def test_a_line_never_hides_one_behind_it_in_grey():
    def grey(line):
        return sum(part * weight for part, weight in zip(to_rgb(line["color"]), (0.3, 0.59, 0.11), strict=True))

    for behind, before in combinations(LINES, 2):
        assert behind["linewidth"] > before["linewidth"] + 1
        assert grey(behind) > grey(before) + 0.15
        assert behind["marker"] != before["marker"]
