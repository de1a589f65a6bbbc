"""After the export: the engine's own results on what was held out, for the report and the card."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import torch

from wsi_engine.model import Model
from wsi_engine.model.folder import write_card
from wsi_engine.model.networks import Network
from wsi_training.data.dataset import Dataset
from wsi_training.data.sampler import Batch
from wsi_training.evaluation.report import Activations, Curves, Features, write_report
from wsi_training.evaluation.run import evaluate_model
from wsi_training.fitting.fit import Epoch, infer
from wsi_training.fitting.run import Run
from wsi_training.fitting.start import base_model
from wsi_training.progress import say
from wsi_training.recipe import Recipe


def measure(model: Model, network: Network, run: Run, histories: Sequence[list[Epoch]], tiles: Batch) -> Model:
    """Report on each source that holds something out. The first report lies beside the model."""
    measured = [each for each in run.datasets if each.held_out]
    evaluations = [evaluate_model(model.folder, dataset.held_out) for dataset in measured]
    doubts = [_doubts(dataset, run.recipe) for dataset in measured]
    figures = dict(model.card.accuracy)
    for number, (dataset, evaluation, doubt) in enumerate(zip(measured, evaluations, doubts, strict=True), start=1):
        groups = len({example.group for example in dataset.held_out})
        what = f"{dataset.source.name or f'source {number}'}, {len(dataset.held_out)} held-out examples"
        what += f" ({'; '.join(doubt)})" if doubt else f" in {groups} groups"
        figures |= {f"{what}: {name}": value for name, value in evaluation.headline().items()}
    model = write_card(model.folder, model.card.model_copy(update={"accuracy": figures}))

    curves, activations = _curves(histories), _activations(network, tiles)
    values = infer(network, tiles)[0]
    values = values.reshape(len(values), -1, values.shape[-1]).mean(axis=1)  # over a map's cells
    features = Features(values, [field.label for field in tiles.fields])
    for number, (evaluation, doubt) in enumerate(zip(evaluations, doubts, strict=True), start=1):
        caveats = [*evaluation.caveats, *(f"The figures may be too good: {each}." for each in doubt)]
        stamped = evaluation.model_copy(update={"model_sha256": model.sha256, "caveats": caveats})
        folder = model.folder if number == 1 else model.folder / f"report-{number}"
        say("\n".join([*caveats, f"Report: {write_report(folder, stamped, curves, features, activations)}"]))
    return model


def _doubts(dataset: Dataset, recipe: Recipe) -> list[str]:
    """Why what was held out may not be new to the model."""
    doubts = [] if all(each.has_group for each in dataset.held_out) else ["split by image, not by patient"]
    if base := base_model(recipe.network[0]):
        doubts.append(f"{base.card.name}, which it started from, may have been trained on them")
    return doubts


def _curves(histories: Sequence[list[Epoch]]) -> Curves:
    """For an ensemble, the mean over its networks."""
    epochs = np.mean([[astuple(epoch) for epoch in history] for history in histories], axis=0)
    loss, accuracy, held_loss, held_accuracy = epochs.T.tolist()
    panels = {
        "Loss": {"training": loss, "held out": held_loss},
        "Tile accuracy": {"training": accuracy, "held out": held_accuracy},
    }
    return Curves(range(1, len(epochs) + 1), panels)


def _activations(network: Network, tiles: Batch) -> Activations:
    """Of the tile with the most contrast, which is surely not glass."""
    tile = max(tiles.tiles, key=lambda each: float(each.std(axis=(0, 1)).sum()))
    with torch.no_grad():
        maps = network.eval().first_maps(torch.from_numpy(tile[None]).to(next(network.parameters()).device))
    return Activations(tile, maps[0].cpu().numpy())
