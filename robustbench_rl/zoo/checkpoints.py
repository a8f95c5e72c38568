"""Reading weights from a file without running anything in it."""

import hashlib
import io
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from robustbench_rl.errors import UsageError

MAX_CHECKPOINT_BYTES = 1 << 30
ACTION_COUNT = "action count"  # an extra entry, for formats whose weights do not show it
_WRAPPER_KEYS = ("model_state_dict", "state_dict")


def file_hash(path: Path) -> str:
    """The file's SHA-256, after the checks that every checkpoint must pass."""
    try:
        size = path.stat().st_size
        if size == 0:
            raise UsageError(f"{path} is empty. Copy or download it again.")
        if size > MAX_CHECKPOINT_BYTES:
            raise UsageError(f"{path} is larger than the 1 GiB limit for checkpoints. Save only the weights.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            content = safetensors.torch.load(file.read()) if path.suffix == ".safetensors" else _torch_load(file, path)
    except UsageError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(
                f"{path} is a pickle that would run code ({named[1]}), so it was not loaded. "
                "If you trust it, load it yourself and save only its state_dict()."
            ) from None
        raise UsageError(f"{path} is cut off, damaged or not a checkpoint. Copy or download it again.") from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPER_KEYS if key in content), content)
    tensors = {str(k): v for k, v in content.items() if isinstance(v, Tensor)} if isinstance(content, Mapping) else {}
    if not tensors:
        raise UsageError(f"{path} holds no weights. Save the network's state_dict().")
    if sum(value.numel() for value in tensors.values()) * 4 > MAX_CHECKPOINT_BYTES:
        raise UsageError(f"{path} unpacks to more than the 1 GiB limit for checkpoints.")
    for key, value in tensors.items():
        if not value.isfinite().all():
            raise UsageError(f"{path} has NaN or infinity in {key}. Its training diverged; use an earlier checkpoint.")
    return tensors


def _torch_load(file: IO[bytes], path: Path) -> Any:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_CHECKPOINT_BYTES:
                raise UsageError(f"{path} unpacks to more than the 1 GiB limit for checkpoints.")
            if archive.testzip():
                raise zipfile.BadZipFile
            if {"policy.pth", "data"} <= set(archive.namelist()) and not isinstance(file, io.BytesIO):
                return _stable_baselines(archive, path)
    file.seek(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(file, weights_only=True, map_location="cpu")


def _stable_baselines(archive: zipfile.ZipFile, path: Path) -> dict[str, Tensor]:
    """The member `data` is JSON with pickles inside. Only its plain fields are read."""
    data = json.loads(archive.read("data"))
    if str(data.get("policy_kwargs", {}).get("normalize_images")) == "False":
        raise UsageError(f"{path} scales its images in a way that it does not record. Pass --model file.py:function.")
    weights: dict[str, Tensor] = _torch_load(io.BytesIO(archive.read("policy.pth")), path)
    return weights | {ACTION_COUNT: torch.tensor(int(data["action_space"].get("n", 0)))}
