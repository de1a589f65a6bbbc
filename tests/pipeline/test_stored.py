"""What is stored is not computed again, and several models share one reading."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import zarr

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.processes import wsi_engine as command
from tests.support.results import outcome, run, table, tiles
from tests.support.synthetic import lesion_slide, picture, write_svs
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.pipeline import survey
from wsi_engine.slide.mosaic import Mosaic


@pytest.fixture
def scored(monkeypatch):
    predict, seen = OnnxBackend.predict, []
    monkeypatch.setattr(OnnxBackend, "predict", lambda self, tiles: seen.extend(tiles) or predict(self, tiles))
    return seen


def test_another_fusion_costs_no_survey_and_no_inference(tmp_path, colour_model, slide, scored, monkeypatch):
    expected = outcome(run(slide, colour_model, tmp_path / "fresh", fusion="max", overlap=0.5))
    run(slide, colour_model, tmp_path / "out", overlap=0.5)
    scored.clear()
    monkeypatch.delattr(survey, "survey_slide")
    assert outcome(run(slide, colour_model, tmp_path / "out", fusion="max", overlap=0.5)) == expected
    assert not scored


def test_the_stored_array_holds_each_tiles_probabilities(tmp_path, colour_model, slide):
    summary = run(slide, colour_model, tmp_path / "out")
    stored, rows = zarr.open_array(Path(summary.output, "predictions.zarr"), mode="r")[:], tiles(summary)
    columns, lines = (rows[:, :2] // 128).astype(int).T
    assert np.abs(stored[lines, columns] - rows[:, 4:]).max() < 1e-6
    assert np.isfinite(stored[..., 0]).sum() == summary.tiles


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
def test_damaged_predictions_are_computed_again(tmp_path, colour_model, slide, scored, spoil):
    expected = outcome(first := run(slide, colour_model, tmp_path / "out"))
    (chunk,) = (path for path in Path(first.output, "predictions.zarr/c").rglob("*") if path.is_file())
    chunk.write_bytes(spoil(chunk.read_bytes()))
    assert outcome(run(slide, colour_model, tmp_path / "out", fusion="max"))[1:] == expected[1:]
    assert len(scored) == 2 * first.tiles


def test_several_models_give_what_each_gives_alone_from_one_reading(tmp_path, monkeypatch):
    slide = write_svs(tmp_path / "a.svs", picture(4000, 3000, ("normal", (99, 99, 3900, 2900))), downsamples=(1, 8))
    models = [write_colour_model(tmp_path / "a"), write_colour_model(tmp_path / "b", tile_width_px=96, mpp=1.2)]
    decode, decoded = Mosaic._tile, Counter()
    monkeypatch.setattr(Mosaic, "_tile", lambda *arguments: decoded.update([counting]) or decode(*arguments))
    counting = "alone"
    alone = [run(slide, model, tmp_path / f"only-{model.name}") for model in models]
    counting = "together"
    together = wsi_engine.run_many(slide, model=models, output=tmp_path / "out")
    assert [outcome(each.summary) for each in together] == [outcome(each) for each in alone]
    assert [each.output for each in together] == [tmp_path / "out/a/a", tmp_path / "out/b/a"]
    assert decoded["together"] < 0.65 * decoded["alone"]


def test_on_the_command_line_each_model_has_a_folder_and_fails_alone(tmp_path, colour_model):
    (scans := tmp_path / "scans").mkdir()
    lesion_slide(scans / "x.svs"), lesion_slide(scans / "y.svs", "benign")
    fine = write_colour_model(tmp_path / "fine", mpp=0.25)
    for _ in range(2):  # the second time, the results lie in the folder that is searched
        done = command("run", scans, "--model", colour_model, "--model", fine, "-o", scans / "out", "--json")
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        assert [line["label"] for line in lines] == ["invasive", None, "benign", None] and done.returncode == 1
    assert [row["label"] for row in table(scans / "out/colours")] == ["invasive", "benign"]
    assert all("too coarse" in row["error"] for row in table(scans / "out/fine"))


def test_models_of_one_name_keep_separate_results(tmp_path, slide):
    models = [write_colour_model(tmp_path / each / "model", description=each) for each in "ab"]
    first, second = wsi_engine.run_many(slide, model=models, output=tmp_path / "out")
    assert first.output.parent != second.output.parent and first.label == second.label == "invasive"
    with pytest.raises(wsi_engine.UsageError, match="run_many"):
        wsi_engine.run(slide, model=models)
