"""Engines are really built here, by TensorRT-RTX. They run on the stand-in."""

import ast
import inspect
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tests.backends import stand_in
from tests.backends.stand_in import cuda, lean, rtx
from tests.model import foreign
from wsi_engine.backends import compile_if_possible
from wsi_engine.backends import tensorrt as trt
from wsi_engine.backends.base import PrecisionError
from wsi_engine.backends.gpu import compile_model
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.backends.tensorrt.builder import build_engine
from wsi_engine.backends.tensorrt.cache import cache_folder
from wsi_engine.backends.tensorrt.library import library_of
from wsi_engine.cli.app import app
from wsi_engine.errors import BackendError, ModelError
from wsi_engine.model import bundled_names, load_model
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.drawn import drawn_tiles
from wsi_engine.model.encoders.cache import load_encoder


@pytest.fixture
def model(models):
    return models("small")


def edited(model, folder, change):
    shutil.copytree(model.folder, folder)
    graph = onnx.load(model.graph_path)
    change(graph.graph)
    (folder / model.graph_path.name).write_bytes(graph.SerializeToString())
    return load_model(folder)


def off_in_half(probabilities, graph):
    return probabilities + 0.02 * (b":half" in graph)


@pytest.mark.parametrize("name", [*bundled_names(), "svm", "xception"])
def test_engines_build_in_both_precisions(name, models, gpu):
    for precision in ("fp32", "fp16"):
        build_engine(library_of(stand_in.tensorrt()), models(name), precision)
    full, half = gpu.builds
    assert (full["half"], half["half"], half["input"]) == (False, True, rtx.uint8)
    assert 100_000 < half["bytes"] < full["bytes"]


@pytest.mark.parametrize(
    ("graph", "flags"),
    [
        ({}, {"tile": 25, "resize": foreign.SIDE, "bgr": True}),
        ({"element": "uint8", "gain": 1 / 255}, {"scaling": "0..255"}),
    ],
    ids=["resized", "bytes with channels first"],
)
def test_imported_models_compile(graph, flags, gpu, tmp_path):
    source = foreign.write_onnx(tmp_path / "a.onnx", **graph)
    model = import_model(source, tmp_path / "model", foreign.ANSWERS | flags).model
    assert compile_model(model, "fp16").difference < 0.001


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_transformer_that_resizes_its_tiles_compiles(library, gpu, tmp_path):
    from tests.model.pretrained import SMALL, TINY, save_timm, save_transformers

    if library == "timm":
        save_timm(tmp_path / "vit", "vit_giant_patch14_reg4_dinov2", SMALL | {"img_size": 28})
    else:
        save_transformers(tmp_path / "vit", "dinov2", **TINY, image_size=80, use_swiglu_ffn=True)
    assert compile_model(load_encoder(tmp_path / "vit", 48), "fp16").difference < 0.01
    assert gpu.builds[0]["half"]


def test_every_name_that_we_take_from_nvidia_is_in_its_bindings():
    source = "\n".join(ast.unparse(ast.parse(path.read_text())) for path in Path(trt.__path__[0]).glob("*.py"))
    names = re.findall(r"(?<!backends\.)\b_?(trt|cuda)\.(?!bindings)([\w.]+)", source)
    assert len(set(names)) > 25
    for module, name in names:
        builders_own = name.split(".")[0] in ("Builder", "OnnxParser", "NetworkDefinitionCreationFlag")
        reduce(getattr, name.split("."), cuda if module == "cuda" else rtx if builders_own else lean)
    assert {name for _, name in names if re.fullmatch(r"cuda\w+", name) and callable(getattr(cuda, name))} == {
        name for name in dir(stand_in.Gpu) if name.startswith("cuda")
    }


@pytest.mark.parametrize("kind", [stand_in.Runtime, stand_in.ICudaEngine, stand_in.IExecutionContext])
def test_the_stand_in_has_only_the_methods_and_parameters_of_tensorrt_11(kind):
    """Our code runs on it, so this checks each method that our code calls."""
    for name, ours in vars(kind).items():
        if not name.startswith("_"):
            real = getattr(getattr(lean, kind.__name__), name)
            assert callable(real) == callable(ours)
            if callable(ours):
                signatures = re.findall(rf"{name}\((self.*)\) ->", real.__doc__)
                assert list(inspect.signature(ours).parameters) in [
                    re.findall(r"(?:^|, )(\w+): ", each) for each in signatures
                ]


def test_copies_overlap_work_and_all_is_freed(model, gpu):
    backend = compile_model(model).backend
    gpu.batches.clear()
    tiles = drawn_tiles(model.card)
    found = backend.predict(tiles * 50)
    assert np.abs(found - np.tile(OnnxBackend(model).predict(tiles), (50, 1))).max() < 0.01
    assert gpu.batches == [256, 256, 88] and gpu.overlaps
    backend.close()
    assert gpu.is_clean


def test_little_memory_lowers_the_batch_in_building_and_in_running(model, gpu):
    gpu.largest_build, gpu.memory_bytes = 100, 20 * stand_in.SCRATCH_A_TILE
    backend = compile_model(model).backend
    assert (backend.device.max_batch, backend.batch) == (64, 16)
    backend.close()
    assert gpu.is_clean


def test_an_engine_is_kept_by_model_version_gpu_and_precision(model, gpu, monkeypatch):
    paths = [compile_model(model).path, compile_model(model).path]
    assert len(gpu.builds) == 1
    paths += [compile_model(model, "fp32").path, compile_model(replace(model, sha256="0")).path]
    gpu.name = b"Another GPU"
    paths.append(compile_model(model).path)
    monkeypatch.setattr(stand_in.tensorrt(), "__version__", "10.13.3.9")
    paths.append(compile_model(model).path)
    assert len(set(paths)) == len(gpu.builds) == 5
    assert cache_folder().stat().st_mode & 0o077 == 0


def test_of_many_workers_one_builds(model, gpu):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: compile_if_possible(model), range(4)))) == 1
    assert len(gpu.builds) == 1 and gpu.is_clean
    assert sorted(path.suffix for path in cache_folder().iterdir() if path.suffix != ".lock") == [".engine", ".json"]


@pytest.mark.parametrize("suffix", [".engine", ".json"])
def test_a_damaged_cache_is_built_again(model, gpu, suffix):
    path = compile_model(model).path.with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:-9])
    compile_model(model)
    assert len(gpu.builds) == 2


def test_a_cache_that_cannot_be_written_says_what_to_set(model, gpu, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(BackendError, match="Set WSI_ENGINE_CACHE"):
        compile_model(model)


@pytest.mark.parametrize(
    "spoil",
    [
        off_in_half,
        lambda found, _: found * np.nan,
        lambda found, _: found[::-1],
        lambda found, _: found * (len(found) > 1),
    ],
    ids=["off", "no number", "out of order", "wrong when alone"],
)
def test_an_engine_that_disagrees_is_refused_and_not_built_again(model, gpu, spoil):
    gpu.spoil = spoil
    for _ in range(2):
        with pytest.raises(PrecisionError, match="differ from the reference"):
            compile_model(model, "fp16")
    assert len(gpu.builds) == 1 and gpu.is_clean and not list(cache_folder().glob("*.engine"))


def test_fp32_serves_where_fp16_is_refused_unless_fp16_was_asked_for(model, gpu, caplog, monkeypatch):
    gpu.spoil = off_in_half
    assert compile_model(model).backend.device.precision == "fp32"
    assert "FP16 is refused" in caplog.text
    monkeypatch.setenv("WSI_ENGINE_PRECISION", "FP16")
    assert compile_if_possible(model) is None and "not compiled" in caplog.text


def test_a_graph_that_tensorrt_cannot_read_gives_its_reason(model, gpu, tmp_path):
    def add_unique(graph):
        graph.node[-1].output[0] = "before"
        graph.node.append(onnx.helper.make_node("Unique", ["before"], ["unique"]))
        graph.node.append(onnx.helper.make_node("ReduceMax", ["unique"], ["largest"]))
        graph.node.append(onnx.helper.make_node("Min", ["before", "largest"], ["probabilities"]))

    with pytest.raises(PrecisionError, match=r"model\.onnx: TensorRT cannot read this graph \(.+\)\. Use --backend"):
        compile_model(edited(model, tmp_path / "odd", add_unique))


def test_a_graph_for_one_tile_at_a_time_is_served_so(model, gpu, tmp_path):
    def fix_batch(graph):
        for each in (*graph.input, *graph.output):
            each.type.tensor_type.shape.dim[0].dim_value = 1

    assert compile_model(edited(model, tmp_path / "one", fix_batch)).backend.batch == 1


def test_a_graph_that_does_not_fit_its_card_is_never_built(model, gpu):
    with pytest.raises(ModelError, match="its card needs"):
        compile_model(replace(model, card=model.card.model_copy(update={"tile_width_px": 32})))
    assert not gpu.builds


def test_compile_prints_the_engine_and_builds_again_only_if_forced(model, gpu):
    for flags, builds in (([], 1), ([], 1), (["--force"], 2), (["--precision", "fp32"], 3)):
        result = CliRunner().invoke(app, ["compile", str(model.folder), *flags], catch_exceptions=False)
        assert Path(result.stdout.strip()).is_file() and len(gpu.builds) == builds
    assert "in FP32 on Stand-in GPU, for batches of up to 256" in result.stderr
