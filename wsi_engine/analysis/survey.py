"""What one look over a slide finds, whatever the model. It is saved with the result, and in tile stores."""

import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import simplejpeg
from pydantic import BaseModel, ConfigDict

from wsi_engine.common.arrays import Mask, Pixels, Rgb
from wsi_engine.common.files import atomic
from wsi_engine.geometry.grid import Box, Frame
from wsi_engine.slide.mosaic import Losses
from wsi_engine.slide.scale import ScaleSource

MAX_IMAGE_MM2 = 1.0
ARTEFACTS = {"ink": "under ink", "out_of_focus": "out of focus", "folded": "folded", "bubble": "under a bubble"}
"""Why tissue cannot be judged: the code of each reason, and its words."""
_MASKS = ("tissue", "ink", "inked_tissue")


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str = ""
    """A hash of the slide's files and of the scale that was given for it."""
    frame: Frame
    """Of level 0: the bounds and the scale."""
    scale_source: ScaleSource
    plain: bool
    glass_rgb: Rgb
    looks_like_he: bool | None
    """None where there is no tissue."""
    other_stain: str | None = None
    """Why it is plainly not H&E."""
    losses: Losses
    doubts: tuple[str, ...]
    """Sentences on why a person should look, though nothing is known to be wrong."""
    notes: tuple[str, ...] = ()
    """Sentences on how the file was read."""
    is_scene: bool = False
    """Whether it is one of several scans in its file."""

    @property
    def is_one_field(self) -> bool:
        """A plain picture as small as the papers' is judged whole, not region by region."""
        return self.plain and not self.is_scene and self.frame.area_mm2 <= MAX_IMAGE_MM2


@dataclass(frozen=True)
class Survey:
    """The picture and the masks each span the slide's bounds. The masks share one scale."""

    facts: Facts
    picture: Pixels
    tissue: Mask
    ink: Mask
    """Pen, margin ink and coverslip edges, which are left out."""
    inked_tissue: Mask
    jpeg: bytes = field(default=b"", repr=False)
    """The picture as it is saved. A survey's picture is decoded from this, so that saving it changes no output."""
    artefacts: Mapping[str, Mask] = field(default_factory=dict)
    """Tissue that is not in `tissue`, since it cannot be judged; by those of the `ARTEFACTS` that were found."""

    @property
    def hidden(self) -> dict[str, Mask]:
        """All tissue that cannot be judged, by kind."""
        return {"ink": self.inked_tissue, **self.artefacts}

    def with_losses(self, losses: Losses) -> "Survey":
        return replace(self, facts=self.facts.model_copy(update={"losses": Losses.union([self.facts.losses, losses])}))

    def area_mm2(self, mask: Mask) -> float:
        return np.count_nonzero(mask) / mask.size * self.facts.frame.area_mm2

    def place(self, box: Box, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Index all that a box of canvas pixels touches, in a picture or mask of this shape."""
        bounds = self.facts.frame.bounds
        inside = box.intersect(bounds).moved(-bounds.left, -bounds.top)
        if inside.is_empty:
            return slice(0), slice(0)
        x, y = shape[1] / bounds.width, shape[0] / bounds.height
        rows = slice(int(inside.top * y), math.ceil(inside.bottom * y))
        return rows, slice(int(inside.left * x), math.ceil(inside.right * x))

    def mask_of(self, boxes: Iterable[Box]) -> Mask:
        mask = np.zeros_like(self.tissue)
        for box in boxes:
            mask[self.place(box, mask.shape)] = True
        return mask

    def save(self, path: Path) -> None:
        masks = {name: np.packbits(getattr(self, name)) for name in _MASKS}
        masks |= {f"artefact_{kind}": np.packbits(mask) for kind, mask in self.artefacts.items()}
        facts = np.frombuffer(self.facts.model_dump_json().encode(), np.uint8)
        jpeg = np.frombuffer(self.jpeg or encode_picture(self.picture), np.uint8)
        with atomic(path) as temporary:
            np.savez_compressed(temporary, allow_pickle=False, facts=facts, jpeg=jpeg, shape=self.tissue.shape, **masks)

    @classmethod
    def load(cls, path: Path) -> "Survey":
        """May raise any of `wsi_engine.common.files.UNREADABLE`."""
        with np.load(io.BytesIO(path.read_bytes())) as saved:
            shape = tuple(saved["shape"])

            def unpack(name: str) -> Mask:
                return np.unpackbits(saved[name], count=math.prod(shape)).reshape(shape).view(bool)

            masks = {name: unpack(name) for name in _MASKS}
            artefacts = {kind: unpack(name) for kind in ARTEFACTS if (name := f"artefact_{kind}") in saved}
            jpeg = saved["jpeg"].tobytes() if "jpeg" in saved else b""  # a tile store of version 1 has plain pixels
            picture = simplejpeg.decode_jpeg(jpeg) if jpeg else saved["picture"]
            facts = Facts.model_validate_json(saved["facts"].tobytes())
            return cls(facts, picture, jpeg=jpeg, artefacts=artefacts, **masks)


def encode_picture(picture: Pixels) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=92, colorsubsampling="444"))


def is_stained(pixels: Pixels, glass_rgb: Rgb) -> Mask:
    """Plainly darker than the glass, unlike the lumina and fat that a tissue mask also holds."""
    return np.asarray(pixels.min(axis=-1) < 0.8 * min(glass_rgb))
