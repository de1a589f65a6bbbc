"""A slide's result in a few lines, for the terminal."""

from wsi_engine.outputs.words import area, class_name, headline, notes, score, slide_name, value_lines
from wsi_engine.summary import Summary


def describe(summary: Summary) -> list[str]:
    """No lines for a slide that failed: its error goes to standard error."""
    if summary.status in ("failed", "skipped"):
        return []
    lines = value_lines(summary)
    if summary.score is not None:
        lines.append(f"Score: {score(summary.score)}")
    if summary.deciding_region and summary.scope != "image":
        region = summary.regions[0]
        size = f"{area(region.area_mm2)} mm², {region.diameter_mm or 0:.2f} mm across"
        lines.append(f"Largest {class_name(region.label)} region: {size}, with confidence {region.confidence:.2f}")
    if summary.probabilities:
        lines.append(
            "Probability: " + ", ".join(f"{class_name(name)} {p:.2f}" for name, p in summary.probabilities.items())
        )
    if any(summary.area_mm2.values()):
        lines.append(
            "Area in mm²: " + ", ".join(f"{class_name(name)} {mm2:.2f}" for name, mm2 in summary.area_mm2.items())
        )
    tiles = "1 tile" if summary.tiles == 1 else f"{summary.tiles} tiles"
    lines += [*notes(summary), f"{tiles} in {summary.seconds['total']:.1f} s: {summary.output}"]
    return [f"{slide_name(summary)}: {headline(summary)}", *(f"  {line}" for line in lines)]
