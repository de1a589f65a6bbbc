"""Weights beside the graph. The limit is lowered, so that small models count as large."""

import shutil

import numpy as np
import onnx
import pytest

from tests.model.foreign import ANSWERS, tiles, write_onnx
from wsi_engine.backends.onnx import OnnxBackend
from wsi_engine.errors import ModelError, UsageError
from wsi_engine.model import load_model, weights
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.convert.quantize import require_quantizable
from wsi_engine.model.folder import WEIGHTS_FILE, write_card


@pytest.fixture
def large(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weights, "MAX_GRAPH_BYTES", 2000)
        return import_model(write_onnx(tmp_path / "a.onnx", external=True), tmp_path / "large", ANSWERS).model


def point_at(path, location):
    graph = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in graph.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(graph.SerializeToString())


def test_large_weights_lie_beside_the_graph_and_give_the_same(large, tmp_path):
    small = import_model(tmp_path / "a.onnx", tmp_path / "small", ANSWERS).model
    assert large.graph_path.stat().st_size < 2000 < large.weights_path.stat().st_size
    assert large.weights_path.stat().st_mode == large.graph_path.stat().st_mode
    assert small.weights_path is None
    np.testing.assert_array_equal(*(OnnxBackend(each).predict(list(tiles())) for each in (large, small)))
    with pytest.raises(UsageError, match="too large to be quantized"):
        require_quantizable(large)


def test_the_hash_covers_them_and_a_short_or_missing_file_is_an_error(large):
    large.weights_path.write_bytes(large.weights_path.read_bytes()[:-4])
    assert load_model(large.folder).sha256 != large.sha256
    with pytest.raises(ModelError, match="Copy it again"):
        OnnxBackend(large)
    large.weights_path.unlink()
    with pytest.raises(ModelError, match=f"{WEIGHTS_FILE}: No such file"):
        load_model(large.folder)


@pytest.mark.parametrize("location", ["other.data", "../outside.data", "{parent}/outside.data", "no entry in the card"])
def test_weights_that_the_hash_does_not_cover_are_not_read(large, tmp_path, location):
    if location.endswith(".data"):
        location = location.format(parent=tmp_path)
        shutil.copy(large.weights_path, large.folder / location)
        point_at(large.graph_path, location)
    else:
        large = write_card(large.folder, large.card.model_copy(update={"external_weights": False}))
    with pytest.raises(ModelError, match="cannot be loaded"):
        OnnxBackend(large)
    with pytest.raises(ValueError, match="not part of the model"):
        weights.load_graph(large)


def test_an_import_takes_no_weights_from_outside_the_graphs_folder(tmp_path):
    (tmp_path / "in").mkdir()
    source = write_onnx(tmp_path / "a.onnx", external=True).rename(tmp_path / "in/a.onnx")
    point_at(source, "../weights.data")
    with pytest.raises(ModelError, match="cannot be read as ONNX"):
        import_model(source, tmp_path / "out", ANSWERS)
