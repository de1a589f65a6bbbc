"""The steps of an import: find the files, settle the facts, write the graph, and check it against the original."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_engine.common.arrays import Pixels
from wsi_engine.errors import ModelError, needs_extra
from wsi_engine.model.card import Card
from wsi_engine.model.convert.facts import Ask, Facts, complete
from wsi_engine.model.convert.from_onnx import onnx_original, read_graph, with_graph_facts
from wsi_engine.model.convert.original import Original, Preprocessing, Scores, probabilities
from wsi_engine.model.convert.sources import Source, find_source
from wsi_engine.model.convert.wrapping import write_wrapped
from wsi_engine.model.drawn import drawn_tiles
from wsi_engine.model.folder import GRAPH_FILE, Model, load_model, new_folder, write_card
from wsi_engine.model.session import foreign_errors, open_session, run

TOLERANCE = 1e-3
_REPORT = "Check that its weights are finite, or export it in 32 bits with a free batch size."


@dataclass(frozen=True)
class Imported:
    model: Model
    checked_against: str
    difference: float
    """The largest, in any probability."""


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
    Facts().updated(flags)  # a wrong flag is told before anything is fetched
    with new_folder(folder) as trial:
        source = find_source(given, config, trust_torchscript)
        facts = source.stated.updated(flags)
        graph = read_graph(source.path) if source.format == "onnx" else None
        facts = facts if graph is None else with_graph_facts(facts, graph)
        facts = complete(facts, str(given), ask, needs_architecture=source.format == "checkpoint")
        preprocessing, checkpoint = Preprocessing.of(facts), None
        if graph is not None:
            original = onnx_original(source.path, graph, preprocessing, facts.graph_output)
        else:
            with needs_extra("gpu", f"{source.path}: importing a PyTorch model"):
                from wsi_engine.model.convert.from_torch import Checkpoint, torchscript_original
            checkpoint = Checkpoint(source.path, facts, preprocessing) if source.format == "checkpoint" else None
            original = checkpoint.original if checkpoint else torchscript_original(source.path, preprocessing)

        card = _card(source, facts, preprocessing, folder)
        tiles = np.stack(drawn_tiles(card)[::2])
        scores = _score(source.path, original, preprocessing, tiles, facts)
        kind = _kind_of_scores(source.path, scores, facts.scores or original.scores)
        order = [facts.all_classes().index(name) for name in card.classes]
        expected = probabilities(scores, kind)[:, order]
        check = partial(_compare, source.path, trial, tiles, expected)
        if checkpoint and kind == "logits" and checkpoint.export(card, order, trial):
            difference = check(any_batch=True)
        else:
            write = partial(
                write_wrapped, trial / GRAPH_FILE, original.graph(), preprocessing, kind, scores.shape[1], order
            )
            try:
                write(any_batch=True)
                difference = check(any_batch=True)
            except ModelError:  # a batch of one is built into some graphs
                write(any_batch=False)
                difference = check(any_batch=False)
            write_card(trial, card)
    return Imported(load_model(folder), original.name, difference)


def _score(
    path: Path, original: Original, preprocessing: Preprocessing, tiles: Pixels, facts: Facts
) -> NDArray[np.float64]:
    size = "x".join(map(str, preprocessing.input_px))
    with foreign_errors(f"{path}: fails on a tile of {size} px", "Check --tile and --resize."):
        rows = [original.score(preprocessing.apply(tile)).astype(np.float64) for tile in tiles]
    if rows[0].squeeze().ndim > 1:
        raise ModelError(
            f"{path}: gives {rows[0].shape} values a tile, as a segmenter does. Import a model with one score a class."
        )
    scores, names = np.stack(rows).reshape(len(tiles), -1), len(facts.classes or ())
    if scores.shape[1] != names and (scores.shape[1], names) != (1, 2):
        raise ModelError(f"{path}: has {scores.shape[1]} output(s) for {names} class name(s). Correct --classes.")
    if not np.isfinite(scores).all():
        raise ModelError(f"{path}: gives values that are not finite. Check its weights, and --scaling.")
    return scores


def _kind_of_scores(path: Path, scores: NDArray[np.float64], stated: Scores | None) -> Scores:
    bounded = scores.min() >= 0 and scores.max() <= 1 + TOLERANCE
    add_up = bounded and np.allclose(scores.sum(axis=1), 1, atol=5 * TOLERANCE)
    lone = scores.shape[1] == 1
    if stated == "probabilities" and not (bounded if lone else add_up):
        raise ModelError(
            f"{path}: its outputs are not probabilities that add up to 1, and a run needs one class a tile. "
            "If they are logits, give --scores logits."
        )
    if stated is None and bounded and (lone or not add_up):
        raise ModelError(f"{path}: its outputs could be logits or probabilities. Say which with --scores.")
    return stated or ("probabilities" if bounded else "logits")


def _card(source: Source, facts: Facts, preprocessing: Preprocessing, folder: Path) -> Card:
    lesions = facts.chosen("lesions")
    assert facts.mpp
    return Card(
        name=facts.name or folder.resolve().name,
        description=f"Imported from {source.name}.",
        tile_width_px=preprocessing.tile_px[0],
        tile_height_px=preprocessing.tile_px[1],
        mpp=facts.mpp,
        classes=(*(name for name in facts.all_classes() if name not in lesions), *lesions),
        lesion_classes=lesions,
        carcinoma_classes=tuple(name for name in lesions if name in facts.chosen("carcinoma")),
        training_data=facts.training_data,
        licence=facts.licence,
    )


def _compare(path: Path, folder: Path, tiles: Pixels, expected: NDArray[np.float64], *, any_batch: bool) -> float:
    """Run the written graph one tile a call, as a CPU does, and in batches, as a GPU does."""
    with foreign_errors(f"{path}: does not run once converted", _REPORT):
        session = open_session(folder / GRAPH_FILE)
        results = [np.concatenate([run(session, tile[None]) for tile in tiles])]
        if any_batch:
            results.append(run(session, tiles))
        difference = float(np.abs(np.stack(results) - expected).max())
    if not difference <= TOLERANCE:
        raise ModelError(
            f"{path}: once converted it differs from the original by {difference:.2g}, more than {TOLERANCE:g}, "
            f"so nothing was written. {_REPORT}"
        )
    return difference
