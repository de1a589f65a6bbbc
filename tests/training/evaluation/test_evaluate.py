import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import shapely
from PIL import Image

import wsi_engine
from tests.support import processes
from tests.support.colour_model import write_colour_model
from tests.support.synthetic import COLOURS, picture, write_scenes
from wsi_engine.errors import UsageError
from wsi_engine.model import load_model
from wsi_engine.options import Options
from wsi_engine.slide.fingerprint import fingerprint
from wsi_training.data.labels import read_labels
from wsi_training.evaluation.report import Activations, Curves, Features, write_report
from wsi_training.evaluation.results import Evaluation
from wsi_training.evaluation.run import evaluate_model

CLASSES = tuple(COLOURS)
TILE_PX, MPP = 128, 1


def paint(path, layout, *extra):
    """An image with a tile for each class index in `layout`, and any further (label, box) on top."""
    tiles = [(CLASSES[index], np.multiply([x, y, x + 1, y + 1], TILE_PX)) for (y, x), index in np.ndenumerate(layout)]
    height, width = np.multiply(np.shape(layout), TILE_PX)
    Image.fromarray(picture(width, height, *tiles, *extra)).save(path, compress_level=0)


def evaluate(model, table, **options):
    (model.parent / "labels.csv").write_text(table)
    card = load_model(model).card
    examples = read_labels(model.parent / "labels.csv", card.classes, card.carcinoma_classes)
    return evaluate_model(model, examples, Options(mpp=MPP, workers=1, **options))


@pytest.fixture
def model(tmp_path):
    return write_colour_model(tmp_path / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    for index in range(4):
        paint(folder / f"{index}.png", [[index] * 3])
    # Two doubtful votes for normal, and one certain for invasive.
    paint(folder / "split.png", [[0, 0, 3]], ("benign", (0, 0, 256, 40)))
    paint(folder / "partial.png", [[2] * 3])
    Image.new("RGB", (192, 64), (243, 243, 243)).save(folder / "glass.png")
    (folder / "<b>broken.png").write_bytes(b"not an image")
    return folder


@pytest.fixture(scope="module")
def evaluation(folder):
    rows = [f"{index}.png,{name},p{index}" for index, name in enumerate(CLASSES)]
    rows += ["split.png,invasive,p4", "partial.png,carcinoma,p5", "glass.png,normal,p6", "<b>broken.png,benign,"]
    return evaluate(write_colour_model(folder / "model"), "\n".join(["path,label,group", *rows]))


def test_images_without_an_answer_count_as_wrong(evaluation):
    scores = evaluation.find("image", "classes").scores
    assert scores.confusion == [[1, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 1, 0, 0], [1, 0, 0, 1, 0]]
    assert evaluation.headline()["image accuracy"] == round(4 / 7, 4)
    assert [image.status for image in evaluation.unanswered] == ["no_tissue", "failed"]
    assert evaluation.caveats[0].startswith("2 of 8 images got no answer (1 no tissue, 1 failed)")
    assert evaluation.caveats[1].startswith("1 of 8 images have no group")


def test_each_vote_is_judged_and_partial_labels_count_for_two_classes(evaluation):
    by_vote = evaluation.find("image", "carcinoma").by_vote
    assert by_vote["majority"].confusion == [[2, 0, 2], [1, 3, 0]]
    assert by_vote["max"].confusion == [[2, 0, 2], [0, 4, 0]]
    assert evaluation.headline()["image carcinoma AUC"] == 1


def test_tiles_take_their_images_label(evaluation):
    assert evaluation.find("tile", "classes").scores.confusion[3] == [2, 0, 0, 4, 0]
    assert evaluation.find("tile", "carcinoma").scores.confusion == [[6, 0, 0], [2, 10, 0]]


def test_answers_are_those_of_a_run(evaluation, folder, tmp_path):
    image = evaluation.images[4]
    for vote, label in image.votes.items():
        wsi_engine.run(image.path, model=folder / "model", mpp=MPP, fusion=vote, output=tmp_path / vote, workers=1)
        summary = json.loads(next((tmp_path / vote).glob("*/summary.json")).read_text())
        assert (summary["label"], summary["probabilities"]) == (label, image.probabilities)


def test_a_slide_is_judged_by_its_label_or_by_its_annotated_tiles(model, tmp_path):
    layout = np.zeros((9, 10), int)
    layout[:3, 6:] = 3
    for name in ("labelled", "annotated"):
        paint(tmp_path / f"{name}.png", layout)
    outlines = {"Invasive": (5, 0, 10, 3.4), "Normal": (0, 6.4, 2, 9)}
    features = [
        {"geometry": shapely.box(*np.multiply(box, TILE_PX)).__geo_interface__, "properties": {"classification": name}}
        for name, box in outlines.items()
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    result = evaluate(model, "path,label,annotations\nlabelled.png,invasive\nannotated.png,,a.geojson\n")
    assert [(image.correct, image.tiles_judged) for image in result.images] == [(True, 0), (None, 21)]
    assert result.find("image", "classes").scores.count == 1
    assert result.find("tile", "classes").scores.confusion[::3] == [[6, 0, 0, 0, 0], [3, 0, 0, 12, 0]]


def test_two_class_labels_alone(model, tmp_path):
    paint(tmp_path / "a.png", [[1]])
    result = evaluate(model, "path,label\na.png,Non-carcinoma\n")
    assert [(each.level, each.task) for each in result.results] == [("image", "carcinoma"), ("tile", "carcinoma")]
    assert result.headline()["image carcinoma specificity"] == 1
    assert "n/a" in write_report(tmp_path / "out", result).read_text()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_any_classes_are_served_and_their_names_stay_text(tmp_path):
    classes = ("<script>x</script>", "$\\bad$ 腫瘍 {{7*7}}", "c", "d")
    model = write_colour_model(tmp_path / "model", classes=classes, lesion_classes=classes[1:], carcinoma_classes=())
    for index in range(2):
        paint(tmp_path / f"{index}.png", [[index]])
    result = evaluate(model, f"path,label\n0.png,{classes[0]}\n1.png,{classes[1]}\n")
    assert {each.task for each in result.results} == {"classes"}
    page = Page(write_report(tmp_path / "out", result))
    assert "script" not in page.tags
    assert all(name in page.text for name in classes[:2])


def test_the_training_report_is_one_file(evaluation, tmp_path):
    rng = np.random.default_rng(0)
    curves = Curves([1, 2, 3], {"Loss": {"training": [3, 2, 1], "validation": [np.nan, 2.5, np.nan]}})
    features = Features(rng.normal(size=(15, 8)).astype(np.float32), [*CLASSES, "carcinoma"] * 3)
    activations = Activations(rng.integers(0, 256, (64, 64, 3), np.uint8), np.zeros((3, 31, 31), np.float32))
    page = Page(write_report(tmp_path, evaluation, curves, features, activations))
    assert len(page.sources) == 4 * 2 + 1 + 1 + 1 + 3
    assert all(source.startswith("data:image/") for source in page.sources)
    for words in ("Learning curves", "features of 15 tiles", "<b>broken.png", "split.png", evaluation.caveats[0]):
        assert words in page.text
    assert Evaluation.model_validate_json((tmp_path / "evaluation.json").read_text()) == evaluation


def test_another_report_is_not_overwritten(evaluation, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UsageError, match="is not an evaluation's"):
        write_report(tmp_path, evaluation)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_the_command(model, tmp_path):
    def command(*flags):
        return processes.wsi_engine("evaluate", model, "images", "--workers", 1, *flags, cwd=tmp_path)

    (tmp_path / "images/In Situ").mkdir(parents=True)
    paint(tmp_path / "images/In Situ/a.png", [[2]])
    done = command("--mpp", str(MPP))
    assert done.returncode == 0
    assert re.search(r"image accuracy +1\.000", done.stdout)
    assert (tmp_path / "evaluation/report.html").exists()

    no_scale = command("--json")
    assert no_scale.returncode == 1
    assert "--default-mpp" in no_scale.stderr
    assert json.loads(no_scale.stdout)["images"][0]["status"] == "failed"

    (tmp_path / "images/In Situ").rename(tmp_path / "images/tumour")
    wrong = command()
    assert (wrong.returncode, wrong.stderr.count("\n")) == (2, 1)
    assert "'tumour'" in wrong.stderr


def test_stored_results_are_compared_with_a_model_that_was_trained_on_the_images(tmp_path, capsys):
    truths = ["normal", "benign", "in_situ", "invasive"] * 3
    for number, name in enumerate(truths):
        paint(tmp_path / f"{number}.png", [[CLASSES.index(name)] * (1 + number // 4)])
    (labels := tmp_path / "labels.csv").write_text(
        "path,label,mpp\n" + "".join(f"{number}.png,{name},1\n" for number, name in enumerate(truths))
    )
    seen = [fingerprint([tmp_path / f"{number}.png"]) for number in range(3)]
    right = write_colour_model(tmp_path / "right", name="right", training_checksums=seen)
    swapped = write_colour_model(tmp_path / "swapped", name="swapped", classes=(*CLASSES[:2], *CLASSES[:1:-1]))
    wsi_engine.run_many(labels, model=right, output=tmp_path / "results")
    shutil.rmtree(right)

    def command(*flags):
        code = processes.in_this_process("evaluate", tmp_path / "results", labels, "-o", tmp_path / "out", *flags)
        return code, Evaluation.model_validate_json((tmp_path / "out/evaluation.json").read_text())

    code, result = command("--against", swapped)
    assert code == 0 and capsys.readouterr().out.startswith(
        "This is not a test: the model was trained on 3 of these 12"
    )
    page = Page(tmp_path / "out/report.html").text
    assert (
        page.index("This is not a test") < page.index("Image accuracy, on training data") < page.index("Against swap")
    )
    accuracy, sensitivity = (
        result.comparison.figures[f"image {name}"] for name in ("accuracy", "carcinoma sensitivity")
    )
    assert (accuracy.own.value, accuracy.other.value, accuracy.difference.value) == (1, 0.5, 0.5)
    assert accuracy.difference.interval == pytest.approx([1 - end for end in accuracy.other.interval[::-1]])
    assert (sensitivity.difference.value, sensitivity.difference.interval) == (0, None)

    paint(tmp_path / "0.png", [[3]] * 2)
    code, result = command()
    assert code == 1 and "no result of it as it is" in result.unanswered[0].error
    with pytest.raises(UsageError, match="cannot change"):
        command("--fusion", "max")


def test_without_any_answer_there_are_no_figures(folder, tmp_path):
    evaluation = evaluate(write_colour_model(folder / "model"), "path,label\nglass.png,normal\n<b>broken.png,benign")
    assert evaluation.results == [] and evaluation.headline() == {}
    page = write_report(tmp_path, evaluation).read_text()
    assert "0.00" not in page and "2 of 2 images got no answer" in page


def test_a_file_with_several_scenes_is_one_example_with_its_most_severe_label(model, tmp_path):
    write_scenes(tmp_path / "a.ome.tif", "normal", "invasive", None)
    write_scenes(tmp_path / "b.ome.tif", "normal", "grey")
    images = evaluate(model, "path,label\na.ome.tif,invasive\nb.ome.tif,normal\n").images
    assert [(image.label, image.correct) for image in images] == [("invasive", True), (None, False)]
