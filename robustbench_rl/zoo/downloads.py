"""Published checkpoints: from a local folder if the user names one, or else downloaded once and cached."""

import logging
import os
from pathlib import Path

import pooch
import requests

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.cards import Download

log = logging.getLogger(__name__)

CACHE_VARIABLE = "ROBUSTBENCH_RL_CACHE"
FOLDER_VARIABLE = "ROBUSTBENCH_RL_CHECKPOINTS"


def fetch(download: Download, sha256: str, folder: Path | None) -> Path:
    if local := folder or os.environ.get(FOLDER_VARIABLE):
        in_a_clone = download.url.partition(f"/{download.commit}/")[2]
        for path in (Path(local, download.file), Path(local, in_a_clone)):
            if path.is_file():
                return path
        raise UsageError(f"The checkpoint folder {local} has no {download.file}. Save it there from {download.url}")
    cache = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("robustbench-rl"))
    if not (cache / download.file).exists():
        log.info(f"Downloading {download.url}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        return Path(pooch.retrieve(download.url, f"sha256:{sha256}", download.file, cache))
    except requests.RequestException as error:
        status = error.response.status_code if error.response is not None else None
        cause = f"the server answered {status}" if status else "no network connection to the server"
        raise UsageError(
            f"Cannot download {download.url}: {cause}. Or save it as {download.file} in a folder, "
            "and pass that folder with --checkpoints."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot write to the cache {cache}: {error.strerror}. Set {CACHE_VARIABLE}.") from None
    except ValueError:
        raise UsageError(f"{download.url} does not have the SHA-256 on its card, so it was discarded.") from None
