"""The loop that people write first: OpenSlide, a DataLoader with a process a core, and eager PyTorch in FP32.

It is given its tiles, and neither normalises stain nor writes anything, all of which favours it.
"""

from functools import cached_property

import numpy as np
import openslide
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

BATCH = 32


class Tiles(Dataset):
    def __init__(self, slide: str, boxes: list[list[int]], tile_px: tuple[int, int]) -> None:
        self.path, self.boxes, self.tile_px = slide, boxes, tile_px

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        """Each worker opens its own."""
        return openslide.OpenSlide(self.path)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> np.ndarray:
        left, top, right, bottom = self.boxes[index]
        level = self.slide.get_best_level_for_downsample(1.01 * (right - left) / self.tile_px[0])
        size = [round(side / self.slide.level_downsamples[level]) for side in (right - left, bottom - top)]
        region = self.slide.read_region((left, top), level, size).convert("RGB")
        return np.array(region.resize(self.tile_px, Image.Resampling.BILINEAR))


def score(network: torch.nn.Module, batches, device: str) -> np.ndarray:
    with torch.inference_mode():
        return torch.cat([network(batch.to(device, non_blocking=True)) for batch in batches]).cpu().numpy()


def score_slide(network: torch.nn.Module, tiles: Tiles, device: str, workers: int) -> np.ndarray:
    return score(network, DataLoader(tiles, BATCH, num_workers=workers, pin_memory=device == "cuda"), device)
