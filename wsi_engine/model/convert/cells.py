"""Where a segmenter's output lies in its input, and how it is pooled into the cells of a map."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import UsageError
from wsi_engine.model.convert.facts import Facts

_MIN_CELL_UM = 8
"""About one nucleus. Finer cells add little to a slide's heatmap, and their number grows with the square."""
_MAX_DEFAULT_MARGIN_PX = 64
_SHIFT_PX = 32
"""Most networks downsample by this much at most, so that their output moves with the input but is not changed."""


@dataclass(frozen=True)
class Span:
    """A map's geometry along one axis."""

    kept: range
    """The pixels of the network's output that are pooled into cells."""
    network_input: range
    """The pixels of the card's tile that the network is given."""
    tile_px: int


@dataclass(frozen=True)
class Cells:
    """The card's tile is a whole number of cells, so it can be a little larger than the network's input."""

    stride_px: int
    cell_px: int
    margin_px: int
    x: Span
    y: Span

    def pad_tiles(self, tiles: Pixels) -> Pixels:
        """From the network's inputs, (tiles, height, width, 3), to tiles of the card's size that hold them."""
        sides = [(span.network_input.start, span.tile_px - span.network_input.stop) for span in (self.y, self.x)]
        return np.pad(tiles, [(0, 0), *sides, (0, 0)])

    def pool(self, outputs: NDArray[np.float64]) -> NDArray[np.float64]:
        """From the network's (tiles, rows, columns, classes) to cells. Those of the margin repeat their neighbours."""
        side, margin = self.cell_px // self.stride_px, self.margin_px // self.cell_px
        kept = outputs[:, self.y.kept][:, :, self.x.kept]
        means = kept.reshape(len(kept), -1, side, len(self.x.kept) // side, side, kept.shape[3]).mean(axis=(2, 4))
        return np.pad(means, [(0, 0), (margin, margin), (margin, margin), (0, 0)], mode="edge")


def plan_cells(facts: Facts, output_px: tuple[int, int], stride_px: int) -> Cells:
    """Lay cells over an output of this width and height, which is centred on the network's input."""
    assert facts.tile and facts.mpp
    unseen = [side - stride_px * output for side, output in zip(facts.tile, output_px, strict=True)]
    if min(unseen) < 0:
        raise UsageError(
            f"An output of {output_px[0]}x{output_px[1]} px at a stride of {stride_px} is larger than the tile. "
            "Check --stride, and give a --tile that is a multiple of it."
        )
    margin = facts.margin
    if margin is None:  # a network without padding has already dropped the pixels that lack context
        margin = 0 if min(unseen) else min(min(facts.tile) // 8, _MAX_DEFAULT_MARGIN_PX)
    usable = [side - max(2 * margin, lost) for side, lost in zip(facts.tile, unseen, strict=True)]
    cell = facts.cell or stride_px
    while not facts.cell and cell * facts.mpp < _MIN_CELL_UM and 2 * cell <= min(usable):
        cell *= 2
    if cell % stride_px:
        raise UsageError(f"--cell {cell}: is not a multiple of the network's stride, {stride_px} px. Give one that is.")
    if cell > min(usable):
        raise UsageError(f"A margin of {margin} px leaves no cell of {cell} px. Lower --margin or --cell.")
    kept_px = [length - length % cell for length in usable]
    firsts = [(output - kept // stride_px) // 2 for output, kept in zip(output_px, kept_px, strict=True)]
    before = [lost // 2 + first * stride_px for lost, first in zip(unseen, firsts, strict=True)]
    after = [side - kept - start for side, kept, start in zip(facts.tile, kept_px, before, strict=True)]
    margin = cell * math.ceil(max(*before, *after) / cell)
    x, y = (
        Span(range(first, first + kept // stride_px), range(margin - start, margin - start + side), kept + 2 * margin)
        for side, kept, first, start in zip(facts.tile, kept_px, firsts, before, strict=True)
    )
    return Cells(stride_px, cell, margin, x, y)


def measure_stride(
    score: Callable[[Pixels], NDArray[np.float64]], tiles: Pixels, outputs: NDArray[np.float64]
) -> int | None:
    """How many input pixels lie between two of the output, or None if that is unclear.

    Sizes do not tell: an output of half the width may cover the whole input, or only its middle. So a tile is
    shifted, and the stride is the one by which the output follows. `outputs` are the tiles' results from `score`.
    """
    if outputs.shape[1:3] == tiles.shape[1:3]:
        return 1
    varied = outputs.std(axis=(1, 2)).sum(axis=1).argmax()
    tile, output = tiles[varied], outputs[varied]
    width, columns = tile.shape[1], output.shape[1]
    spread = np.abs(output - output.mean(axis=(0, 1))).mean()
    if not spread > 1e-6 * np.abs(output).max() or columns < 4:
        return None
    mismatches = {}
    for stride in {max(1, width // columns), *(2**power for power in range(7))}:
        if stride == 1 or stride * (columns - 1) < width:
            steps = max(1, min(_SHIFT_PX // stride, columns // 2))
            moved = score(np.roll(tile, steps * stride, axis=1))
            mismatches[stride] = np.abs(moved[:, steps:] - output[:, :-steps]).mean() / spread
    best, *others = sorted(mismatches, key=mismatches.__getitem__)
    return best if 2 * mismatches[best] < min([1, *(mismatches[other] for other in others)]) else None
