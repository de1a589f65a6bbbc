"""PyTorch: on CUDA in half precision and channels last, or through the same steps on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import torch

from wsi_engine.backends.base import GpuMemoryError, Precision
from wsi_engine.backends.batching import SLOTS, Collect, Launch, batch_for
from wsi_engine.common.arrays import Floats, Pixels
from wsi_engine.errors import BackendError, explain
from wsi_engine.model import Model
from wsi_engine.model.networks import load_network

_CPU_BATCH = 4
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED")
"""As PyTorch and CUDA say it, and as cuDNN and cuBLAS do."""


class TorchDevice:
    def __init__(self, model: Model, precision: Precision, *, on_gpu: bool) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise BackendError(
                f"PyTorch {torch.__version__} cannot use this GPU. Install a build for a CUDA that the driver "
                "supports (`nvidia-smi` shows which) from pytorch.org, or use --backend onnx."
            )
        self.precision = precision
        self.max_batch = batch_for(model.card) if on_gpu else min(_CPU_BATCH, batch_for(model.card))
        self._card, self._on_gpu = model.card, on_gpu
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._network = load_network(model)
        self._network.classify = _in_fp32(self._network.classify)  # type: ignore[method-assign,assignment]
        try:
            self._network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            place = torch.cuda.get_device_name() if on_gpu else "the CPU"
        except RuntimeError as error:
            raise BackendError(
                f"PyTorch cannot put the model on the GPU: {explain(error)[:300]}. "
                "Check `nvidia-smi`, or use --backend onnx."
            ) from error
        self.description = f"PyTorch {torch.__version__} in {precision.upper()} on {place}"

    @contextmanager
    def buffers(self, batch: int) -> Iterator[Launch]:
        streams = torch.get_device_module(self._device)
        try:
            yield self._launcher(batch)
        except RuntimeError as error:
            if any(words in str(error) for words in _OUT_OF_MEMORY):
                raise GpuMemoryError(explain(error)) from error
            raise
        finally:
            streams.synchronize()

    def _launcher(self, batch: int) -> Launch:
        card, streams = self._card, torch.get_device_module(self._device)
        shape = (batch, card.tile_height_px, card.tile_width_px, 3)
        slots = cycle(
            [
                (
                    torch.empty(shape, dtype=torch.uint8, pin_memory=self._on_gpu),
                    torch.zeros(shape, dtype=torch.uint8, device=self._device),
                    torch.empty((batch, *card.output_shape), dtype=torch.float32, pin_memory=self._on_gpu),
                )
                for _ in range(SLOTS)
            ]
        )
        uploads = streams.Stream()
        streams.synchronize()  # the weights and the zeros are in place before another stream comes near them

        def launch(tiles: Sequence[Pixels]) -> Collect:
            (pinned, pixels, results), count = next(slots), len(tiles)
            np.stack(tiles, out=pinned.numpy()[:count])
            with streams.stream(uploads):
                pixels[:count].copy_(pinned[:count], non_blocking=True)
            streams.current_stream().wait_stream(uploads)
            # cuDNN plans anew for every size of batch, so there are few: the rows beyond hold earlier tiles.
            padded = 1 << (count - 1).bit_length()
            results[:count].copy_(self._forward(pixels[:padded])[:count], non_blocking=True)
            done = torch.cuda.Event(blocking=True) if self._on_gpu else torch.cpu.Event()  # sleeps, rather than spins
            done.record()

            def collect() -> Floats:
                done.synchronize()
                return results.numpy()[:count]

            return collect

        return launch

    def _forward(self, tiles: torch.Tensor) -> torch.Tensor:
        """TF32, cuDNN's default, has no more digits than FP16, so it is off."""
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            torch.autocast(self._device.type, torch.float16, enabled=self.precision == "fp16"),
        ):
            results: torch.Tensor = self._network(tiles)
        return results


def _in_fp32(layer: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Keep a network's last layer out of autocast, whatever its `forward` does before and after."""

    def call(features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return layer(features.float())

    return call
