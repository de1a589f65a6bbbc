"""All that is known of one slide once its tiles are scored: what the outputs are written from."""

from collections.abc import Callable
from dataclasses import dataclass

from shapely.geometry.base import BaseGeometry

from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.survey import Survey
from wsi_engine.common.arrays import Floats, Indices, Mask, Pixels
from wsi_engine.geometry.grid import Box
from wsi_engine.model import Card
from wsi_engine.summary import Summary


@dataclass(frozen=True)
class CloseUp:
    box_px: Box
    """In slide pixels."""
    pixels: Pixels
    label: str
    probability: float
    """Of its likeliest class, the label."""
    suspicion: float
    """Its probability of any carcinoma or, for a model that knows none, of any lesion."""
    region: int | None
    """The id of the region whose best tile it is."""
    has_unreadable: bool = False
    """Whether a part of it could not be read, and is hatched."""


@dataclass(frozen=True)
class Analysis:
    summary: Summary
    card: Card
    survey: Survey
    heatmap: Heatmap
    """It has no channels where the model gives features, which are too many to hold."""
    tiles: Heatmap
    """What tables and close-ups show: the heatmap itself or, for a map, its cells pooled into tiles."""
    outlines: tuple[BaseGeometry, ...]
    """One for each of the summary's regions, in slide pixels."""
    analysed: Mask
    """The tissue that was scored, at the scale of the survey's masks."""
    unreadable: Mask
    hidden: dict[str, Mask]
    """The tissue that cannot be judged, by the kind of artefact."""
    read: Callable[[Indices], Floats]
    """Gives the stored predictions of some tiles, as (tiles, channels)."""
    close_ups: tuple[CloseUp, ...] = ()
    """The most suspicious tiles, worst first, in the slide's own colours and detail."""
