"""The survey stage: one look over a slide for its scale, tissue, artefacts and damage. It knows no model."""

import math
from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np
import simplejpeg

from wsi_engine.analysis.survey import Facts, Survey, encode_picture, is_stained
from wsi_engine.common.arrays import Mask, Pixels
from wsi_engine.common.files import UNREADABLE
from wsi_engine.common.names import SURVEY
from wsi_engine.errors import SlideError
from wsi_engine.execution.mapping import Map
from wsi_engine.geometry.grid import Frame
from wsi_engine.geometry.resample import resize
from wsi_engine.pipeline.job import Job, Slide
from wsi_engine.pipeline.overview import read_overview
from wsi_engine.pipeline.stain_sample import SAMPLE_PX, sample_tissue
from wsi_engine.pipeline.texture_reader import TextureReader
from wsi_engine.slide.base import NOT_BRIGHTFIELD, Reader, SlideInfo
from wsi_engine.slide.mosaic import Losses
from wsi_engine.slide.scale import Scale, check_scale, find_scale
from wsi_engine.stain import looks_like_he, other_stain
from wsi_engine.tissue import MASK_MPP, Tissue, brightfield_problem, find_tissue, set_artefacts_aside

_MAX_MASK_PX = 25_000_000
_PICTURE_PX = (1000, 2400)
"""The longer side of the picture for people: at least the first where the slide has as many, at most the second."""
_SAMPLE_MPP = 2.0
"""The scale of the pixels whose colours tell H&E from other stains."""
_COARSEST_FOR_CLEFTS_MPP = 4.2
_CUT_UM = 400
_MUCH_INK = 0.05


def get_survey(slide: Slide, jobs: Sequence[Job], *, save: bool = True) -> Survey:
    """A tile store's own survey, one that an earlier run saved, or a new one. It is saved with each job's work."""
    if slide.source.is_store:
        from wsi_engine.storage.tile_store import load_survey

        survey = load_survey(slide.source.path)
    else:
        info, engine = slide.reader.info, slide.engine
        scale = find_scale(info, slide.mpp, engine.options.default_mpp)
        if scale.source == "default":
            slide.default_mpp = scale.mpp[0]
        for job in jobs:  # now, since a survey of the wrong slide may take long
            check_scale(info, scale, job.card.mpp)
        survey = _saved(slide, jobs) or survey_slide(slide.reader, scale, engine.threads.map, slide.survey_key)
    if save:
        for job in jobs:
            job.work.mkdir(parents=True, exist_ok=True)
            survey.save(job.work / SURVEY)
    return survey


def _saved(slide: Slide, jobs: Sequence[Job]) -> Survey | None:
    """One that met damage is made again, since a share that dropped out for a moment looks the same."""
    for path in (path for job in jobs for path in (job.work / SURVEY, *job.published(SURVEY))):
        with suppress(*UNREADABLE):
            survey = Survey.load(path)
            if survey.facts.key == slide.survey_key and not survey.facts.losses.findings:
                return survey
    return None


def survey_slide(reader: Reader, scale: Scale, each: Map = map, key: str = "") -> Survey:
    """`key` is noted in the facts."""
    info = reader.info
    size_um = np.array([info.bounds.width, info.bounds.height]) * scale.mpp
    mask_mpp = max(MASK_MPP, math.sqrt(size_um.prod() / _MAX_MASK_PX))
    picture_mpp = max(min(*scale.mpp), float(np.clip(mask_mpp, *(size_um.max() / side for side in _PICTURE_PX[::-1]))))
    mask_px, picture_px, overview_px = (
        tuple(max(1, round(side / at)) for side in size_um)
        for at in (mask_mpp, picture_mpp, min(mask_mpp, picture_mpp))
    )
    overview, scanned, overview_losses = read_overview(reader, *overview_px, each=each)
    picture, overview = resize(overview, *picture_px), resize(overview, *mask_px)
    scanned = cv2.resize(scanned.view(np.uint8), mask_px, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
    if problem := brightfield_problem(overview, scanned):
        raise SlideError(f"{info.path}: is not brightfield colour: {problem}. {NOT_BRIGHTFIELD}")
    tissue = find_tissue(overview, mask_mpp, scanned)

    sampled = Frame.at_scale(info.bounds, scale.mpp, max(_SAMPLE_MPP, *scale.mpp), (SAMPLE_PX, SAMPLE_PX))
    # Tissue in a colour that no stain has is taken for ink, nearly all of it.
    is_all_ink = np.count_nonzero(tissue.inked_tissue) > 4 * np.count_nonzero(tissue.mask)
    stained = tissue.mask | tissue.inked_tissue if is_all_ink else tissue.mask
    sample, sample_losses = sample_tissue(reader, sampled, stained, tissue.glass_rgb, each)
    stain_problem = other_stain(sample, tissue.glass_rgb)
    damage, doubts = _damage_and_doubts(info, overview, scanned, tissue, mask_mpp)
    frame = Frame(info.bounds, *scale.mpp, 1, 1)
    texture = TextureReader(reader, frame, overview, tissue.glass_rgb, each)
    # Other stains can be as opaque as pen, and so can any tissue in a scan that is too coarse to show its clefts.
    by_darkness = not stain_problem and max(scale.mpp) <= _COARSEST_FOR_CLEFTS_MPP
    tissue = set_artefacts_aside(overview, mask_mpp, tissue, texture.measure, by_darkness=by_darkness)
    facts = Facts(
        key=key,
        frame=frame,
        scale_source=scale.source,
        plain=info.plain,
        is_scene=info.scenes > 1,
        notes=info.notes,
        glass_rgb=tissue.glass_rgb,
        looks_like_he=looks_like_he(sample, tissue.glass_rgb) if len(sample) else None,
        other_stain=stain_problem,
        losses=Losses.union([Losses(frozenset(damage)), overview_losses, sample_losses, texture.losses]),
        doubts=(*doubts, *scale.doubts),
    )
    jpeg = encode_picture(picture)
    picture = simplejpeg.decode_jpeg(jpeg)
    return Survey(facts, picture, tissue.mask, tissue.ink, tissue.inked_tissue, jpeg, tissue.artefacts)


def _damage_and_doubts(
    info: SlideInfo, overview: Pixels, scanned: Mask, tissue: Tissue, mpp: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The signs of damage and the doubts: the reader's, and those that the overview adds."""
    damage, doubts, present = info.damage, info.doubts, info.levels[0].present
    if not tissue.mask.any() and tissue.ink.mean() > _MUCH_INK:
        doubts += ("All that is not glass was taken for ink; check the overlay.",)
    if not scanned.all():
        rim = cv2.dilate((~scanned).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool) & scanned & tissue.mask
        if np.count_nonzero(is_stained(overview[rim], tissue.glass_rgb)) * mpp > _CUT_UM:
            if present is not None and present.flat[: present.sum()].all():
                damage += ("its tiles stop in the middle of tissue, as if its writer had not finished",)
            else:
                doubts += ("Tissue runs into an area that was not scanned, or not saved.",)
    return damage, doubts
