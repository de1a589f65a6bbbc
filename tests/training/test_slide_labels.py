"""Learning from slide labels, and running such a model on slides and on files of features."""

import contextlib
import json
import re
import shlex
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.processes import in_this_process
from tests.support.synthetic import corrupt_tile, picture, write_svs
from wsi_engine.errors import ModelError, SlideError, UsageError
from wsi_engine.execution import threads
from wsi_engine.model import Card, head, load_model
from wsi_engine.pipeline import batch

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial-cohort.md"
TILE_PX = 128


def lay_out(path, number):
    """Twenty tiles of normal tissue, some of them benign. Odd slides have one tile of tumour; its corner is given."""
    corners = [
        (TILE_PX * (1 + at % 5), TILE_PX * (1 + at // 5)) for at in np.random.default_rng(number).permutation(20)
    ]
    labels = ["invasive" if number % 2 else "normal", *["benign"] * (number % 5)]
    patches = [(name, (x, y, x + TILE_PX, y + TILE_PX)) for name, (x, y) in zip(labels, corners, strict=False)]
    write_svs(path, picture(7 * TILE_PX, 6 * TILE_PX, ("normal", np.multiply([1, 1, 6, 5], TILE_PX)), *patches))
    return corners[0]


def write_encoder(folder, **changes):
    """Its four features are the shares of the colours."""
    card = Card(name="colours", output="features", features=4, tile_width_px=TILE_PX, tile_height_px=TILE_PX, mpp=1)
    (write_colour_model(folder) / "card.json").write_text(card.model_copy(update=changes).model_dump_json())
    return folder


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """Where the tutorial has been followed, with a cheap encoder in place of the one that it names."""
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / "slides").mkdir()
    for table, numbers in (("labels.csv", range(12)), ("new.csv", [12, 13, 14, 16])):
        rows = [f"slides/{at}.svs,{'tumour' if at % 2 else 'normal'},patient {at // 2}\n" for at in numbers]
        (folder / table).write_text("".join(["path,label,group\n", *rows]))
        for number in numbers:
            lay_out(folder / f"slides/{number}.svs", number)
    steps = re.findall(r"^```(sh|python)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)
    encoder = write_encoder(folder / "encoder")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "_for_a_child", lambda _: None)
        for language, code in steps:
            if language == "python":
                exec(code)
            else:
                assert in_this_process(*shlex.split(code.replace("phikon-v2", str(encoder)))[1:]) == 0
    return folder


def test_the_tutorial_ends_in_a_table_of_patients(desk):
    patients = wsi_engine.load_cohort(desk / "results").patients
    assert patients[["group", "label", "slides"]].to_numpy().tolist() == [
        ["patient 6", "tumour", 2],
        ["patient 7", "normal", 1],
        ["patient 8", "normal", 1],
    ]
    evaluation = json.loads((desk / "evaluation/evaluation.json").read_text())
    assert evaluation["results"][0]["scores"]["accuracy"]["value"] == 1 and "not a test" not in str(evaluation)

    predictions = pd.read_csv(desk / "my-model/predictions.csv")
    assert list(predictions) == ["path", "label", "group", "fold", "prob_normal", "prob_tumour"]
    assert predictions.iloc[:, :3].equals(pd.read_csv(desk / "labels.csv"))
    assert set(predictions.groupby("group").fold.nunique()) == {1} and predictions.fold.nunique() == 6
    report = (desk / "my-model/report.html").read_text()
    assert all(words in report for words in ("Against logistic regression", "Thresholds", "out of fold"))


def test_attention_lands_on_the_tumour_and_is_called_attention(desk, tmp_path):
    result = wsi_engine.load(desk / "results/13")
    assert (result.label, result.score, result.carcinoma) == ("tumour", result.probabilities["tumour"], None)
    top = result.tiles[result.tiles["attention"].argmax()]
    assert (top["minx"], top["miny"]) == lay_out(tmp_path / "again.svs", 13)
    assert top["attention"] > 5 and result.tiles["attention"].mean() == pytest.approx(1, abs=1e-4)
    tiles = json.loads((result.output / "tiles.geojson").read_text())["features"]
    assert {tuple(tile["properties"]["measurements"]) for tile in tiles} == {("attention",)}
    text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", "", (result.output / "report.html").read_text(), flags=re.S)
    assert "attention" in text and "for tumour" in text and "probabilit" not in text.lower()
    assert "tumour" in result._repr_html_() and result.plot().width >= 900
    assert result.figure().axes[1].get_ylabel() == "attention"


def test_a_head_costs_no_inference_and_knows_its_training_slides(desk, tmp_path, monkeypatch):
    output = shutil.copytree(desk / "features", tmp_path / "out")
    monkeypatch.setattr(threads.Threads, "run", lambda _self, blocks, _keep: [1 / 0 for _ in blocks])
    on_slide = wsi_engine.run(desk / "slides/1.svs", model=desk / "my-model", output=output)
    on_file = wsi_engine.run(desk / "features/1.h5", model=desk / "my-model", output=tmp_path / "files")
    assert on_slide.label == "tumour" and on_file.probabilities == on_slide.probabilities
    assert on_slide.summary.in_training_data and on_file.summary.in_training_data


def test_no_label_without_the_whole_slide(desk, tmp_path):
    lay_out(tmp_path / "torn.svs", 0)
    corrupt_tile(tmp_path / "torn.svs", 0, 300, 300)
    write_svs(tmp_path / "bare.svs", picture(600, 600))
    results = wsi_engine.run_many(sorted(tmp_path.glob("*.svs")), model=desk / "my-model", output=tmp_path / "out")
    assert [(each.status, each.label, each.score) for each in results] == [
        ("no_tissue", None, None),
        ("incomplete", None, None),
    ]
    with pytest.raises(SlideError, match="not read whole"):
        wsi_engine.run(tmp_path / "out/torn/features.h5", model=desk / "my-model", output=tmp_path / "files")


def test_a_head_refuses_another_encoder_or_scale(desk, tmp_path):
    coarser = wsi_engine.run(desk / "slides/0.svs", model=write_encoder(tmp_path / "a", mpp=2), output=tmp_path / "out")
    with pytest.raises(SlideError, match="a scale of 2 um/px, not 1"):
        wsi_engine.run(coarser.output / "features.h5", model=desk / "my-model", output=tmp_path / "files")
    with pytest.raises(SlideError, match="the encoder uni_v2, not colours"):
        wsi_engine.run(trident(tmp_path / "b.h5", np.ones((3, 4))), model=desk / "my-model", output=tmp_path / "files")
    with pytest.raises(UsageError, match="--stain"):
        wsi_engine.run(desk / "slides/0.svs", model=desk / "my-model", stain="macenko", output=tmp_path / "files")

    model = shutil.copytree(desk / "my-model", tmp_path / "model")
    (model / "model.onnx").write_bytes((model / "model.onnx").read_bytes() + b"\0")
    with pytest.raises(ModelError, match="another encoder"):
        load_model(model)
    (model / "card.json").write_text(json.dumps(json.loads((model / "card.json").read_text()) | {"mpp": 2}))
    with pytest.raises(ModelError, match="a scale of 2"):
        load_model(model)


def trident(path, features, magnification=20):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features).attrs["encoder"] = "uni_v2"
        coords = file.create_dataset("coords", data=np.zeros((len(features), 2), np.int64))
        coords.attrs.update(patch_size=256, target_magnification=magnification)
    return path


def stamp(path, features):
    with h5py.File(path, "w") as file:
        file["feats"], file["coords"] = features.astype(np.float16), np.zeros((len(features), 2))
        file.attrs.update(extractor="uni2", unit="um", tile_size_um=128.0, tile_size_px=256)
    return path


@pytest.fixture
def foreign(tmp_path):
    """Three classes that overlap, in the files of two other programs."""
    rng, rows = np.random.default_rng(0), []
    for number, label in enumerate(["low", "mid", "Low", "high", "low"] * 8):
        features = rng.normal(50, 1, (6, 5)) + ["low", "mid", "high"].index(label.lower()) * np.eye(5)[0]
        (trident if number % 2 else stamp)(tmp_path / f"{number}.h5", features)
        rows.append(f"{number}.h5,{label},{number // 2}\n")
    (tmp_path / "labels.csv").write_text("".join(["path,label,group\n", *rows]))
    return tmp_path


def train(folder, *flags):
    return in_this_process("train", "slide-labels", "--data", folder / "labels.csv", "-o", folder / "model", *flags)


def test_other_programs_files_several_positive_classes_and_a_sensitivity(foreign, slide):
    assert train(foreign, "--positive", "mid,HIGH", "--sensitivity", 0.9, "--folds", 3, "--epochs", 60) == 0
    card, predictions = load_model(foreign / "model").card, pd.read_csv(foreign / "model/predictions.csv")
    assert (card.head.classes, card.head.positive) == (("low", "mid", "high"), ("mid", "high"))
    scores, positive = predictions.prob_mid + predictions.prob_high, predictions.label != "low"
    assert (scores[positive] >= card.head.threshold).sum() == 15  # of 16
    assert card.accuracy["out of fold, 40 slides: mid or high sensitivity"] == 15 / 16
    assert card.accuracy["out of fold, 40 slides: mid or high AUC"] == round(roc_auc_score(positive, scores), 4) > 0.85

    results = wsi_engine.run_many([foreign / "labels.csv", slide], model=foreign / "model", output=foreign / "out")
    assert all((each.label != "low") == (each.score >= card.head.threshold) for each in results[:-1])
    assert np.corrcoef([each.score for each in results[:-1]], scores)[0, 1] > 0.9
    assert results[-1].status == "failed" and "holds no encoder" in results[-1].error


def test_wrong_tables_are_refused_before_anything_is_written(foreign, slide):
    table, encoder = (foreign / "labels.csv").read_text(), write_encoder(foreign / "encoder", mpp=0.5)
    trident(foreign / "far.h5", np.ones((2, 5)), magnification=10)
    trident(foreign / "nan.h5", np.full((2, 5), np.nan))
    trident(foreign / "empty.h5", np.ones((0, 5)))
    (foreign / "text.h5").write_text("no features")
    for row, flags, words in (
        ("far.h5,low,x", [], "far.h5: was made with a scale of 1 um/px, not 0.5"),
        ("nan.h5,low,x", [], "nan.h5: holds features that are not finite"),
        ("empty.h5,low,x", [], "empty.h5: no tissue"),
        ("text.h5,low,x", [], "text.h5: cannot be read as features"),
        ("far.h5,rare,x", [], "too few patients are labelled rare"),
        ("slide.svs,low,x", [], "Name one with --encoder"),
        ("", ["--encoder", encoder], "takes only tiles of 128 px"),
        ("", ["--encoder", encoder, "--tile", 128], "the encoder uni2, not colours"),
        ("", ["--positive", "worst"], "not among the labels"),
        ("", ["--sensitivity", 95], "out of range"),
    ):
        (foreign / "labels.csv").write_text(table + row)
        with pytest.raises(wsi_engine.WsiEngineError, match=words):
            train(foreign, *flags)
    assert not list(foreign.glob("*model*"))


def test_a_head_reads_a_slide_in_parts(monkeypatch):
    rng = np.random.default_rng(0)
    shapes = [(2, 256, 8), (2, 1, 8), (2, 8, 1), (2, 8, 3), (2, 256, 3), (2, 1, 3)]
    weights = head.HeadWeights(*(rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes))
    tiles = rng.normal(size=(5000, 256)).astype(np.float32)
    probabilities, attention = weights.attend(len(tiles), tiles.__getitem__)
    monkeypatch.setattr(head, "_NUMBERS_AT_ONCE", 256 * 70)
    tracemalloc.start()
    in_parts = weights.attend(len(tiles), lambda part: tiles[part].copy())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tiles.nbytes / 10
    np.testing.assert_allclose(in_parts[0], probabilities, rtol=1e-4)
    np.testing.assert_allclose(in_parts[1], attention, rtol=1e-3)


def test_real_embeddings_of_ductal_and_lobular_carcinoma(data, tmp_path):
    table = pd.read_csv(data / "bags/labels.csv")
    with np.load(data / "bags/breast.npz") as bags:
        for name in table.slide:
            with h5py.File(tmp_path / f"{name}.h5", "w") as file:
                file["features"] = bags[name]
    table.assign(path=table.slide + ".h5").to_csv(tmp_path / "labels.csv", index=False)
    assert train(tmp_path) == 0
    predictions = pd.read_csv(tmp_path / "model/predictions.csv")
    assert load_model(tmp_path / "model").card.head.positive == ("lobular",)
    assert roc_auc_score(predictions.label == "lobular", predictions.prob_lobular) >= 0.88
