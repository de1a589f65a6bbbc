"""From a heatmap of classes to a verdict, by the rule that suits the model and the scope."""

from dataclasses import replace

from wsi_engine.analysis.heatmap import Heatmap
from wsi_engine.analysis.map_rule import judge_map
from wsi_engine.analysis.regions import Verdict, group_probability
from wsi_engine.analysis.tile_rule import judge_image, judge_slide
from wsi_engine.model import Card
from wsi_engine.options import Fusion
from wsi_engine.summary import Scope


def judge(heatmap: Heatmap, card: Card, scope: Scope | None, rule: Fusion) -> Verdict:
    """The heatmap must hold some tissue. Only a tile classifier heeds `rule`."""
    if card.output == "map":
        verdict = judge_map(heatmap, card, one_image=scope == "image")
    elif scope == "image":
        verdict = judge_image(heatmap, card, rule)
    else:
        verdict = judge_slide(heatmap, card, rule)
    if verdict.score is None:
        return verdict
    # Slides without any evidence would tie at 0, so their likeliest tile ranks them, below 0.01.
    likeliest = float(group_probability(heatmap.values, card, len(card.classes) - 1).max())
    return replace(verdict, score=max(verdict.score, likeliest / 100))
