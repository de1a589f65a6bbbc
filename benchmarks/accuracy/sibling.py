"""Figures for `breast`, which is trained on every image: `python -m benchmarks.accuracy.sibling DATA OUT`.

Trains its recipe again, for a fifth of the steps, without the BACH images numbered above 50 and half of the BreakHis
cases, and measures that sibling on what it did not see.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.accuracy import scans
from benchmarks.accuracy.splits import bach_above_50, half_of_breakhis
from wsi_engine.model import load_model
from wsi_training.recipe import load_recipe
from wsi_training.train import train

SHARE_OF_EPOCHS = 1 / 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--record", metavar="MODEL", help="write the figures on this model's card, as its sibling's")
    given = parser.parse_args()
    recipe, folder = load_recipe("breast")
    held = {"BACH": bach_above_50(given.data, recipe.card), "BreakHis": half_of_breakhis(given.data, recipe.card)}
    sources = tuple(source.model_copy(update={"hold_out": held.get(source.name, 0)}) for source in recipe.data)
    words = {"name": "breast-sibling", "training_data": "That of breast, less the images that it is measured on."}
    changes = {"data": sources, "card": recipe.card.model_copy(update=words)}
    for name in ("fit", "second_round"):
        table = getattr(recipe, name)
        changes[name] = table.model_copy(update={"epochs": round(table.epochs * SHARE_OF_EPOCHS)})
    recipe = recipe.model_copy(update=changes)
    sibling = train(recipe, given.output, recipe_folder=folder, data=given.data)
    with tempfile.TemporaryDirectory() as scratch:
        figures = sibling.card.accuracy | scans.on_laid_out_slides(sibling, Path(scratch))
    print(json.dumps(figures, indent=1))
    if given.record:
        scans.record(
            load_model(given.record),
            {
                f"Sibling trained on less data, on which the settings were chosen. {name}": round(value, 4)
                for name, value in figures.items()
            },
        )


if __name__ == "__main__":
    main()
