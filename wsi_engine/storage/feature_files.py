"""Reading an `.h5` file of tile embeddings: one of ours, or one that TRIDENT, CLAM or STAMP wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wsi_engine.common.arrays import Floats
from wsi_engine.errors import SlideError, explain
from wsi_engine.model.card import MAX_FEATURES
from wsi_engine.model.embedding import Embedding
from wsi_engine.outputs.features import MPP_AT_1X
from wsi_engine.slide.fingerprint import fingerprint
from wsi_engine.summary import Scope

_DATASETS = ("features", "feats")


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5")


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    tiles: int
    embedding: Embedding
    scope: Scope
    checksum: str
    """Of the slide, where the file states it, and else of the file itself."""
    review_reasons: tuple[str, ...]
    """Those of the run that wrote it, such as ink over the tissue."""

    @classmethod
    def open(cls, path: Path) -> "FeatureFile":
        """Raises SlideError unless it holds the features of a slide that was read whole."""
        with _dataset(path) as data:
            file = data.file
            about = _plain({**(file["coords"].attrs if "coords" in file else {}), **data.attrs, **file.attrs})
            if about.get("status", "ok") not in ("ok", "no_tissue"):
                raise SlideError(f"{path}: its slide was not read whole. Copy the slide again, and embed that.")
            tile_px, mpp = about.get("patch_size") or about.get("tile_size_px"), None
            if magnification := about.get("target_magnification"):
                mpp = MPP_AT_1X / float(magnification)
            elif tile_px and "tile_size_um" in about:
                mpp = float(about["tile_size_um"]) / float(tile_px)
            embedding = Embedding(
                features=data.shape[1],
                encoder=about.get("encoder") or about.get("extractor"),
                encoder_sha256=about.get("encoder_sha256") or None,
                tile_px=tile_px,
                mpp=mpp and round(mpp, 9),
                stain=about.get("stain"),
            )
            scope = next((each for each in ("scene", "image", "roi") if each == about.get("scope")), "slide")
            checksum = str(about.get("slide_checksum") or fingerprint([path]))
            reasons = tuple(str(about.get("review_reasons", "")).split())
            return cls(path, len(data), embedding, scope, checksum, reasons)  # type: ignore[arg-type]

    def read(self, tiles: slice) -> Floats:
        with _dataset(self.path) as data:
            values = np.asarray(data[tiles], np.float32)
        if not np.isfinite(values).all():
            raise SlideError(f"{self.path}: holds features that are not finite numbers. Embed the slide again.")
        return values


@contextmanager
def _dataset(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with path.open("rb") as content, h5py.File(content) as file:
            data = next((file[name] for name in _DATASETS if name in file), None)
            if not (isinstance(data, h5py.Dataset) and data.ndim == 2 and 0 < data.shape[1] <= MAX_FEATURES):
                raise ValueError(f"it has no dataset `features` or `feats` of shape (tiles, up to {MAX_FEATURES})")
            yield data
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise SlideError(
            f"{path}: cannot be read as features ({explain(error)[:200]}). Check the path, or embed the slide again."
        ) from error


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        name: value.item() if np.size(value) == 1 and hasattr(value, "item") else value
        for name, value in attributes.items()
    }
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in values.items()
    }
