"""Mixed precision, where it is faster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def half_format(device: torch.device) -> torch.dtype | None:
    """The 16-bit format in which this device is faster than in 32 bits, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # PyTorch has long had no public test
    return torch.bfloat16 if has_bfloat16 and has_bfloat16() else None


@contextmanager
def mixed_precision(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Autocast, except for trained depthwise convolutions on a CPU, whose gradients are 5 to 50 times slower in it."""
    dtype = half_format(device)
    with torch.autocast(device.type, dtype, enabled=dtype is not None), ExitStack() as hooks:
        for module in network.modules() if dtype and device.type == "cpu" else ():
            if isinstance(module, nn.Conv2d) and module.groups > 1 and module.weight.requires_grad:
                hooks.enter_context(module.register_forward_pre_hook(_leave_autocast))
                hooks.enter_context(module.register_forward_hook(_return_to_autocast))
        yield


def _leave_autocast(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    torch.set_autocast_enabled("cpu", False)
    return inputs[0].float()


def _return_to_autocast(_module: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
    torch.set_autocast_enabled("cpu", True)
    return output.bfloat16()
