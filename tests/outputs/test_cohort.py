"""The tables of a cohort, from a list of slides with columns of its own."""

import shutil

import pandas as pd
import pytest

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.synthetic import picture, write_svs
from wsi_engine.errors import UsageError
from wsi_engine.pipeline.batch import run_batch
from wsi_engine.slide.sources import find_sources

LIST = """path,group,label,Age (years),change,note
./slides/normal-1.svs,007,healthy,51,-1.5,=1+1
slides/benign-1.svs,007,,51,2,
slides/normal-2.svs,NA,,,,
slides/gone.svs,NA,,,,
slides/invasive-1.svs,Ann,,,,
slides/lost.svs,ann ,,,,
slides/normal-3.svs,,,,,
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory, colour_model):
    folder = tmp_path_factory.mktemp("cohort")
    (folder / "slides").mkdir()
    for name in ("normal-1", "normal-2", "normal-3", "benign-1", "invasive-1"):
        write_svs(folder / f"slides/{name}.svs", picture(640, 512, (name[:-2], (64, 64, 512, 448))))
    (folder / "list.csv").write_text(LIST)
    wsi_engine.run_many(folder / "list.csv", model=colour_model, output=folder / "out")
    return folder


def test_a_lists_columns_come_back_and_merge(done):
    slides = wsi_engine.load_cohort(done / "out").slides
    merged = pd.read_csv(done / "list.csv").merge(pd.read_csv(done / "out/slides.csv"), on="path", validate="1:1")
    assert merged.label_y.fillna("").tolist() == ["normal", "benign", "normal", "", "invasive", "", "normal"]
    first = slides.set_index("path").loc["./slides/normal-1.svs"]
    assert first[["group", "list_label", "Age (years)", "change", "note"]].tolist() == [
        *("007", "healthy", 51, -1.5, "=1+1")
    ]
    assert ",'=1+1" in (done / "out/slides.csv").read_text()  # so that no spreadsheet runs it


def test_a_patient_takes_the_most_severe_and_is_not_cleared_while_a_slide_has_no_answer(done):
    patients = wsi_engine.load_cohort(done / "out").patients.fillna({"label": ""})
    assert patients[["group", "status", "label", "needs_review", "slides", "unanswered"]].to_numpy().tolist() == [
        ["007", "ok", "benign", False, 2, 0],
        ["Ann", "incomplete", "invasive", True, 2, 1],
        ["NA", "incomplete", "", True, 2, 1],
    ]
    assert patients.score.isna().tolist() == [False, False, True]
    assert patients.deciding_slide[0] == str(done / "slides/benign-1.svs")


def test_regions_are_those_of_the_summaries(done):
    regions = wsi_engine.load_cohort(done / "out").regions
    assert regions[["path", "group", "id", "label"]].to_numpy().tolist() == [
        ["slides/benign-1.svs", "007", 1, "benign"],
        ["slides/invasive-1.svs", "Ann", 1, "invasive"],
    ]
    (region,) = wsi_engine.load(done / "out/invasive-1").regions
    assert (regions.area_mm2[1], regions.right[1]) == (region.area_mm2, round(region.bounds_px[2], 1))


def test_later_runs_keep_the_columns_and_a_corrected_list_replaces_its_rows(done, colour_model, tmp_path):
    output = shutil.copytree(done / "out", tmp_path / "out")
    cohort = wsi_engine.load_cohort(output)
    other = write_colour_model(tmp_path / "other", name="other")
    wsi_engine.run(done / "slides/benign-1.svs", model=other, output=output)
    assert cohort.patients.status[0] == "mixed_models" and pd.isna(cohort.patients.label[0])

    (done / "list.csv").write_text(LIST.replace("slides/gone.svs,NA,,,,\n", ""))
    wsi_engine.run_many(done / "list.csv", model=colour_model, output=output)
    (done / "list.csv").write_text(LIST)
    assert cohort.patients.label.tolist() == ["benign", "invasive", "normal"]


def test_a_run_that_stops_early_clears_nobody(done, colour_model, tmp_path):
    options = wsi_engine.options.Options(model=colour_model, output=tmp_path)
    sources = find_sources([done / "list.csv"])[:2]

    def only_the_first(slide):
        return wsi_engine.pipeline.run_slide(slide) if slide.source == sources[0] else []

    assert [each.label for each in run_batch(options, sources, work=only_the_first)] == ["normal"]
    (patient,) = wsi_engine.load_cohort(tmp_path).patients.itertuples()
    assert (patient.status, patient.unanswered) == ("incomplete", 1) and pd.isna(patient.label)


def test_without_groups_there_is_no_table_of_patients(slide, colour_model, tmp_path):
    wsi_engine.run(slide, model=colour_model, output=tmp_path / "out")
    with pytest.raises(UsageError, match="has the column `group`"):
        _ = wsi_engine.load_cohort(tmp_path / "out").patients
