import gc
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from robustbench_rl.cli.main import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the libraries have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has an empty working folder, an empty download cache and seeded weights. A dry run times one update."""
    monkeypatch.setattr("robustbench_rl.training.estimate._TIMED_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROBUSTBENCH_RL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ROBUSTBENCH_RL_CHECKPOINTS", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    """The folder with other people's checkpoints and outputs; see docs/development.md."""
    folder = os.environ.get("ROBUSTBENCH_RL_REFERENCE")
    if not folder and not os.environ.get("CI"):
        pytest.skip("ROBUSTBENCH_RL_REFERENCE is not set")
    assert folder, "CI must set ROBUSTBENCH_RL_REFERENCE"
    assert Path(folder, "reference").is_dir(), f"no reference data in {folder}"
    return Path(folder)


@pytest.fixture(scope="session")
def published(reference):
    return reference / "checkpoints" / "bcl-procgen"


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and requires the given exit code."""

    def run(line, *more, code=0):
        result = Result(main([*line.split(), *map(str, more)]), *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run
