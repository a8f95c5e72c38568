"""The description of a network that a model card stores. Imports no torch."""

from typing import Literal

from pydantic import PositiveInt

from robustbench_rl.schema import Record

Conv = tuple[PositiveInt, PositiveInt, PositiveInt]  # channels, kernel, stride
Head = Literal["dueling", "plain", "actor-critic"]

NATURE_CONVS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class Architecture(Record):
    obs_shape: tuple[PositiveInt, ...]
    actions: PositiveInt
    head: Head
    convs: tuple[Conv, ...] = ()
    """Unpadded convolutions, each followed by a ReLU."""
    impala: tuple[PositiveInt, ...] = ()
    """Channels of each IMPALA stage."""
    hidden: tuple[PositiveInt, ...] = ()
    """Fully connected layers. A dueling network has the last one once in each stream."""
    inputs: Literal["raw", "centred", "gated"] = "raw"
    """What first happens to an observation: nothing, the layer Centre or the layer Gate."""
