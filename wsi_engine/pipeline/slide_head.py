"""A slide-level head's answer, from a run's stored features or from a file of features."""

import math
from dataclasses import replace

import numpy as np

from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.record import Analysis
from wsi_engine.common.arrays import Floats
from wsi_engine.errors import NotASlideError, SlideError
from wsi_engine.model.head import HeadWeights
from wsi_engine.pipeline.job import Job
from wsi_engine.storage.feature_files import FeatureFile
from wsi_engine.summary import Summary, ValueSummary

_CLOSE_ODDS = 2
"""A score whose odds are within this factor of the threshold's is a close call."""


def check_has_encoder(job: Job) -> None:
    if not job.card.has_graph:
        raise (SlideError if job.source.looks_like_slide else NotASlideError)(
            f"{job.source.path}: {job.card.name} was trained on feature files and holds no encoder, so it takes only "
            "such .h5 files. To use it on slides, train it again with --encoder."
        )


def with_head(analysis: Analysis, job: Job) -> Analysis:
    """From here on the outputs treat attention as they do a model's only value."""
    summary, heatmap, attention = analysis.summary, analysis.heatmap, np.empty(0, np.float32)
    (name,) = summary.model.values
    if len(heatmap.tiles):
        weights = HeadWeights.of(job.model)
        probabilities, attention = weights.attend(len(heatmap.tiles), lambda part: analysis.read(heatmap.tiles[part]))
        low, high = (float(f"{value:.7g}") for value in (attention.min(), attention.max()))
        summary = summary.model_copy(update={"values": {name: ValueSummary(mean=1, min=low, max=high)}})
        if summary.status == "ok":
            summary = _labelled(summary, probabilities)
    heatmap = Heatmap.of(heatmap.grid, heatmap.tiles, attention[:, None], heatmap.shares)
    card = analysis.card.model_copy(update={"values": (name,)})
    return replace(analysis, summary=summary, card=card, heatmap=heatmap, tiles=heatmap)


def label_feature_file(job: Job) -> Summary:
    """A label and a score. There is no picture, since the slide is not at hand."""
    file, head = FeatureFile.open(job.source.path), job.card.head
    assert head
    if differences := list(file.embedding.differences(head.embedding)):
        raise SlideError(
            f"{file.path}: does not suit {job.card.name}, since it was made with {'; '.join(differences)}. "
            "Embed the slide as the model's training slides were."
        )
    facts: dict[str, object] = {"status": "ok" if file.tiles else "no_tissue", "scope": file.scope, "tiles": file.tiles}
    facts |= {"review_reasons": file.review_reasons, "needs_review": bool(file.review_reasons)}
    facts |= {"in_training_data": file.checksum in job.card.training_checksums}
    summary = job.file_summary(["numpy"]).model_copy(update=facts)
    return _labelled(summary, HeadWeights.of(job.model).attend(file.tiles, file.read)[0]) if file.tiles else summary


def _labelled(summary: Summary, probabilities: Floats) -> Summary:
    head = summary.model.head
    assert head
    if not np.isfinite(probabilities).all():
        raise SlideError(f"{summary.slide}: its features are too large for the head. Check the encoder.")
    by_class = {name: round(value, 6) for name, value in zip(head.classes, probabilities.tolist(), strict=True)}
    label, score = head.decide(by_class)
    turn, reasons = head.threshold or 0.5, summary.review_reasons
    if abs(_log_odds(score) - _log_odds(turn)) < math.log(_CLOSE_ODDS):
        reasons = ("weak_evidence", *reasons)
    answer = {"label": label, "score": score, "probabilities": by_class}
    return summary.model_copy(update=answer | {"review_reasons": reasons, "needs_review": bool(reasons)})


def _log_odds(share: float) -> float:
    return math.log((share + 1e-9) / (1 - share + 1e-9))
