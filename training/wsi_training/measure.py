"""After the export: the engine's own results on what was held out, for the report and the card."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import torch

from wsi_engine.model import Model
from wsi_engine.model.folder import write_card
from wsi_engine.model.networks import Network
from wsi_training.dataset import Dataset
from wsi_training.evaluation.report import Activations, Curves, Features, write_report
from wsi_training.evaluation.run import evaluate_model
from wsi_training.fit import Epoch, infer
from wsi_training.progress import say
from wsi_training.sampler import Batch


def measure(
    model: Model, network: Network, datasets: Sequence[Dataset], histories: Sequence[list[Epoch]], tiles: Batch
) -> Model:
    """Report on each source that holds something out. The first report lies beside the model."""
    curves = _curves(histories)
    features = Features(infer(network, tiles)[0], [field.label for field in tiles.fields])
    activations = _activations(network, tiles)
    measured = [each for each in datasets if each.held_out]
    figures: dict[str, float] = {}
    for number, dataset in enumerate(measured, start=1):
        evaluation = evaluate_model(model.folder, dataset.held_out)
        folder = model.folder if number == 1 else model.folder / f"report-{number}"
        say(f"Report: {write_report(folder, evaluation, curves, features, activations)}")
        for caveat in evaluation.caveats:
            say(caveat)
        groups = len({example.group for example in dataset.held_out})
        what = (
            f"{dataset.source.name or f'source {number}'}, {len(dataset.held_out)} held-out examples in {groups} groups"
        )
        figures |= {f"{what}: {name}": value for name, value in evaluation.headline().items()}
    return write_card(model.folder, model.card.model_copy(update={"accuracy": model.card.accuracy | figures}))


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
        maps = network.first_maps(torch.from_numpy(tile[None]).to(next(network.parameters()).device))
    return Activations(tile, maps[0].cpu().numpy())
