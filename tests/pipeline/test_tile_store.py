import shutil

import numpy as np
import pytest
import zarr

import wsi_engine
from tests.support.colour_model import write_colour_model
from tests.support.results import outcome, run
from tests.support.synthetic import corrupt_tile, overwrite, picture, write_tiff
from wsi_engine.stain import StainSpec
from wsi_engine.storage import tile_store


@pytest.fixture
def store(tmp_path, colour_model, slide):
    return wsi_engine.tile(slide, model=colour_model, output=tmp_path / "stores")


@pytest.mark.parametrize(("stain", "overlap"), [("none", 0), ("macenko", 0.5), ("reinhard", 0.75)])
def test_a_store_scores_exactly_as_its_slide_even_when_moved(tmp_path, colour_model, slide, stain, overlap):
    expected = run(slide, colour_model, tmp_path / "out", stain=stain, overlap=overlap, mpp=0.9)
    wsi_engine.tile(slide, model=colour_model, output=tmp_path / "stores", stain=stain, mpp=0.9)
    slide.unlink()
    moved = (tmp_path / "stores").rename(tmp_path / "moved")
    assert outcome(run(moved, colour_model, tmp_path / "again", stain=stain, overlap=overlap, mpp=0.9)) == outcome(
        expected
    )


def test_a_store_is_sparse_and_lossless(tmp_path, colour_model):
    pixels = picture(2560, 2560, ("benign", (300, 300, 600, 500)))
    store = wsi_engine.tile(write_tiff(tmp_path / "a.tif", pixels), model=colour_model, output=tmp_path / "out")
    image = zarr.open_array(store / "0", mode="r")
    assert np.array_equal(np.moveaxis(image[:, 256:640, 256:640], 0, 2), pixels[256:640, 256:640])
    assert image.nchunks_initialized <= 25 < image.nchunks == 400


def test_damage_in_the_slide_is_remembered(tmp_path, colour_model, slide):
    store = wsi_engine.tile(corrupt_tile(slide, 0, 250, 750), model=colour_model, output=tmp_path / "stores")
    summary = run(store, colour_model, tmp_path / "out")
    assert summary.status == "incomplete" and summary.regions[0].label == "invasive"


def flip_a_byte(chunk):
    middle = chunk.stat().st_size - 40
    overwrite(chunk, middle, bytes([chunk.read_bytes()[middle] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda store: (store / "manifest.json").unlink(), "unfinished"),
        (lambda store: (store / "0/0/4/5").unlink(), "has lost 1 of"),
        (lambda store: (store / "0/0/4/5").write_bytes(b""), "damaged chunk"),
        (lambda store: flip_a_byte(store / "0/0/4/5"), "damaged chunk"),
        (lambda store: shutil.copy(store / "0/0/1/1", store / "0/0/4/5"), "damaged chunk"),
        (lambda store: (store / "survey.npz").write_bytes(b"PK"), "damaged"),
    ],
)
def test_a_store_that_is_not_whole_is_refused_and_made_again(tmp_path, colour_model, slide, store, spoil, cause):
    spoil(store)
    assert cause in run(store, colour_model, tmp_path / "out").error
    wsi_engine.tile(slide, model=colour_model, output=tmp_path / "stores")
    assert run(store, colour_model, tmp_path / "out").label == "invasive"


def test_a_store_that_does_not_suit_the_model_is_refused(tmp_path, colour_model, slide, store):
    out = tmp_path / "out"
    assert "the model needs 2" in run(store, write_colour_model(tmp_path / "coarse", mpp=2), out).error
    assert "--stain none" in run(store, colour_model, out, stain="macenko").error
    assert run(store, write_colour_model(tmp_path / "small", tile_width_px=64), out).label == "invasive"
    normalised = wsi_engine.tile(slide, model=colour_model, output=tmp_path / "normalised", stain="macenko")
    other = write_colour_model(tmp_path / "other", stain=StainSpec(method="macenko", stretch_percentile=90))
    assert "another model" in run(normalised, other, out).error


def test_tiling_goes_on_where_it_stopped_and_is_not_done_twice(tmp_path, colour_model, slide, monkeypatch):
    write, written = tile_store.write_chunks, []

    def count(path, chunks):
        if len(written) >= limit:
            raise OSError("the share went away")
        written.extend(chunks)
        return write(path, chunks)

    monkeypatch.setattr(tile_store, "write_chunks", count)
    options, limit = {"model": colour_model, "output": tmp_path / "stores", "workers": 1}, 50
    with pytest.raises(wsi_engine.WsiEngineError, match="went away"):
        wsi_engine.tile(slide, **options)
    limit = 999
    run(slide, colour_model, tmp_path / "stores")  # which must leave the unfinished store alone
    for _ in range(2):
        store = wsi_engine.tile(slide, **options)
    assert len(written) == len(set(written))
    assert run(store, colour_model, tmp_path / "out").label == "invasive"
