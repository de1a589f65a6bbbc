"""The pixels in which quality control measures the texture of tissue."""

from collections.abc import Sequence

from wsi_engine.common.arrays import Floats, Pixels, Rgb
from wsi_engine.execution.mapping import Map
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.slide.base import LEVEL_TOLERANCE, Reader
from wsi_engine.slide.mosaic import Losses, Mosaic
from wsi_engine.tissue.texture import CELL_PX, TEXTURE_MPP, measure_texture


class TextureReader:
    """Reads boxes of an overview again in more detail, but never in more than the file has."""

    def __init__(self, reader: Reader, frame: Frame, overview: Pixels, glass_rgb: Rgb, each: Map) -> None:
        """`frame` is that of level 0."""
        step_x, step_y = frame.bounds.width / overview.shape[1], frame.bounds.height / len(overview)
        most = min(step_x, step_y, step_x * frame.mpp_x / TEXTURE_MPP)
        self._zoom = max(1, int(most * LEVEL_TOLERANCE))
        self._frame = Frame(frame.bounds, frame.mpp_x, frame.mpp_y, step_x / self._zoom, step_y / self._zoom)
        self._reader, self._glass_rgb, self._each = reader, glass_rgb, each
        self.losses = Losses()

    def measure(self, boxes: Sequence[Box]) -> list[Floats]:
        Mosaic(self._reader).prefetch(self._frame, (box.scaled(self._zoom, self._zoom) for box in boxes))
        results = list(self._each(self._measure, boxes))
        self.losses = Losses.union([self.losses, *(losses for _, losses in results)])
        return [texture for texture, _ in results]

    def _measure(self, box: Box) -> tuple[Floats, Losses]:
        mosaic = Mosaic(self._reader, self._glass_rgb)
        pixels = mosaic.read(self._frame, box.scaled(self._zoom, self._zoom))
        return measure_texture(pixels, CELL_PX * self._zoom, self._glass_rgb), mosaic.losses
