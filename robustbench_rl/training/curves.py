"""The learning curve's files: curve.csv, and events for TensorBoard."""

import csv
import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically

CurveRow = dict[str, Any]


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise UsageError("--tensorboard needs that extra. In the robustbench-rl folder: pip install '.[tensorboard]'")


class CurveFiles:
    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self._folder, self._events, self._logged = folder, None, 0
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run logs its whole curve again, and TensorBoard drops what the earlier files hold.
            self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=0)

    def write(self, rows: list[CurveRow]) -> None:
        text = io.StringIO()
        if rows:
            writer = csv.DictWriter(text, list(rows[-1]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        write_atomically(self._folder / "curve.csv", text.getvalue())
        if self._events:
            for row in rows[self._logged :]:
                for name, value in row.items():
                    if name != "step" and isinstance(value, int | float):
                        self._events.add_scalar(name, value, row["step"])
            self._logged = len(rows)
            self._events.flush()

    def close(self) -> None:
        if self._events:
            self._events.close()
