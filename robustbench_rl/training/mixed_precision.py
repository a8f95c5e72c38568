"""Updates in bfloat16. The weights, the scores, the values and the losses stay in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.accel.fused_trunk import FusedTrunk, Layer
from robustbench_rl.networks.network import Network


@contextmanager
def in_bfloat16(owner: nn.Module) -> Iterator[None]:
    """For every Network within `owner`, on a CPU. Only for losses that need neither bounds nor attacks."""
    networks = [each for each in owner.modules() if isinstance(each, Network)]
    streams = [stream for network in networks for stream in (network.head, network.value) if stream is not None]
    with ExitStack() as stack:
        for network in networks:
            if network.architecture.convs and not network.architecture.impala:
                stack.callback(setattr, network, "trunk", network.trunk)
                layers = [layer for layer in network.trunk if isinstance(layer, Layer)]
                network.trunk = nn.Sequential(*network.input_layers(), FusedTrunk(layers))
        for stream in streams:
            stack.enter_context(stream[-1].register_forward_hook(_again_in_float32))
        # In PyTorch 2.6, a weight that was cached under no_grad gets no gradient afterwards.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            yield


def _again_in_float32(layer: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """bfloat16 cannot hold the small gaps between scores."""
    with torch.autocast("cpu", enabled=False):
        return F.linear(inputs[0].float(), layer.weight, layer.bias)
