"""What every backend must do, against FP32 on the CPU. On a GPU, `make gpu-check` runs this file and allows no skip."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tests.backends.tiles import real_tiles
from tests.support.results import run, tiles
from wsi_engine.backends import driver
from wsi_engine.backends.batching import BatchedBackend
from wsi_engine.backends.gpu import compile_model, open_torch
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.backends.tensorrt.library import open_libraries
from wsi_engine.errors import BackendError
from wsi_engine.model import bundled_names, load_model
from wsi_engine.model import session as plain
from wsi_engine.model.drawn import drawn_tiles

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


def test_a_whole_run_gives_the_tiles_of_the_reference(way, models, slide, tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_ENGINE_PRECISION", way[2])
    folder = models("small").folder
    found, expected = (run(slide, folder, tmp_path / name, backend=name, mpp=0.5) for name in (way[0], "onnx"))
    assert (found.status, found.settings.backend) == ("ok", way[0])
    assert np.abs(tiles(found) - tiles(expected)).max() <= TOLERANCE[way[2]]


@pytest.mark.parametrize("name", ["torch", "tensorrt"])
def test_a_gpu_that_is_nearly_full_takes_smaller_batches(name, models, real_slide):
    need_hardware(name)
    import torch

    model = models("multiscale-cnn")
    pixels, expected = cases(real_slide, model.folder)
    roomy = serve(model, name, "gpu", "fp16")
    roomy.close()
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (400 << 20), dtype=torch.uint8, device="cuda")
    try:
        backend = BatchedBackend(name, roomy.device, len(model.card.classes))
        found = backend.predict(pixels * 10)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert np.abs(found - np.tile(expected, (10, 1))).max() <= TOLERANCE["fp16"]
    assert backend.batch < roomy.batch or name == "tensorrt"  # whose fused kernels may need less than is left
