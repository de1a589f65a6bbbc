"""The steps of an import: find the files, settle the facts, write the graph, and check it against the original."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import ModelError, explain, needs_extra
from wsi_engine.model.agreement import largest_difference
from wsi_engine.model.card import Card
from wsi_engine.model.convert.facts import Ask, Facts, complete
from wsi_engine.model.convert.from_onnx import onnx_original, read_graph, with_graph_facts
from wsi_engine.model.convert.original import Preprocessing
from wsi_engine.model.convert.postprocessing import Postprocessing, find_postprocessing
from wsi_engine.model.convert.sources import ModelSource, find_source
from wsi_engine.model.convert.wrapping import write_wrapped
from wsi_engine.model.drawn import draw_tiles
from wsi_engine.model.folder import GRAPH_FILE, Model, load_model, new_folder, write_card
from wsi_engine.model.session import foreign_errors, open_session, run
from wsi_engine.model.weights import move_weights_out

TOLERANCE = 1e-3
_REPORT = "Check that its weights are finite, or export it in 32 bits with a free batch size."


@dataclass(frozen=True)
class Imported:
    model: Model
    checked_against: str
    difference: float
    """By `largest_difference`."""


def import_model(
    given: str | Path,
    folder: Path,
    flags: Mapping[str, Any],
    *,
    config: Path | None = None,
    trust_torchscript: bool = False,
    ask: Ask | None = None,
) -> Imported:
    """Make a new model folder. `flags` are fields of `Facts`, as values or as typed, and override its files."""
    flagged = Facts().updated(flags)
    flagged.check_kind()  # a wrong flag is reported before anything is fetched
    with new_folder(folder) as trial:
        source = find_source(given, config, trust_torchscript)
        path, facts = source.path, source.stated.for_kind(flagged.kind).updated(flags)
        graph = read_graph(path, source.repository) if source.format == "onnx" else None
        facts = facts if graph is None else with_graph_facts(facts, graph)
        facts = complete(facts, str(given), ask, needs_architecture=source.format == "checkpoint")
        preprocessing, checkpoint = Preprocessing.of(facts), None
        if graph is not None:
            original = onnx_original(path, graph, preprocessing, facts.graph_output, move_weights_out(graph, trial))
        else:
            with needs_extra("gpu", f"{path}: importing a PyTorch model"):
                from wsi_engine.model.convert.from_torch import TimmCheckpoint, torchscript_original
            checkpoint = TimmCheckpoint(path, facts, preprocessing) if source.format == "checkpoint" else None
            original = checkpoint.original if checkpoint else torchscript_original(path, preprocessing)

        assert facts.mpp
        tiles = np.stack(draw_tiles(preprocessing.tile_px, facts.mpp)[::2])
        width, height = preprocessing.input_px
        with foreign_errors(f"{path}: fails on a tile of {width}x{height} px", "Check --tile and --resize."):
            outputs = np.stack([original.score(tile) for tile in tiles])
        steps = find_postprocessing(path, original, facts, tiles, outputs)
        card, expected = _card(source, facts, steps, folder), steps.apply(outputs)
        if steps.cells:
            tiles = steps.cells.pad_tiles(tiles)

        if checkpoint and steps.order and steps.activation == "softmax" and checkpoint.export(card, steps.order, trial):
            difference = _compare(path, load_model(trial), tiles, expected, any_batch=True)
        else:
            card = card.model_copy(update={"external_weights": bool(move_weights_out(original.graph(), trial))})

            def convert(any_batch: bool) -> float:
                write_wrapped(trial / GRAPH_FILE, original.graph(), card, preprocessing, steps, any_batch=any_batch)
                return _compare(path, write_card(trial, card), tiles, expected, any_batch=any_batch)

            try:
                difference = convert(any_batch=True)
            except ModelError:  # a batch of one is built into some graphs
                difference = convert(any_batch=False)
    return Imported(load_model(folder), original.name, difference)


def _card(source: ModelSource, facts: Facts, steps: Postprocessing, folder: Path) -> Card:
    assert facts.tile and facts.mpp
    cells, lesions = steps.cells, facts.chosen("lesions")
    try:
        return Card(
            name=facts.name or folder.resolve().name,
            description=f"Imported from {source.name}.",
            output=facts.kind,
            tile_width_px=cells.x.tile_px if cells else facts.tile[0],
            tile_height_px=cells.y.tile_px if cells else facts.tile[1],
            mpp=facts.mpp,
            cell_px=cells.cell_px if cells else None,
            margin_px=cells.margin_px if cells else 0,
            classes=facts.classes_by_severity(),
            lesion_classes=lesions,
            carcinoma_classes=tuple(name for name in lesions if name in facts.chosen("carcinoma")),
            values=facts.values or (),
            features=steps.channels if facts.kind == "features" else None,
            training_data=facts.training_data,
            licence=facts.licence,
        )
    except ValidationError as error:
        raise ModelError(f"{source.path}: is too large ({explain(error)}). Check --tile and --graph-output.") from error


def _compare(path: Path, model: Model, tiles: Pixels, expected: NDArray[np.float64], *, any_batch: bool) -> float:
    """Run the written graph one tile a call, as a CPU does, and in a batch, as a GPU does."""
    with foreign_errors(f"{path}: does not run once converted", _REPORT):
        session = open_session(model.graph_path, weights=model.weights_path)
        results = [np.concatenate([run(session, tile[None]) for tile in tiles])]
        if any_batch:
            results.append(run(session, tiles))
    difference = max(largest_difference(model.card, result, expected) for result in results)
    if difference > TOLERANCE:
        raise ModelError(
            f"{path}: once converted it differs from the original by {difference:.2g}, more than {TOLERANCE:g}, "
            f"so nothing was written. {_REPORT}"
        )
    return difference
