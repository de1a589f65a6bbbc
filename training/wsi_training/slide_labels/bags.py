"""A table of labelled slides as bags: the features of each slide's tiles, all made in one way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Floats, Indices
from wsi_engine.common.names import FEATURES
from wsi_engine.errors import SlideError, UsageError
from wsi_engine.model import Model
from wsi_engine.model.embedding import Embedding
from wsi_engine.options import Options
from wsi_engine.pipeline import run_batch
from wsi_engine.slide.sources import find_one
from wsi_engine.storage.feature_files import FeatureFile
from wsi_training.data.labels import Example
from wsi_training.progress import say, stage

_NUMBERS_AT_ONCE = 4_000_000
_MAX_LISTED = 5


def embed_slides(
    examples: Sequence[Example], encoder: Model, folder: Path, mpp: float | None
) -> dict[Example, list[FeatureFile]]:
    """Each slide's files: one for each of its scenes. What `folder` holds already is not embedded again."""
    sources = {example: replace(find_one(example.path), mpp=example.mpp) for example in examples}
    if len({source.path for source in sources.values()}) < len(sources):
        raise UsageError("Two rows of the table name files of one slide. Keep one row for each slide.")
    say(f"Embedding {len(sources)} slides with {encoder.card.name}, into {folder}")
    options = Options(output=folder, model=encoder.reference, mpp=mpp, stain=encoder.card.stain.method)
    files, errors = defaultdict[str, list[FeatureFile]](list), []
    with stage("Embedding") as report:
        for summary in run_batch(options, list(sources.values())):
            if summary.is_whole:
                files[summary.slide].append(FeatureFile.open(Path(summary.output, FEATURES)))
            else:
                errors.append(str(summary.error))
            report(len(files), len(sources), "")
    if errors:  # to leave them out in silence would bias the figures
        raise SlideError(
            f"{len(errors)} slides cannot be trained on. Correct them or remove their rows; the others' features are "
            f"kept. {' '.join(errors[:_MAX_LISTED])}"
        )
    return {example: files[str(source.path)] for example, source in sources.items()}


def common_embedding(files: Sequence[FeatureFile]) -> Embedding:
    """All that the files state of how they were made. Raises UsageError if they disagree."""
    common = files[0].embedding
    for file in files:
        if differences := list(file.embedding.differences(common)):
            raise UsageError(
                f"{file.path}: was made with {'; '.join(differences)} as the files before it were. "
                "Embed all the slides in one way."
            )
        common = common.completed(file.embedding)
    return common


@dataclass(frozen=True)
class Bags:
    """Every tile's standardised features, in one array on the disk."""

    tiles: NDArray[np.float16]
    starts: Indices
    """Of each bag in `tiles`, and the end of the last."""
    means: Floats
    """(bags, features), standardised too."""
    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, bags: Sequence[Sequence[FeatureFile]], scratch: Path) -> "Bags":
        """Each bag has the same weight in the centre and the spread, however many tiles it has."""
        sizes = [sum(file.tiles for file in bag) for bag in bags]
        moments = np.zeros((2, len(bags), bags[0][0].embedding.features))
        with stage("Reading") as report:
            for index, bag in enumerate(bags):
                for part in _parts(bag):
                    moments[:, index] += [part.sum(axis=0, dtype=float), np.square(part, dtype=float).sum(axis=0)]
                report(index + 1, len(bags), "")
        means, squares = moments / np.array(sizes)[:, None]
        centre = means.mean(axis=0)
        spread = np.sqrt(np.maximum(squares.mean(axis=0) - centre**2, 0))
        # A feature that hardly varies here must not be blown up on a slide where it does.
        spread = np.maximum(spread, 0.1 * spread.mean() or 1)
        tiles, at = np.memmap(scratch, np.float16, "w+", shape=(sum(sizes), len(centre))), 0
        for part in (part for bag in bags for part in _parts(bag)):
            tiles[at : at + len(part)] = ((part - centre) / spread).clip(-1e4, 1e4)
            at += len(part)
        floats = (each.astype(np.float32) for each in ((means - centre) / spread, centre, spread))
        return cls(np.asarray(tiles), np.cumsum([0, *sizes]), *floats)

    def read(self, bag: int, part: slice) -> Floats:
        return self.tiles[self.starts[bag] : self.starts[bag + 1]][part].astype(np.float32)

    @property
    def sizes(self) -> Indices:
        return np.diff(self.starts)


def _parts(bag: Sequence[FeatureFile]) -> Iterator[Floats]:
    for file in bag:
        step = _NUMBERS_AT_ONCE // file.embedding.features
        for start in range(0, file.tiles, step):
            yield file.read(slice(start, start + step))
