"""Random play, kept on disk in pieces so that a resumed run need not play it again."""

import io
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically
from robustbench_rl.play.training_games import RandomActions, VectorEnv
from robustbench_rl.specs.migrate import migrated, stamped


class Rollouts(NamedTuple):
    """Steps of random play, each field as [T, N]. `ended` marks the steps after which a new episode starts."""

    obs: NDArray[Any]
    action: NDArray[np.int64]
    reward: NDArray[np.float32]
    ended: NDArray[np.bool_]

    @classmethod
    def play(cls, envs: VectorEnv, actions: RandomActions, length: int) -> "Rollouts":
        rows = []
        for _ in range(length):
            obs, action = envs.obs, actions.draw(share=1)
            step = envs.step(action)
            rows.append((obs, action, step.reward, step.ended))
        piece = cls(*map(np.stack, zip(*rows, strict=True)))
        piece.ended[-1] = True  # a resumed run has other games
        return piece

    def write(self, path: Path) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **stamped("rollouts", self._asdict()))
        write_atomically(path, content.getvalue())

    @classmethod
    def read(cls, paths: list[Path], length: int) -> "Rollouts":
        """The pieces end to end, `length` rows in all. Only one is unpacked at a time."""
        whole, row = list[NDArray[Any]](), 0
        for path in paths:
            try:
                with np.load(path, allow_pickle=False) as file:
                    migrated("rollouts", {"format": int(file["format"])}, path)
                    piece = [file[name] for name in cls._fields]
            except (OSError, EOFError, KeyError, zipfile.BadZipFile):
                raise UsageError(f"{path} is missing or damaged. Choose another --out to start again.") from None
            whole = whole or [np.empty((length, *part.shape[1:]), part.dtype) for part in piece]
            for target, part in zip(whole, piece, strict=True):
                target[row : row + len(part)] = part
            row += len(piece[0])
        return cls(*whole)
