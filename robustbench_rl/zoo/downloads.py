"""Published checkpoints: from a local folder if the user names one, or else downloaded once and cached."""

import hashlib
import logging
import os
import time
from itertools import chain
from pathlib import Path
from typing import Any

from robustbench_rl.errors import UsageError
from robustbench_rl.specs.cards import Download
from robustbench_rl.zoo.checkpoints import check_hash

log = logging.getLogger(__name__)

CACHE_VARIABLE = "ROBUSTBENCH_RL_CACHE"
FOLDER_VARIABLE = "ROBUSTBENCH_RL_CHECKPOINTS"
_PAUSES = (0.5, 2.0)  # seconds, before each further try


def downloaded(download: Download, sha256: str, folder: Path | None) -> Path:
    local = folder or os.environ.get(FOLDER_VARIABLE)
    path = _in_folder(download, sha256, Path(local)) if local else _from_cache(download, sha256)
    check_hash(path, sha256)
    return path


def _in_folder(download: Download, sha256: str, folder: Path) -> Path:
    """Find the file under its card's name or its own, at any depth. Among namesakes, the hash decides."""
    in_a_clone = download.url.partition(f"/{download.commit}/")[2]
    expected = [path for path in (folder / download.file, folder / in_a_clone) if path.is_file()]
    below = (path for name in (download.file, download.url.rpartition("/")[2]) for path in folder.rglob(name))
    for path in chain(expected, below):
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
            return path
    if expected:
        return expected[0]
    raise UsageError(f"The checkpoint folder {folder} has no {download.file}. Save it there from {download.url}")


def _from_cache(download: Download, sha256: str) -> Path:
    import pooch  # slow to import
    import requests

    cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("robustbench-rl"))
    if not (cache / download.file).exists():
        log.info(f"Downloading {download.url}")
    pooch.get_logger().setLevel(logging.WARNING)

    def fetch() -> Path:
        return Path(pooch.retrieve(download.url, f"sha256:{sha256}", download.file, cache))

    try:
        for pause in _PAUSES:
            try:
                return fetch()
            except requests.RequestException as error:
                if _status_of(error) in range(400, 429):  # asking again would not change the answer
                    raise
                time.sleep(pause)
        return fetch()
    except requests.RequestException as error:
        status = _status_of(error)
        cause = f"the server answered {status}" if status else f"the connection failed ({type(error).__name__})"
        raise UsageError(
            f"Cannot download {download.url}: {cause}. Or save it as {download.file} in a folder, "
            "and pass that folder with --checkpoints."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache {cache}: {error.strerror or error}. Set {CACHE_VARIABLE}."
        ) from None
    except ValueError:
        raise UsageError(f"{download.url} does not have the SHA-256 on its card, so it was discarded.") from None


def _status_of(error: Any) -> int | None:
    return error.response.status_code if error.response is not None else None
