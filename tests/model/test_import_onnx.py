from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from tests.model.foreign import ANSWERS, SIDE, served, softmax, tiles, weights, write_onnx
from wsi_engine.errors import ModelError, UsageError
from wsi_engine.model.convert import importer
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.session import open_session, run

CLASSES = ("tumour", "fat", "stroma")


@pytest.fixture
def convert(tmp_path):
    def convert(form=None, ask=None, **answers):
        source = write_onnx(tmp_path / "foreign.onnx", **form or {})
        return import_model(source, tmp_path / "out", ANSWERS | answers, ask=ask).model

    return convert


def logits(pixels, outputs=3):
    return pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1) @ weights(outputs, pixels[0].size // 3)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"ending": ["Softmax"]},
        {"ending": ["Softmax", "Abs"]},
        {"ending": ["LogSoftmax"]},
        {"shape": (1, 3, SIDE, SIDE), "reshape": [1, -1]},
        {"shape": (4, 3, SIDE, SIDE), "reshape": [4, -1]},
        {"opset": 6},
        {"opset": 7},
        {"opset": 11, "ending": ["Softmax"]},
        {"opset": 21},
        {"external": True},
        {"element": "double"},
        {"element": "float16"},
    ],
    ids=str,
)
def test_every_form_gives_the_same_probabilities_in_any_batch(convert, tmp_path, form):
    model = convert(form)
    (tmp_path / "weights.data").unlink(missing_ok=True)
    expected = softmax(logits(tiles() / 255))
    assert model.card.classes == ("fat", "stroma", "tumour")
    np.testing.assert_allclose(served(model, tiles(), CLASSES), expected, atol=3e-4)
    np.testing.assert_allclose(run(open_session(model.graph_path), tiles()), expected[:, [1, 2, 0]], atol=3e-4)
    assert sorted(path.name for path in model.folder.iterdir()) == ["card.json", "model.onnx"]
    onnx.checker.check_model(model.graph_path, full_check=True)


def test_a_batch_of_one_that_is_built_in_stays(tmp_path):
    graph = onnx.load(write_onnx(tmp_path / "a.onnx", shape=(1, 3, SIDE, SIDE)))
    graph.graph.node[1].attribute.append(helper.make_attribute("axis", 0))
    onnx.save(graph, tmp_path / "a.onnx")
    model = import_model(tmp_path / "a.onnx", tmp_path / "out", ANSWERS).model
    assert open_session(model.graph_path).get_inputs()[0].shape[0] == 1
    np.testing.assert_allclose(served(model, tiles(), CLASSES), softmax(logits(tiles() / 255)), atol=1e-5)


def test_channels_last_blue_first_and_own_scaling(convert):
    form = {"shape": ("n", SIDE, 24, 3)}
    model = convert(form, bgr=True, scaling=None, mean="0.7, 0.5, 0.6", std="0.5,0.6,0.7")
    pixels = tiles(24, SIDE)
    rows = ((pixels[..., ::-1] / 255 - [0.7, 0.5, 0.6]) / [0.5, 0.6, 0.7]).reshape(len(pixels), -1)
    assert (model.card.tile_width_px, model.card.tile_height_px) == (24, SIDE)
    np.testing.assert_allclose(served(model, pixels, CLASSES), softmax(rows @ weights(3, 24 * SIDE)), atol=1e-5)


def test_a_graph_of_bytes_needs_no_scaling(convert):
    model = convert({"element": "uint8", "gain": 1 / 255}, scaling=None)
    np.testing.assert_allclose(served(model, tiles(), CLASSES), softmax(logits(tiles() / 255)), atol=1e-5)


@pytest.mark.parametrize("size", [(25, 25), (77, 41), (19, 16), (350, 350)])
def test_resizing_is_pillows(convert, size):
    model = convert(tile=size, resize=SIDE)
    pixels = tiles(*size)
    small = np.stack([Image.fromarray(tile).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for tile in pixels])
    np.testing.assert_allclose(served(model, pixels, CLASSES), softmax(logits(small / 255)), atol=5e-6)


@pytest.mark.parametrize("ending", [[], ["Sigmoid"]])
@pytest.mark.parametrize(("names", "other"), [("tumour", "not tumour"), ("rest,tumour", "rest")])
def test_a_lone_output_becomes_two_classes(convert, ending, names, other):
    model = convert({"outputs": 1, "ending": ending, "gain": 3}, classes=names, output="classes")
    chance = 1 / (1 + np.exp(-3 * logits(tiles() / 255, 1)))
    assert model.card.classes == (other, "tumour")
    np.testing.assert_allclose(served(model, tiles(), model.card.classes), np.hstack([1 - chance, chance]), atol=1e-5)


def test_classes_are_put_in_order_of_severity(convert):
    model = convert(
        {"outputs": 5}, classes='inv,"fat, loose",dcis,stroma,adh', lesions="adh,dcis,inv", carcinoma="inv,dcis"
    )
    assert model.card.classes == ("fat, loose", "stroma", "adh", "dcis", "inv")
    assert model.card.carcinoma_classes == ("dcis", "inv")
    found = served(model, tiles(), ["inv", "fat, loose", "dcis", "stroma", "adh"])
    np.testing.assert_allclose(found, softmax(logits(tiles() / 255, 5)), atol=1e-5)


def test_one_of_several_outputs_must_be_named(tmp_path):
    graph = onnx.load(write_onnx(tmp_path / "a.onnx"))
    graph.graph.output.insert(0, helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["n", 768]))
    onnx.save(graph, tmp_path / "a.onnx")
    with pytest.raises(ModelError, match=r"rows, y0.*--graph-output"):
        import_model(tmp_path / "a.onnx", tmp_path / "out", ANSWERS)
    model = import_model(tmp_path / "a.onnx", tmp_path / "out", ANSWERS | {"graph_output": "y0"}).model
    np.testing.assert_allclose(served(model, tiles(), CLASSES), softmax(logits(tiles() / 255)), atol=1e-5)


@pytest.mark.parametrize(
    ("form", "answers", "message"),
    [
        ({}, dict.fromkeys(ANSWERS), "--classes.*--lesions.*--carcinoma.*--mpp.*--scaling"),
        ({}, {"lesions": None}, "--lesions: Which of tumour, fat, stroma"),
        ({"shape": ("n", 3, "h", "w")}, {}, "--tile"),
        ({}, {"tile": 32}, "takes only 16x16 px"),
        ({}, {"lesions": "tumor"}, "'tumor' is not among the classes: tumour, fat, stroma"),
        ({}, {"lesions": "fat"}, "'tumour' is not among the lesions: fat"),
        ({}, {"lesions": "tumour,fat"}, "must come last"),
        ({}, {"lesions": "fat,stroma,tumour"}, "every class"),
        ({}, {"classes": "tumour,fat,fat"}, "twice"),
        ({}, {"classes": "tumour,fat"}, "3 output.* 2 class"),
        ({}, {"mpp": 500}, "--mpp 500"),
        ({}, {"scaling": "imagnet"}, "--scaling imagnet"),
        ({}, {"mean": "0.5"}, "either --scaling"),
        ({}, {"scaling": None, "mean": "123.7,116.3,103.5", "std": "58,57,57"}, "--mean"),
        ({}, {"scores": "probabilities"}, "not probabilities"),
        ({"ending": ["Sigmoid"]}, {}, "add up to 1.*--output values"),
        ({"ending": ["Sigmoid"]}, {"scores": "logits"}, "add up to 1.*--output values"),
        ({"ending": ["Softmax"]}, {"scores": "logits"}, "Give --scores probabilities"),
        ({"outputs": 1, "ending": ["Sigmoid"]}, {"classes": "tumour", "scores": "logits"}, "gives no logits"),
        ({"outputs": 1, "gain": 50}, {"classes": "tumour"}, "--scores.*--output values"),
        ({}, {"output": "map"}, "no map"),
        ({}, {"output": "values"}, "--classes is for --output classes or map"),
        ({}, {"values": "a,b,c"}, "--values is for --output values"),
        ({}, {"output": "out/folder"}, "--output out/folder: .*'map'"),
        ({"outputs": 1, "ending": ["Sigmoid", "Abs"]}, {"classes": "tumour"}, "Say which with --scores"),
        ({"ending": ["Log", "Log"]}, {}, "not finite"),
        ({"ending": ["Mystery"]}, {}, "cannot load"),
        ({"shape": ("n", 1, 48, 48)}, {}, "no model of colour tiles"),
        ({"element": "uint8"}, {}, "takes bytes"),
    ],
)
def test_nothing_is_guessed_and_nothing_is_left_behind(convert, tmp_path, form, answers, message):
    with pytest.raises(UsageError, match=message) as raised:
        convert(form, **answers)
    assert "\n" not in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["foreign.onnx"]


def test_a_person_is_asked_and_asked_again_after_a_mistake(convert):
    replies, questions = iter(["tumor", "tumour", "none", "0,5", "0.5"]), []
    model = convert(
        ask=lambda question: questions.append(question) or next(replies), lesions=None, carcinoma=None, mpp=None
    )
    assert "'tumor' is not among" in questions[1]
    assert (model.card.lesion_classes, model.card.carcinoma_classes, model.card.mpp) == (("tumour",), (), 0.5)


def test_a_wrong_conversion_is_caught(convert, tmp_path, monkeypatch):
    write = importer.write_wrapped

    def misorder(*given, any_batch):
        write(*given[:-1], replace(given[-1], order=[0, 1, 2]), any_batch=any_batch)

    monkeypatch.setattr(importer, "write_wrapped", misorder)
    with pytest.raises(ModelError, match="differs from the original"):
        convert()
    assert not (tmp_path / "out").exists()


def test_damaged_files(tmp_path):
    whole = write_onnx(tmp_path / "a.onnx").read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(ModelError, match="cannot be read as ONNX"):
            import_model(tmp_path / "a.onnx", tmp_path / "out", ANSWERS)
    write_onnx(tmp_path / "a.onnx", external=True)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(ModelError, match=r"weights\.data"):
        import_model(tmp_path / "a.onnx", tmp_path / "out", ANSWERS)
