"""The pool that a command's flags ask for."""

import os
from importlib.util import find_spec

import torch

from robustbench_rl.devices import count_cores
from robustbench_rl.errors import UsageError
from robustbench_rl.processes import has_child_processes
from robustbench_rl.workers.local import Workers
from robustbench_rl.workers.pool import Pool


def open_pool(device: torch.device, workers: int | None, cluster: str | None) -> Pool:
    if cluster:
        if not find_spec("distributed"):
            raise UsageError("--cluster needs Dask. Run: pip install 'robustbench-rl[cluster]'")
        from robustbench_rl.workers.cluster import Cluster

        return Cluster(cluster)
    if not has_child_processes():
        if (workers or 1) > 1:
            raise UsageError("More than one worker is not supported on Windows. Leave out --workers, or use WSL.")
        return Workers(1)
    gpus = _visible_gpus() if device == torch.device("cuda") else []
    return Workers(workers or len(gpus) or (1 if device.type == "cuda" else count_cores()), gpus)


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))
