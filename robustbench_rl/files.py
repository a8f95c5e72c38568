"""Output folders: one writer at a time, and files that are never seen half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from robustbench_rl.errors import RunError, UsageError

# The file by which each kind of output folder is known.
MANIFESTS = {
    "run.json": "an evaluation",
    "train.json": "a training run",
    "curriculum.json": "a curriculum",
    "leaderboard.json": "a merged leaderboard",
}


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Mend that, then run the same command to go on."
        ) from None


@contextmanager
def claim_folder(folder: Path, manifest: str) -> Iterator[None]:
    """Create `folder` and hold it against other runs. The lock ends with the process."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except Timeout:
        raise UsageError(f"{folder} is in use by another run. Wait for it to end, or choose another --out.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to the output folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        for name, kind in MANIFESTS.items():
            if name != manifest and (folder / name).exists():
                raise UsageError(f"{folder} holds {kind}. Choose another --out.")
        yield
    finally:
        lock.release()
