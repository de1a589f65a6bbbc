import json

import pytest
from shapely import box
from shapely.geometry import mapping

import wsi_engine
from tests.support.colour_model import write_mistaken_model
from tests.support.synthetic import COLOURS, lesion_slide, picture, write_tiff
from wsi_engine.errors import ModelError, UsageError
from wsi_engine.model import load_model
from wsi_training.adapting.run import adapt


@pytest.fixture(params=[None, 16], ids=["classifier", "map"])
def model(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(write_mistaken_model(tmp_path / "models/colours", request.param))


def field(folder, name, colour):
    return write_tiff(folder / f"{name}.tif", picture(384, 384, (colour, (0, 0, 384, 384))), tile=None)


def labels_file(folder, name, colour, labels):
    rows = [f"{field(folder, f'{name}{at}', colour).name},{label}" for at, label in enumerate(labels)]
    (folder / f"{name}.csv").write_text("\n".join(["path,label", *rows]))
    return folder / f"{name}.csv"


def calls(model, folder):
    fields = [field(folder, colour, colour) for colour in COLOURS]
    return [result.label for result in wsi_engine.run_many(fields, model=model, output=folder / "calls")]


def test_one_class_is_learnt_the_rest_is_kept_and_rounds_add_up(model, tmp_path):
    assert calls(model, tmp_path) == ["normal", "benign", "invasive", "invasive"]
    first, lines = adapt(labels_file(tmp_path, "a", "in_situ", ["DCIS"] * 8), model, None, {"DCIS": "In situ"}, None)
    assert "Right on held-out corrections: 0 before, 8 after, of 8." in lines and "one label" in lines[-1]
    assert calls(first, tmp_path) == list(COLOURS)
    assert list(load_model(first).card.accuracy.values()) == [0, 8]
    assert load_model(first).card.training_checksums and not load_model(model).card.training_checksums

    second, lines = adapt(labels_file(tmp_path, "b", "benign", ["normal"] * 8), str(first), None, {}, None)
    assert second.name == "colours-adapted-2" and "8 of earlier rounds" in lines[0]
    assert calls(second, tmp_path) == ["normal", "normal", "in_situ", "invasive"]
    lines = adapt(tmp_path / "b.csv", str(second), None, {}, None)[1]
    assert "8 of earlier rounds" in lines[0] and "not known" in lines[-1]


def test_says_when_it_got_worse(model, tmp_path):
    labels = labels_file(tmp_path, "a", "normal", ["normal", "benign"])
    (tmp_path / "outline.json").write_text(
        json.dumps({"geometry": mapping(box(0, 0, 384, 384)), "properties": {"classification": "benign"}})
    )
    labels.write_text("path,label,annotations\na0.tif,normal,\na1.tif,,outline.json")
    assert any("is worse" in line for line in adapt(labels, model, None, {}, None)[1])


def test_learns_from_qupath_with_mapped_names(model, tmp_path):
    slide = lesion_slide(tmp_path / "s.svs", "in_situ")
    result = wsi_engine.run(slide, model=model, output="out")
    with pytest.raises(UsageError, match="holds no decisions"):
        adapt(tmp_path / "out", None, None, {}, None)
    areas = {
        "Tumor": (512, 384, 896, 768),
        "Stroma": (128, 128, 1280, 1024),
        "Ignore*": (0, 0, 99, 99),
        None: (0, 0, 9, 9),
    }
    features = [
        {"geometry": mapping(box(*area)), "properties": {"classification": name}} for name, area in areas.items()
    ]
    (result.output / "from-qupath.geojson").write_text(json.dumps(features))
    for mapped, cause in (({"Stroma": "normal"}, "--map 'Tumor=CLASS'"), ({"Tumor": "bad"}, "no such class")):
        with pytest.raises(UsageError, match=cause):
            adapt(tmp_path / "out", None, None, mapped, None)
    folder, lines = adapt(tmp_path / "out", None, None, {"tumor": "in_situ", "Stroma": "normal"}, None)
    assert any("one slide" in line for line in lines)
    again = wsi_engine.run(slide, model=folder, output="out")
    assert (result.label, again.label) == ("invasive", "in_situ")
    assert again.area_mm2["in_situ"] == pytest.approx(0.147, rel=0.15)


def test_refuses_a_model_without_a_linear_head_and_leaves_nothing(colour_model, tmp_path):
    with pytest.raises(ModelError, match="does not end in a linear layer"):
        adapt(labels_file(tmp_path, "a", "normal", ["normal"]), str(colour_model), tmp_path / "new", {}, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "a0.tif"]
