"""The two promises: a release's interface keeps working, and what it stored keeps opening."""

import inspect
import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import episodes_in

import robustbench_rl as rb
from robustbench_rl.cli.main import main

RELEASES = ["ec22a32", "3cad5d6"]


@pytest.fixture(params=RELEASES)
def release(request, reference):
    """A release's folder. The working folder gets a copy of it."""
    folder = reference / "releases" / request.param
    shutil.copytree(folder, ".", copy_function=shutil.copyfile, dirs_exist_ok=True)
    for parent, _, _ in os.walk("."):
        Path(parent).chmod(0o755)
    return folder


def commands(*kinds):
    """Each line that wrote a folder, with that folder."""
    found = [line for line in Path("commands.txt").read_text().splitlines() if line.startswith(kinds)]
    assert found
    return [(line, Path(line.split()[-1])) for line in found]


def test_every_release_is_tested(reference):
    assert sorted(folder.name for folder in (reference / "releases").iterdir() if folder.is_dir()) == sorted(RELEASES)


def test_every_flag_is_still_in_the_help(release, capsys):
    for command, flags in json.loads(Path("interface.json").read_text())["flags"].items():
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        options = " ".join(re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE))
        assert set(flags) - set(re.findall(r"--[\w-]+", options)) == set(), command


def test_every_name_takes_its_arguments_in_their_order(release):
    for name, arguments in json.loads(Path("interface.json").read_text())["names"].items():
        assert name in rb.__all__
        thing = getattr(rb, name)
        if arguments:
            parameters = inspect.signature(thing).parameters
            assert [each for each in parameters if each in arguments] == arguments
            assert next(iter(parameters)) == arguments[0]
            added = [each for each in parameters.values() if each.name not in arguments]
            assert all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in added)


def test_every_model_opens_and_plays(release):
    cards = [path for path in Path().rglob("*.toml") if path.with_suffix(".safetensors").exists()]
    assert len(cards) >= 8
    for card in cards:
        assert f'sha256 = "{rb.load_model(card).sha256}"' in card.read_text()
        assert rb.evaluate(card, attack="fgsm", eps=1, episodes=1, max_steps=5, workers=1)["episodes"].min() == 1


def test_results_resume_without_playing_and_extend(release, cli, monkeypatch):
    for line, folder in commands("evaluate", "certify"):
        stored = episodes_in(release / folder)[pd.read_csv(release / folder / "episodes.csv").columns]
        with monkeypatch.context() as patch:
            patch.setattr("robustbench_rl.play.jobs.Job.__call__", None)
            cli(line)
        assert_frame_equal(episodes_in(folder)[stored.columns], stored)
        count = int(re.search(r"--episodes (\d+)", line)[1])
        cli(line, "--episodes", count + 1)
        stored = stored.drop(columns="blind_return", errors="ignore")  # another blind player may now be the best
        extended = episodes_in(folder)[stored.columns]
        assert_frame_equal(extended.query(f"episode < {count}").reset_index(drop=True), stored)
        assert len(extended) == len(stored) // count * (count + 1)
        assert set(extended["protocol"]) == set(stored["protocol"])


def test_results_merge_and_compare(release, cli):
    figures = ["env", "model", "attack", "eps", "episodes", "mean", "sem"]
    for line, folder in commands("leaderboard"):
        stored = pd.read_csv(release / folder / "leaderboard.csv")
        cli(line)
        assert_frame_equal(pd.read_csv(folder / "leaderboard.csv")[figures], stored[figures])
    for _, folder in commands("evaluate", "certify", "leaderboard"):
        for source in (release / folder, release / folder / "episodes.csv"):
            assert len(rb.merge_results([source]))
            differences = rb.compare(source, folder)["difference"]
            assert len(differences)
            assert (differences.abs() < 1e-4).all()
    everything = rb.merge_results([folder for _, folder in commands("evaluate", "certify")])
    assert {"standard", "certification-rate", "fgsm"} <= set(everything["attack"])


def test_training_resumes_and_extends(release, cli):
    for line, folder in commands("train"):
        stored, curve = rb.load_model(folder), (folder / "curve.csv").read_text()
        cli(line)
        assert rb.load_model(folder).sha256 == stored.sha256
        cli(line, "--no-final-attack", "--steps", steps := stored.history[-1].steps + 200)
        longer = rb.load_model(folder)
        assert longer.sha256 != stored.sha256
        assert longer.history[-1].steps >= steps
        assert (folder / "curve.csv").read_text().startswith(curve)


def test_a_curriculum_resumes_with_its_own_settings(release, cli):
    for line, folder in commands("curriculum"):
        stored = rb.load_model(folder).sha256
        cli(line)
        assert rb.load_model(folder).sha256 == stored
        last = max(folder.glob("phase-*"))
        shutil.rmtree(last)
        (folder / "scores.json").unlink()
        cli(line, "--no-final-attack")
        again, before = (json.loads((root / last / "run-1/train.json").read_text()) for root in (Path(), release))
        assert again["settings"].items() >= before["settings"].items()
        assert again["settings"]["anchor"] == before["settings"].get("anchor", 0)


def test_a_new_model_in_an_old_folder_meets_todays_standard(release):
    table = rb.evaluate("catch-iqn", eps=10, episodes=6, precision="fp32", workers=1, out="evaluated")
    rows = table.query("attack == 'standard' and eps == 10").set_index("model")[["attacks", "lowest_of"]]
    assert rows.loc["catch-iqn"].tolist() == ["lookahead, pgd, rollout, square", "episodes"]
    assert rows.loc["catch-dqn"].tolist() == ["lookahead, square", "means"]
