"""Many slides with one model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.guarded import process
from wsi_engine.pipeline.lanes import in_lanes
from wsi_engine.pipeline.publish import ANALYSE
from wsi_engine.pipeline.run import Progress, no_progress
from wsi_engine.pipeline.storing import TILE, Tiled
from wsi_engine.slide.sources import Source
from wsi_engine.storage.listings import Catalogue
from wsi_engine.storage.output_folder import SlideFolder, prepare_output
from wsi_engine.summary import Summary


def slide_folders(root: Path, sources: Sequence[Source]) -> dict[Source, SlideFolder]:
    """Where two slides of a batch share a name, neither has it to itself, whichever ends first."""
    prepare_output(root)
    names = Counter(source.name.casefold() for source in sources if source.looks_like_slide)
    return {source: SlideFolder(root, source, shared_name=names[source.name.casefold()] > 1) for source in sources}


def run_batch(engine: Engine, sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[Summary]:
    """Analyse each slide that is not finished already, and give every summary in the order of `sources`."""
    folders = slide_folders(engine.options.output_dir, sources)
    catalogue = Catalogue(engine.options.output_dir)

    def tick(ended: bool) -> None:
        if ended:
            catalogue.note_change()
        catalogue.refresh(now=False)

    try:
        yield from in_lanes(
            engine, sources, lambda source: process(ANALYSE, engine, source, folders[source], progress), tick
        )
    except BaseException:
        catalogue.note_change()  # a slide may have ended while the run was stopping
        raise
    finally:
        catalogue.refresh()


def tile_batch(engine: Engine, sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[Tiled]:
    """Write a tile store into each slide's folder."""
    folders = slide_folders(engine.options.output_dir, sources)
    yield from in_lanes(engine, sources, lambda source: process(TILE, engine, source, folders[source], progress))
