"""`features.h5`: an embedding for each tile, laid out as TRIDENT writes it and CLAM reads it."""

from pathlib import Path, PurePath

from wsi_engine.analysis.record import Analysis
from wsi_engine.common.text import encodable
from wsi_engine.outputs.words import slide_name

_NUMBERS_AT_ONCE = 4_000_000
MPP_AT_1X = 10


def write_features(analysis: Analysis, path: Path) -> None:
    """`coords` are the tiles' top left corners, in canvas pixels."""
    import h5py

    summary, card, grid, tiles = analysis.summary, analysis.card, analysis.tiles.grid, analysis.tiles.tiles
    frame, name = grid.frame, PurePath(slide_name(summary).split("/")[0]).stem
    with h5py.File(path, "w") as file:
        file.attrs.update(status=summary.status, scope=summary.scope, stain=summary.settings.stain)
        file.attrs["encoder_sha256"] = summary.model.encoder_sha256 or ""
        file.attrs["slide_checksum"] = summary.file.fingerprint if summary.file else ""
        # Without a head's own doubt, which says nothing of the features.
        file.attrs["review_reasons"] = " ".join(code for code in summary.review_reasons if code != "weak_evidence")
        coords = file.create_dataset("coords", data=grid.slide_boxes(tiles)[:, :2] + frame.bounds[:2])
        coords.attrs.update(
            name=name,
            patch_size=card.tile_width_px,
            patch_size_level0=round(grid.x.tile_px * frame.step_x),
            overlap=grid.x.tile_px - grid.x.stride_px,
            # Not rounded to an objective's power: readers take a tile's size at level 0 from the ratio of the two.
            level0_magnification=MPP_AT_1X / card.mpp * frame.step_x,
            target_magnification=MPP_AT_1X / card.mpp,
            level0_width=frame.bounds.right,
            level0_height=frame.bounds.bottom,
        )
        features = file.create_dataset("features", (len(tiles), card.channels), "f4")
        features.attrs.update(name=name, encoder=encodable(card.embedding().encoder or ""))
        step = _NUMBERS_AT_ONCE // card.channels
        for start in range(0, len(tiles), step):
            features[start : start + step] = analysis.read(tiles[start : start + step])
