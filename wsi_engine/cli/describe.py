"""A slide's result in a few lines, for the terminal."""

from wsi_engine.outputs.words import class_name, headline, slide_name, value_lines
from wsi_engine.summary import Summary


def describe(summary: Summary) -> list[str]:
    """No lines for a slide that failed: its error goes to standard error."""
    if summary.quality is None:
        return []
    lines = value_lines(summary)
    if summary.deciding_region and summary.scope != "image":
        region = summary.regions[0]
        lines.append(f"Decided by a region of {region.area_mm2:.2f} mm², with confidence {region.confidence:.2f}")
    if summary.probabilities:
        lines.append(
            "Probability: " + ", ".join(f"{class_name(name)} {p:.2f}" for name, p in summary.probabilities.items())
        )
    if any(summary.area_mm2.values()):
        lines.append(
            "Area in mm²: " + ", ".join(f"{class_name(name)} {area:.2f}" for name, area in summary.area_mm2.items())
        )
    if slight := sum(
        not region.counts and region.label in summary.model.carcinoma_classes for region in summary.regions
    ):
        lines.append(f"{slight} carcinoma region(s) too small or uncertain to count")
    tiles = "1 tile" if summary.tiles == 1 else f"{summary.tiles} tiles"
    lines += [*summary.quality.findings, f"{tiles} in {summary.seconds['total']:.1f} s: {summary.output}"]
    return [f"{slide_name(summary)}: {headline(summary)}", *(f"  {line}" for line in lines)]
