"""`wsi-engine tile` for one slide: a tile store into its folder, or the reason why there is none."""

from dataclasses import dataclass
from pathlib import Path

from wsi_engine.common.names import STORE_NAME
from wsi_engine.errors import NotASlideError
from wsi_engine.pipeline.failures import as_ours, status_of
from wsi_engine.pipeline.guarded import Errand
from wsi_engine.pipeline.run import Stages
from wsi_engine.pipeline.summarise import find_damage, incomplete_error
from wsi_engine.storage.output_folder import SlideFolder
from wsi_engine.summary import Status


@dataclass(frozen=True)
class Tiled:
    """What became of a slide that was to be tiled."""

    slide: Path
    status: Status
    store: Path | None = None
    error: str | None = None


def _store(stages: Stages, folder: SlideFolder) -> Tiled:
    from wsi_engine.pipeline.tiling import tile

    path = stages.source.path
    if stages.source.is_store:
        raise NotASlideError(f"{path}: is a tile store already. Score it with `wsi-engine run`.")
    plan = tile(stages, stages.plan(), folder.claim() / STORE_NAME)
    if damage := find_damage(plan.survey, plan.survey.facts.losses)[0]:
        return Tiled(path, "incomplete", plan.store, incomplete_error(path, damage))
    return Tiled(path, "ok" if len(plan.tiles) else "no_tissue", plan.store)


def _fail(stages: Stages, _folder: SlideFolder, error: Exception) -> Tiled:
    source = stages.source
    return Tiled(source.path, status_of(source, error), error=str(as_ours(source, error)))


TILE = Errand("tiling", _store, _fail)
