"""A model's card for the terminal."""

import json

from wsi_engine.common.text import printable
from wsi_engine.model import Model


def model_json(model: Model) -> str:
    return json.dumps({"model": model.reference, "sha256": model.sha256, "card": model.card.model_dump(mode="json")})


def print_listing(model: Model) -> None:
    _print_rows(
        [(model.reference, _classes(model) or _output(model)), ("", _tiles(model)), ("", model.card.description)]
    )


def print_quantized(model: Model, fp32_s: float, int8_s: float) -> None:
    speed = f"{int8_s * 1000:.1f} ms a tile on one core of this CPU, against {fp32_s * 1000:.1f} ms in 32 bits"
    advice = "" if int8_s < 0.9 * fp32_s else "No faster here: on such a CPU, keep to a model without 8 bits."
    _print_rows([("8 bits", _in_8_bits(model)), ("speed", speed), ("", advice), ("folder", str(model.folder))])


def _in_8_bits(model: Model) -> str:
    if not (check := model.card.int8):
        return ""
    return (
        f"on the CPU; the same class as in 32 bits for {check.agreement:.1%} of {check.tiles} tiles, "
        f"probabilities within {check.largest_difference:.2g}; {check.rescored:.0%} were scored again in 32"
    )


def _tiles(model: Model) -> str:
    card = model.card
    if not card.has_graph:
        return f"none: it takes .h5 files with {card.features} features a tile"
    return f"{card.tile_width_px} x {card.tile_height_px} px at {card.mpp:g} um/px, overlap {card.overlap:g}"


def _output(model: Model) -> str:
    card = model.card
    if card.cell_px:
        cells = f"{card.cell_px} px ({card.cell_px * card.mpp:.3g} um)"
        return f"map: classes for each cell of {cells}, without a margin of {card.margin_px} px around each tile"
    if head := card.head:
        turn = f", which turns the label at {head.threshold:.3g}" if head.threshold else ""
        return f"a label for the slide ({', '.join(head.classes)}), and a score for {' or '.join(head.positive)}{turn}"
    if card.output == "features":
        return f"features: an embedding of {card.features} numbers for each tile"
    if card.output == "values":
        return f"values for each tile: {', '.join(card.values)}"
    return "classes: their probabilities for each tile"


def _classes(model: Model) -> str:
    card = model.card
    notes = dict.fromkeys(card.lesion_classes, " (lesion)") | dict.fromkeys(card.carcinoma_classes, " (carcinoma)")
    return ", ".join(name + notes.get(name, "") for name in card.classes)


def print_model(model: Model, *more: tuple[str, str]) -> None:
    card, limits = model.card, model.card.region_limits
    regions = f"from {limits.min_area_mm2:g} mm² and a confidence of {limits.min_confidence:g}"
    figures = [f"{value:.3g}  {what}" for what, value in card.accuracy.items()] or ["not measured"]
    _print_rows(
        [
            ("name", card.name),
            ("description", card.description),
            ("output", _output(model)),
            ("classes", _classes(model)),
            ("tiles", _tiles(model)),
            ("stain", card.stain.method),
            ("regions count", regions if card.classes else ""),
            ("backends", "onnx, torch, tensorrt" if card.network else "onnx, tensorrt"),
            ("8 bits", _in_8_bits(model)),
            ("training data", card.training_data),
            ("licence", card.licence),
            *(("" if index else "accuracy", figure) for index, figure in enumerate(figures)),
            *(("" if index else "known failures", text) for index, text in enumerate(card.known_failures)),
            ("folder", str(model.folder)),
            ("sha256", model.sha256),
            *more,
        ]
    )


def _print_rows(rows: list[tuple[str, str]]) -> None:
    for title, text in rows:
        if text:
            print(printable(f"{title:<16} {text}"))
