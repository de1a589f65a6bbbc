"""The pipeline against the plainest loop that does its job: OpenSlide, one tile at a time, and PyTorch."""

import cv2
import numpy as np
import openslide
import pytest
import torch

from tests.support.results import heatmap, run, tiles
from tests.support.synthetic import write_svs
from wsi_engine.geometry.resample import resize
from wsi_engine.model import bundled_names, load_model
from wsi_engine.model.networks import load_network


def plain_loop(path, model, boxes):
    network, size = load_network(model), (model.card.tile_width_px, model.card.tile_height_px)
    with openslide.OpenSlide(path) as slide, torch.no_grad():
        for x, y, width, height in boxes:
            tile = np.array(slide.read_region((x, y), 0, (width, height)).convert("RGB"))
            tile = cv2.resize(tile, size, interpolation=cv2.INTER_AREA if width >= 2 * size[0] else cv2.INTER_LINEAR)
            yield network(torch.from_numpy(tile)[None])[0].numpy()


def compare(path, name, output, **options):
    summary = run(path, name, output, stain="none", **options)
    rows = tiles(summary)
    rows = rows[(rows[:, :2] + rows[:, 2:4] <= summary.geometry.bounds_px[2:]).all(axis=1)][::3][:16]
    assert len(rows) >= 2
    return np.abs(rows[:, 4:] - list(plain_loop(path, load_model(name), rows[:, :4].astype(int).tolist())))


@pytest.mark.parametrize("name", ["slides/CMU-1-Small-Region.svs", "regions/A03_8.svs"])
def test_tiles_score_as_in_the_plain_loop(data, tmp_path, name):
    assert compare(data / name, "multiscale-cnn", tmp_path).max() < 1e-4


def test_overlapping_tiles_score_as_in_the_plain_loop(data, tmp_path):
    assert compare(data / "regions/A03_8.svs", "multiscale-cnn", tmp_path, mpp=0.42, overlap=0.3).max() < 1e-4


def test_decoding_at_half_size_stays_close_to_the_plain_loop(data, tmp_path):
    assert compare(data / "regions/A03_8.svs", "multiscale-cnn", tmp_path, mpp=0.112).mean() < 0.02


@pytest.mark.parametrize("model", bundled_names())
def test_the_same_tissue_at_20x_and_40x_scores_alike(data, tmp_path, model):
    with openslide.OpenSlide(data / "regions/A03_8.svs") as slide:
        pixels = np.asarray(slide.read_region((1000, 1000), 0, (2400, 2400)).convert("RGB"))
    coarse = run(write_svs(tmp_path / "20x.svs", pixels, 0.467), model, tmp_path)
    fine = run(write_svs(tmp_path / "40x.svs", resize(pixels, 4800, 4800), 0.2335), model, tmp_path)
    assert fine.label == coarse.label
    # Rounding can add a last sliver of cells to one of them.
    assert np.nanmean(np.abs(heatmap(fine)[:, :40, :40] - heatmap(coarse)[:, :40, :40])) < 0.06
