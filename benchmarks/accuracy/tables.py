"""The two comparisons of the papers, as Markdown.

python -m benchmarks.accuracy.tables svm DATA MODEL     MODEL: where `train multiscale-cnn` left its checkpoints
python -m benchmarks.accuracy.tables stain DATA OUT
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import get_args

from benchmarks.accuracy.splits import bach_above_50
from wsi_engine.options import Fusion, StainMethod
from wsi_training.data.labels import read_labels
from wsi_training.evaluation.report import JSON_FILE
from wsi_training.evaluation.results import Estimate, Evaluation
from wsi_training.evaluation.run import evaluate_model
from wsi_training.recipe import Finish, Recipe, load_recipe
from wsi_training.train import train

SVM_TILES = 3000


def svm_table(data: Path, trained: Path) -> None:
    """One CNN, with its own last layer and with an SVM, on the images that its recipe holds out."""
    recipe, folder = load_recipe("multiscale-cnn")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(trained / "checkpoints", Path(scratch, "checkpoints"))
        with_svm = recipe.model_copy(update={"finish": Finish(svm_tiles=SVM_TILES)})
        train(with_svm, Path(scratch), recipe_folder=folder, data=data)
        evaluations = {"CNN": _evaluation(trained), "CNN+SVM": _evaluation(Path(scratch))}
    print("| | Classes | Tiles | Majority | Max | Sum |\n|---|---|---|---|---|---|")
    for task, count in (("classes", 4), ("carcinoma", 2)):
        for name, evaluation in evaluations.items():
            by_vote = evaluation.find("image", task).by_vote
            scores = [evaluation.find("tile", task).scores, *(by_vote[rule] for rule in get_args(Fusion))]
            print(f"| {name} | {count} |", " | ".join(f"{each.accuracy.value:.2f}" for each in scores), "|")


def stain_table(data: Path, output: Path) -> None:
    """A linear head on a frozen ImageNet backbone, without colour augmentation, so that only the method differs."""
    tiles = {"tile_width_px": 192, "tile_height_px": 192, "mpp": 1.75}
    card = load_recipe("multiscale-cnn")[0].card.model_copy(update=tiles)
    elsewhere = read_labels(data / "breakhis/labels.csv", card.classes, card.carcinoma_classes)
    print("| Method | BACH balanced accuracy | BACH carcinoma AUC | BreakHis carcinoma AUC |\n|---|---|---|---|")
    for method in get_args(StainMethod):
        recipe = {
            "card": card.model_copy(update={"stain": card.stain.using(method)}),
            "network": {
                "name": "multilevel",
                "backbone": "mobilenetv3_large_100.ra_in1k",
                "arguments": {"taps": [3, 4], "hidden": [], "standardise_features": True},
                "frozen": True,
            },
            "data": {"labels": "bach/labels.csv", "hold_out": bach_above_50(data, card)},
            "fit": {"epochs": 2, "tiles_per_epoch": 2400, "learning_rate": 0.002},
        }
        model = train(Recipe.model_validate(recipe), output / method, data=data)
        here, there = _evaluation(model.folder).estimates(), evaluate_model(model.folder, elsewhere).estimates()
        figures = (here["image balanced accuracy"], here["image carcinoma AUC"], there["image carcinoma AUC"])
        print(f"| {method} |", " | ".join(map(_with_interval, figures)), "|", flush=True)


def _evaluation(folder: Path) -> Evaluation:
    return Evaluation.model_validate_json((folder / JSON_FILE).read_bytes())


def _with_interval(figure: Estimate) -> str:
    return f"{figure.value:.2f}" + (" ({:.2f}-{:.2f})".format(*figure.interval) if figure.interval else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("svm", "stain"))
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    (svm_table if given.table == "svm" else stain_table)(given.data, given.folder)


if __name__ == "__main__":
    main()
