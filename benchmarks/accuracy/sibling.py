"""Figures for `breast`, which is trained on every image: `python -m benchmarks.accuracy.sibling DATA OUT`.

Trains its recipe again without the BACH images numbered above 50 and half of the BreakHis cases, for as many passes
over what is left, and measures that sibling on what it did not see.
"""

import argparse
import json
from pathlib import Path

from benchmarks.accuracy import scans
from benchmarks.accuracy.splits import bach_above_50, half_of_breakhis
from wsi_engine.model import load_model
from wsi_training.recipe import load_recipe
from wsi_training.train import train

SHARE_OF_IMAGES = 0.5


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
    recipe = recipe.model_copy(update={"data": sources, "card": recipe.card.model_copy(update=words)})
    recipe = recipe.overridden(None, round(recipe.fit.epochs * SHARE_OF_IMAGES))
    sibling = train(recipe, given.output, recipe_folder=folder, data=given.data)
    figures = sibling.card.accuracy | scans.measure(sibling, given.data)
    print(json.dumps(figures, indent=1))
    if given.record:
        unseen = {name: value for name, value in figures.items() if "held-out" in name or "unseen" in name}
        scans.record(
            load_model(given.record),
            {
                f"Sibling trained on half the data, on which the settings were chosen. {name}": value
                for name, value in unseen.items()
            },
        )


if __name__ == "__main__":
    main()
