"""Real processes: interrupts, kills, and the installed wheel."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from support import ROOT, episodes_in, gone, start, wait_until

from robustbench_rl.errors import RunError
from robustbench_rl.workers.local import Workers

LONG = "evaluate --model catch-dqn --attack pgd:steps=5 --eps 5 10 20 --episodes 500 --no-cache"


def test_ctrl_c_and_kill_keep_finished_episodes_and_change_no_row(cli):
    saved = 0
    for how in (signal.SIGINT, signal.SIGKILL):
        # A shell starts background jobs, and so perhaps these tests, with SIGINT ignored.
        process = start(
            f"{LONG} --workers 2 --out stopped", preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        )
        wait_until(lambda n=saved: Path("stopped/episodes.csv").exists() and len(episodes_in("stopped")) > n, process)
        workers = psutil.Process(process.pid).children()
        assert "in use" in cli(f"{LONG} --out stopped", code=2).err
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == (130 if how == signal.SIGINT else -how)
        assert len(workers) == 2
        wait_until(lambda workers=workers: all(map(gone, workers)))
        assert saved < len(episodes_in("stopped")) < 2000
        saved = len(episodes_in("stopped"))
    cli(f"{LONG} --workers 1 --out stopped --cache")
    cli(f"{LONG} --workers 1 --out whole --cache")
    assert Path("stopped/episodes.csv").read_text() == Path("whole/episodes.csv").read_text()


def test_a_full_disk_is_named_and_a_resume_changes_no_row(cli):
    line = "evaluate --model catch-dqn --attack fgsm --eps 5 --workers 1 --episodes"
    cli(f"{line} 5 --out full")
    before = Path("full/episodes.csv").read_text()
    process = start(
        f"{line} 200 --out full", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    errors = process.communicate()[1]
    assert (process.returncode, "Cannot write" in errors, "Traceback" in errors) == (1, True, False)
    assert set(before.splitlines()) <= set(Path("full/episodes.csv").read_text().splitlines())
    assert not list(Path("full").glob(".*partial"))
    cli(f"{line} 200 --out full")
    cli(f"{line} 200 --out whole")
    assert Path("full/episodes.csv").read_text() == Path("whole/episodes.csv").read_text()


def test_a_job_whose_worker_dies_is_run_again():
    def job(name, lives):
        yield f"{name} began"
        if len(list(Path().glob(f"{name}*"))) < lives:
            Path(f"{name}{os.getpid()}").touch()
            os._exit(1)
        yield f"{name} ended"

    with Workers(2) as workers:
        events = sorted(event for _, event in workers.run([partial(job, "a", 1), partial(job, "b", 0)]))
        assert events == ["a began", "a began", "a ended", "b began", "b ended"]
        with pytest.raises(RunError, match="keep dying"):
            list(workers.run([partial(job, "c", 99), partial(job, "d", 0)]))


def test_help_loads_no_heavy_library():
    script = (
        "import sys\nfrom contextlib import suppress\nfrom robustbench_rl.cli.main import COMMANDS, main\n"
        "for name in COMMANDS:\n    with suppress(SystemExit): main([name, '--help'])\n"
        "assert not {'torch', 'pandas', 'gymnasium'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--episodes" in done.stdout


def test_a_run_without_a_plot_writes_its_page_without_matplotlib():
    script = (
        "import sys\nfrom robustbench_rl.cli.main import main\n"
        "main('evaluate --model catch-dqn --attack none --episodes 2 --out out'.split())\n"
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert "catch-dqn" in Path("out/index.html").read_text("utf-8")


def test_the_wheel_holds_models_suites_and_recipes():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "runs"))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--target", "site", "./source"], check=True, capture_output=True)
    shutil.rmtree("source")
    assert {path.name for path in Path("site").iterdir() if "-info" not in path.name} == {"bin", "robustbench_rl"}
    for folder in ("models", "attacks", "recipes"):
        assert {path.name for path in Path("site/robustbench_rl", f"bundled_{folder}").glob("*.*")} == {
            path.name for path in (ROOT / folder).glob("*.*")
        }
    modules = {path.relative_to(ROOT) for path in (ROOT / "robustbench_rl").rglob("*.py")}
    assert all(Path("site", module).exists() for module in modules)
    command = [
        sys.executable,
        "site/bin/evaluate",
        "--model",
        "catch-dqn",
        "--attack",
        "bcl",
        "--eps",
        "99",
        "--episodes",
        "1",
    ]
    subprocess.run(
        [*command, "--workers", "1"], check=True, capture_output=True, env=os.environ | {"PYTHONPATH": "site"}
    )
    assert len(episodes_in("results/latest")) == 5
