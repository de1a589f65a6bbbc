"""What every backend must do, against FP32 on the CPU. On a GPU, `make gpu-check` runs this file and allows no skip."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tests.backends.tiles import real_tiles
from tests.model.foreign import import_kind
from tests.support.results import run, tiles
from tests.support.synthetic import picture, write_tiff
from wsi_engine.backends import driver
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.gpu import compile_model, open_torch
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.backends.tensorrt.library import open_libraries
from wsi_engine.errors import BackendError
from wsi_engine.model import bundled_names, load_model, weights
from wsi_engine.model import session as plain
from wsi_engine.model.agreement import largest_difference
from wsi_engine.model.convert.export import export_model
from wsi_engine.model.drawn import drawn_tiles
from wsi_engine.model.networks import load_network

TOLERANCE = {"fp16": 0.01, "fp32": 0.001}
ON_GPU = [(name, "gpu", precision) for name in ("torch", "tensorrt") for precision in TOLERANCE]
WAYS = [("onnx", "cpu", "fp32"), ("torch", "cpu", "fp32"), ("tensorrt", "stand-in", "fp16"), *ON_GPU]


def need_hardware(name):
    try:
        open_libraries() if name == "tensorrt" else driver.count_gpus()
    except BackendError as error:
        (pytest.fail if os.environ.get("WSI_ENGINE_NEED_GPU") else pytest.skip)(str(error).split(". ")[0])


@pytest.fixture(params=WAYS, ids="-".join)
def way(request):
    name, place, _ = request.param
    if place == "gpu":
        need_hardware(name)
    elif place == "stand-in":
        request.getfixturevalue("gpu")
    return request.param


def serve(model, name, place, precision):
    if name == "torch":
        return open_torch(model, precision, on_gpu=place == "gpu")
    return compile_model(model, precision).backend if name == "tensorrt" else OnnxBackend(model)


@cache
def cases(slide, folder):
    model = load_model(folder)
    pixels = real_tiles(slide, model, 6) + drawn_tiles(model.card)[::11]  # a slide may be of one class throughout
    return pixels, plain.run(plain.open_session(model.graph_path), np.stack(pixels))


@pytest.mark.parametrize("name", [*bundled_names(), "svm", "xception"])
def test_probabilities_of_real_tiles_are_the_reference(way, name, models, real_slide):
    if name == "xception" and way[1] != "gpu":
        pytest.skip("takes minutes on a CPU")
    pixels, expected = cases(real_slide, models(name).folder)
    found = serve(models(name), *way).predict(pixels)
    assert found.dtype == np.float32
    assert np.abs(found - expected).max() <= TOLERANCE[way[2]]
    assert name == "xception" or np.ptp(expected, axis=0).max() > 0.03, "the tiles must differ, or anything would pass"


def test_many_callers_with_strided_tiles_each_get_their_own_answers(way, models):
    model = models("small")
    canvas = np.hstack(drawn_tiles(model.card))
    views = [canvas[:, left : left + 64] for left in range(0, 700, 2)]
    expected = plain.run(plain.open_session(model.graph_path), np.stack(views))
    assert np.ptp(expected, axis=0).max() > 0.2
    parts = [slice(0, 300), slice(7, 8), slice(100, 137), slice(290, 350), slice(3, 6), slice(200, 201)]
    backend = serve(model, *way)
    with ThreadPoolExecutor(4) as pool:
        for part, found in zip(parts, pool.map(lambda part: backend.predict(views[part]), parts), strict=True):
            assert np.abs(found - expected[part]).max() <= TOLERANCE[way[2]]


@pytest.mark.parametrize("way", [way for way in WAYS if way[0] != "torch"], indirect=True, ids="-".join)
@pytest.mark.parametrize("kind", ["map", "values", "features"])
def test_every_kind_of_output_is_served(way, kind, tmp_path):
    """An imported graph names no network, so PyTorch does not serve it."""
    model = import_kind(kind, tmp_path / "model")
    pixels = drawn_tiles(model.card)
    expected = plain.run(plain.open_session(model.graph_path), np.stack(pixels))
    backend = serve(model, *way)
    assert largest_difference(model.card, backend.predict(pixels), expected) <= TOLERANCE[way[2]]
    assert largest_difference(model.card, expected[::-1], expected) > 0.1, "the tiles must differ"
    assert backend.predict([]).shape == (0, *model.card.output_shape)


@pytest.fixture(scope="module")
def large(models, tmp_path_factory):
    """The model `small`, exported as one over 2 GB is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "MAX_GRAPH_BYTES", 2000)
        return export_model(load_network(models("small")), models("small").card, tmp_path_factory.mktemp("large"))


def test_weights_beside_the_graph_are_served(way, large, models, monkeypatch):
    monkeypatch.setattr(weights, "MAX_GRAPH_BYTES", 2000)
    assert large.weights_path.stat().st_size > large.graph_path.stat().st_size
    pixels = drawn_tiles(large.card)
    expected = OnnxBackend(models("small")).predict(pixels)
    assert np.abs(serve(large, *way).predict(pixels) - expected).max() <= TOLERANCE[way[2]]


def test_a_whole_run_gives_the_tiles_of_the_reference(way, models, tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_ENGINE_PRECISION", way[2])
    model = models("small")
    pixels = picture(448, 336, ("normal", (20, 20, 430, 320)), ("invasive", (100, 90, 300, 240)))
    slide = write_tiff(tmp_path / "a.tif", pixels, mpp=(0.5, 0.5))
    summary = run(slide, model.folder, tmp_path / "out", backend=way[0])
    rows = tiles(summary)
    cut = np.stack([pixels[y : y + h, x : x + w] for x, y, w, h in rows[:, :4].astype(int)])
    expected = plain.run(plain.open_session(model.graph_path), cut)
    assert (summary.status, summary.settings.backend) == ("ok", way[0])
    assert len(rows) > 20 and np.ptp(expected, axis=0).max() > 0.1
    assert np.abs(rows[:, 4:] - expected).max() <= TOLERANCE[way[2]]


@pytest.mark.parametrize("name", ["torch", "tensorrt"])
def test_a_gpu_that_is_nearly_full_takes_smaller_batches(name, models, real_slide):
    need_hardware(name)
    import torch

    model = models("multiscale-cnn")
    pixels, expected = cases(real_slide, model.folder)
    roomy = serve(model, name, "gpu", "fp16")
    roomy.close()
    torch.cuda.empty_cache()
    # A fixed amount of free memory may be enough for fused kernels, so leave half of what a full batch takes.
    free = torch.cuda.mem_get_info()[0]
    with roomy.device.buffers(roomy.batch) as launch:
        launch(pixels[:1] * roomy.batch)()
        needed = free - torch.cuda.mem_get_info()[0]
    del launch
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - needed // 2, dtype=torch.uint8, device="cuda")
    try:
        backend = BatchedBackend(name, roomy.device, model.card.output_shape)
        found = backend.predict(pixels * 10)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert np.abs(found - np.tile(expected, (10, 1))).max() <= TOLERANCE["fp16"]
    assert backend.batch < roomy.batch
