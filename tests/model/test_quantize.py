import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tests.model.foreign import parse
from tests.support import results
from tests.support.synthetic import COLOURS, picture, write_tiff
from wsi_engine.backends import open_backend
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.cli.app import app
from wsi_engine.errors import ModelError, SlideError, UsageError
from wsi_engine.model import load_model
from wsi_engine.model.convert import quantize as quantizing
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.convert.quantize import DisagreementError, write_int8_graph
from wsi_engine.model.folder import INT8_GRAPH_FILE
from wsi_engine.model.session import open_session, run
from wsi_engine.options import Options
from wsi_engine.pipeline.engine import Engine
from wsi_engine.pipeline.sampling import draw_places, read_places
from wsi_engine.slide.sources import find_sources


def write_model(folder, *, faint=1.0):
    """Two convolutions that tell dark tissue from pale. A `faint` signal is lost beside a strong, useless channel."""
    threshold = np.mean([COLOURS["normal"], COLOURS["invasive"]]) / 255
    first = np.ones((16, 3, 3, 3)) / 27
    first[1:] *= faint
    second = np.zeros((16, 16, 1, 1))
    second[:, 1:] = 1 / 15 / faint
    constants = {"first": first, "second": second, "dense": np.full((16, 1), -1), "bias": [16 * threshold]}
    body = """a = Conv(x, first) b = Relu(a) c = Conv(b, second)
              d = ReduceMean<axes = [2, 3], keepdims = 0>(c) y = Gemm(d, dense, bias)"""
    constants = {name: np.asarray(value, np.float32) for name, value in constants.items()}
    source = folder.with_suffix(".onnx")
    onnx.save(parse("(float[n, 3, 32, 32] x) => (float[n, 1] y)", body, 11, **constants), source)
    answers = {"classes": "pale,dark", "lesions": "dark", "carcinoma": "none", "mpp": 2, "scaling": "0..1"}
    return import_model(source, folder, answers | {"scores": "logits"}).model


def write_slide(path, side=768, lesion="invasive"):
    pixels = picture(side, side, ("normal", (32, 32, side - 32, side - 32)), (lesion, (128, 128, 384, 384)))
    return write_tiff(path, pixels, mpp=(2, 2))


def quantize(model, slide, output):
    arguments = ["models", "quantize", str(model.folder), str(slide), "-o", str(output)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_run_uses_the_8_bit_graph_and_the_hash_covers_it(tmp_path):
    exact, slide = write_model(tmp_path / "exact"), write_slide(tmp_path / "a.tif")
    assert "the same class as in 32 bits for 100.0%" in quantize(exact, slide, tmp_path / "rough")
    rough = load_model(tmp_path / "rough")
    before, after = (results.run(slide, each.folder, tmp_path / f"{each.sha256}") for each in (exact, rough))
    assert (before.settings.backend, after.settings.backend) == ("onnx", "onnx-int8")
    assert rough.card.int8.tiles == before.tiles - 64
    assert 0 < np.abs(results.tiles(before) - results.tiles(after)).max() < 0.02

    # What a GPU is given, and what it is checked against, stay in 32 bits.
    assert rough.graph_path.read_bytes() == exact.graph_path.read_bytes()
    assert OnnxBackend(rough).name == "onnx"
    (rough.folder / INT8_GRAPH_FILE).write_bytes(b"another")
    assert load_model(rough.folder).sha256 != rough.sha256
    (rough.folder / INT8_GRAPH_FILE).unlink()
    with pytest.raises(ModelError, match=INT8_GRAPH_FILE):
        load_model(rough.folder)


def test_tiles_that_are_too_close_to_call_in_8_bits_are_scored_in_32(tmp_path):
    exact = write_model(tmp_path / "exact", faint=0.1)
    shades = np.random.default_rng(0).integers(0, 256, (2000, 1, 1, 3), np.uint8)
    tiles = list(np.broadcast_to(shades, (2000, 32, 32, 3)).copy())
    (tmp_path / "rough").mkdir()
    quantizing.quantize(exact, tiles[:64], tiles[64:], tmp_path / "rough")
    rough = load_model(tmp_path / "rough")
    expected, plain, served = (
        backend.predict(tiles[64:])
        for backend in (
            OnnxBackend(exact),
            OnnxBackend(rough, INT8_GRAPH_FILE),
            open_backend(rough.reference, rough.sha256, "onnx").backend,
        )
    )
    assert np.mean(plain.argmax(axis=1) == expected.argmax(axis=1)) < 0.99
    assert np.mean(served.argmax(axis=1) == expected.argmax(axis=1)) == rough.card.int8.agreement > 0.99
    assert np.mean((served != plain).any(axis=1)) == pytest.approx(rough.card.int8.rescored, abs=0.01)


def test_a_model_that_is_unsure_of_most_tiles_would_gain_nothing(tmp_path):
    exact = write_model(tmp_path / "exact", faint=0.1)
    middle = np.mean([COLOURS["normal"], COLOURS["invasive"]])
    shades = np.random.default_rng(0).normal(middle, 2, (300, 1, 1, 3)).astype(np.uint8)
    tiles = list(np.broadcast_to(shades, (300, 32, 32, 3)).copy())
    with pytest.raises(DisagreementError, match="scored twice"):
        quantizing.quantize(exact, tiles[:64], tiles[64:], tmp_path)


@pytest.mark.parametrize(
    ("faint", "slide", "error", "message"),
    [
        (1e-4, {}, DisagreementError, "short of 99%"),
        (1, {"lesion": "normal"}, UsageError, "would show nothing"),
        (1, {"side": 480}, UsageError, "264 are needed"),
    ],
)
def test_without_proof_of_agreement_nothing_is_written(tmp_path, faint, slide, error, message):
    with pytest.raises(error, match=message):
        quantize(
            write_model(tmp_path / "exact", faint=faint), write_slide(tmp_path / "a.tif", **slide), tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_a_damaged_slide_is_named(tmp_path):
    slide = write_slide(tmp_path / "a.tif")
    slide.write_bytes(slide.read_bytes()[:-50])
    with pytest.raises(SlideError, match=r"a\.tif: is damaged"):
        quantize(write_model(tmp_path / "exact"), slide, tmp_path / "out")


def test_sampled_tiles_are_a_runs_pixels_from_each_slide_alike(tmp_path):
    model, folder = write_model(tmp_path / "exact"), tmp_path / "slides"
    folder.mkdir()
    small, _ = write_slide(folder / "a.tif", 500), write_slide(folder / "b.tif")
    (folder / "notes.txt").write_text("no slide")
    with Engine(Options(model=model.folder, overlap=0, stain="reinhard")) as engine:
        places = draw_places(engine, find_sources([folder]), 100)
        mine = [place for place in places if place.slide.path == small]
        found = OnnxBackend(model).predict(list(read_places(mine)))
    assert (len(mine), len({(place.slide.path, *place.part.boxes[0]) for place in places})) == (50, 100)
    rows = results.tiles(results.run(small, model.folder, tmp_path / "results", stain="reinhard"))
    expected = {(row[0], row[1]): row[4:] for row in rows}
    np.testing.assert_allclose(found, [expected[tuple(place.part.boxes[0, :2])] for place in mine], atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("valgrind"), reason="needs x86 and valgrind")
def test_a_cpu_without_vnni_gives_the_same(tmp_path):
    """Valgrind shows programs a CPU with AVX2 only. Bright pixels times the largest weights overflow most."""
    tiles = np.linspace(0, 255, 8 * 32 * 32 * 3).astype(np.uint8).reshape(8, 32, 32, 3)
    np.save(tmp_path / "tiles.npy", tiles)
    write_int8_graph(write_model(tmp_path / "exact").graph_path, list(tiles), tmp_path / INT8_GRAPH_FILE)
    script = f"""
import numpy, wsi_engine.model.session as s, onnxruntime
plain = onnxruntime.SessionOptions()
plain.intra_op_num_threads = 1
sessions = [s.open_session({INT8_GRAPH_FILE!r}, settings) for settings in (None, plain)]
numpy.save("found.npy", [s.run(session, numpy.load("tiles.npy")) for session in sessions])
"""
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script], cwd=tmp_path, check=True)
    ours, unguarded = np.abs(np.load(tmp_path / "found.npy") - run(open_session(tmp_path / INT8_GRAPH_FILE), tiles))
    assert ours.max() < 1e-3
    assert unguarded.max() > 0.1
