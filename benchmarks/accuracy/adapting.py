"""What `adapt` gains and costs: `python -m benchmarks.accuracy.adapting DATA MODEL RECIPE`.

Adapts MODEL on half of the BreakHis cases that its RECIPE did not train on, and then on the other half. Each time it
measures the cases that were left out, and the BACH images that the recipe held out.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

from wsi_engine.model import load_model
from wsi_training.adapting.run import adapt
from wsi_training.data.labels import read_labels
from wsi_training.evaluation.run import evaluate_model
from wsi_training.recipe import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "model", "recipe"):
        parser.add_argument(name)
    given = parser.parse_args()
    card, held = load_model(given.model).card, {each.name: each.hold_out for each in load_recipe(given.recipe)[0].data}
    bach, breakhis = (
        [
            each
            for each in read_labels(Path(given.data, name.lower()), card.classes, card.carcinoma_classes)
            if name not in held or each.group in held[name]
        ]
        for name in ("BACH", "BreakHis")
    )
    cases = [group for _, group in sorted({(each.label, each.group) for each in breakhis})]
    halves = [[each for each in breakhis if each.group in cases[start::2]] for start in (0, 1)]

    def show(title, model, examples):
        figures = evaluate_model(model, examples).headline()
        wanted = {name: value for name, value in figures.items() if name.startswith("image") and "balanced" not in name}
        print(f"{title}, {len(examples)} images: {wanted}", flush=True)

    show("BACH, before", given.model, bach)
    for taught, other in (halves, halves[::-1]):
        with tempfile.TemporaryDirectory() as scratch:
            with (labels := Path(scratch, "labels.csv")).open("w", newline="") as file:
                rows = [(each.path.resolve(), each.label, each.group, each.mpp) for each in taught]
                csv.writer(file).writerows([("path", "label", "group", "mpp"), *rows])
            started = time.process_time()
            adapted, lines = adapt(labels, given.model, Path(scratch, "model"), {}, None)
            print(*lines, f"{time.process_time() - started:.1f} s of CPU time", sep="\n")
            show("Other cases, before", given.model, other)
            show("Other cases, after", adapted, other)
            show("BACH, after", adapted, bach)


if __name__ == "__main__":
    main()
