"""A real Dask scheduler and workers, on loopback."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import distributed
import psutil
import pytest
from support import episodes_in, gone, start, wait_until

import robustbench_rl as rb
from robustbench_rl.workers import cluster

LONG = "evaluate --model catch-dqn --attack pgd:steps=5 --eps 5 10 20 --episodes 300 --no-cache"
ENDLESS = "evaluate --model catch-dqn --attack pgd:steps=100000 --eps 5 --episodes 1"
QUIET = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


class Dask:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start(f"scheduler --port {port} --scheduler-file ready.json")
        wait_until((folder / "ready.json").exists, self.scheduler)

    def _start(self, line):
        command = [sys.executable, "-m", "dask", *f"{line} {QUIET}".split()]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def worker(self, threads=1):
        return psutil.Process(self._start(f"worker {self.address} --nthreads {threads} --no-nanny").pid)


@contextmanager
def running(folder):
    dask = Dask(folder)
    try:
        yield dask
    finally:
        for process in dask.processes:
            process.kill()
            process.wait()


@pytest.fixture
def dask(tmp_path_factory):
    """Its working folder is not the test's."""
    with running(tmp_path_factory.mktemp("dask")) as started:
        yield started


def test_rows_are_those_of_one_worker_though_a_dask_worker_dies(dask, cli):
    doomed, _ = dask.worker(), dask.worker()
    client = start(f"{LONG} --cluster {dask.address} --out far")
    wait_until(lambda: Path("far/episodes.csv").exists() and doomed.children(), client)
    (child,) = doomed.children()
    doomed.kill()
    assert len(episodes_in("far")) < 1200
    assert "Traceback" not in client.communicate()[1]
    assert client.returncode == 0
    assert gone(child)
    with distributed.Client(dask.address, set_as_default=False) as later:
        assert not [topic for topic in later.get_events() if topic.startswith("robustbench-rl")]
    cli(f"{LONG} --cache --workers 1 --out near")
    assert Path("far/episodes.csv").read_text() == Path("near/episodes.csv").read_text()


def test_jobs_end_with_their_client_and_a_client_with_its_scheduler(dask):
    worker = dask.worker()
    for out, killed in (("a", "client"), ("b", "scheduler")):
        client = start(f"{ENDLESS} --cluster {dask.address} --out {out}")
        wait_until(Path(out, "run.json").exists, client)
        (child,) = worker.children()
        busy = sum(child.cpu_times()[:2]) + 0.5
        wait_until(lambda child=child, busy=busy: sum(child.cpu_times()[:2]) > busy, client)
        (client if killed == "client" else dask.scheduler).send_signal(signal.SIGKILL)
        errors = client.communicate()[1]
        wait_until(lambda child=child: gone(child))
    assert client.returncode == 1
    assert "Lost the Dask scheduler" in errors
    assert "Traceback" not in errors


def test_a_curriculum_and_a_users_mistakes_on_a_cluster(dask, cli, monkeypatch):
    dask.worker(threads=2)
    Path("recipe.toml").write_text(
        'from = "catch-dqn"\nvariant = "at"\neps = 2\nphase_steps = 200\n[score]\nepisodes = 5\n'
        "[train]\nlearning_starts = 50\n"
    )
    cli(f"curriculum recipe.toml --cluster {dask.address} --no-final-attack --out far")
    cli("curriculum recipe.toml --workers 1 --no-final-attack --out near")
    assert Path("far/runs.csv").read_text() == Path("near/runs.csv").read_text()
    assert rb.load_model("far/phase-01").sha256 == rb.load_model("near/phase-01").sha256

    Path("only_here.py").write_text(
        "from torch import nn\nclass Agent(nn.Linear):\n    def forward(self, obs):\n"
        "        return super().forward(obs.flatten(1))\ndef make():\n    return Agent(576, 3)\n"
    )
    line = f"evaluate --attack pgd --env Catch --episodes 2 --eps 5 --cluster {dask.address} --model"
    cli(f"{line} only_here.py:make --out by-value")
    assert len(episodes_in("by-value")) == 4
    Path("site-packages").mkdir()  # an installed library is sent by name
    Path("only_here.py").rename("site-packages/by_import.py")
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    assert "cannot import by_import" in cli(f"{line} by_import:make", code=2).err
    assert "cuda:9 is not available" in cli(f"{line} catch-dqn --device cuda:9", code=2).err
    monkeypatch.setattr(cluster, "_version", lambda: "0.0")
    assert "Install the same" in cli(f"{line} catch-dqn", code=2).err


def test_a_study_on_a_cluster_is_that_of_local_workers(dask, cli):
    dask.worker(threads=2)
    Path("study.toml").write_text(
        'envs = "Catch"\nagent = "ppo"\nseeds = 1\neps = 5\nattacks = "fgsm"\nepisodes = 4\n[train]\nsteps = 400\n'
        '[methods.sa]\nrobust = "sa"\nsteps = 400\n'
    )
    cli(f"study study.toml --cluster {dask.address} --out far")
    cli("study study.toml --workers 1 --out near")
    assert Path("far/episodes.csv").read_text() == Path("near/episodes.csv").read_text()


def test_an_unreachable_scheduler_is_named(cli, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for given in (address, f"carrier-pigeon://{address}"):
            assert "Cannot reach a Dask scheduler" in cli(f"evaluate --model catch-dqn --cluster {given}", code=2).err
        assert "Leave out --workers" in cli(f"evaluate --cluster {address} --workers 2", code=2).err
    assert "cluster" in cli("evaluate --cluster", "", code=2).err
    assert not Path("results").exists()
