"""Sound files and folders of libraries whose networks we cannot rebuild: naming each, with a way to evaluate it."""

from pathlib import Path
from typing import Any

from robustbench_rl.errors import UsageError

_IN_TORCH = "Write its network as a torch module, and pass --model file.py:Class"
_BY_NPZ = f"{_IN_TORCH} --weights FILE.npz, which numpy.savez writes from its arrays under the module's names"
_MSGPACK_MAPS = range(0x81, 0x90)  # the first byte of a small one. A pickle starts with 0x80, or with text.


def refuse_other_file(content: bytes, name: str) -> None:
    suffix = Path(name).suffix.lower()
    if suffix == ".safetensors":
        return
    if suffix == ".onnx" or (content[:1] == b"\x08" and content[2:3] in (b"\x12", b"\x3a")):
        raise UsageError(
            f"{name} is an ONNX model, which gives no gradients. {_BY_NPZ}. onnx.numpy_helper.to_array reads each of "
            "its graph's initializers."
        )
    if suffix == ".msgpack" or (content[0] in _MSGPACK_MAPS and 0xA1 <= content[1:2].ljust(1)[0] <= 0xBF):
        raise UsageError(f"{name} holds Flax parameters, for JAX. {_BY_NPZ}. Transpose each kernel.")
    if suffix in (".keras", ".h5") or content.startswith(b"\x89HDF"):
        raise UsageError(f"{name} is a Keras model. {_BY_NPZ}. Transpose each kernel.")


def refuse_other_pickle(root: Any, name: str) -> None:
    if isinstance(root, dict) and {"torch", "config", "version"} <= root.keys():
        raise UsageError(
            f"{name} is a d3rlpy model, whose scalers and encoders its weights do not describe. If you trust it, write "
            "a function that calls d3rlpy.load_learnable and returns a module from observations to scores. "
            "Pass that with --model file.py:function."
        )


def refuse_rllib_state(root: Any, name: str) -> None:
    if isinstance(root, dict) and ("weights" in root or Path(name).name == "module_state.pkl"):
        raise _rllib(name, name)


def refuse_other_folder(folder: Path) -> None:
    if any((folder / name).exists() for name in ("rllib_checkpoint.json", "algorithm_state.pkl", "policy_state.pkl")):
        states = sorted([*folder.rglob("policy_state.pkl"), *folder.rglob("module_state.pkl")])
        raise _rllib(folder, states[0] if states else "its policy_state.pkl")
    if any(
        next(folder.glob(f"{below}_*METADATA"), None) or next(folder.glob(f"{below}checkpoint"), None)
        for below in ("", "*/")
    ):
        raise UsageError(f"{folder} is a Flax (Orbax) or TensorFlow checkpoint. {_BY_NPZ}. Transpose each kernel.")
    if (folder / "params.json").exists() and next(folder.glob("*.d3"), None):
        raise UsageError(f"{folder} is a d3rlpy log folder. Name one of its .d3 files.")


def _rllib(name: object, weights: object) -> UsageError:
    return UsageError(
        f"{name} is an RLlib checkpoint, whose weights do not say what its network computes. "
        f"{_IN_TORCH} --weights {weights}"
    )
