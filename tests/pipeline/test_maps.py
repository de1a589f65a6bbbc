"""A map's cells land where their pixels lie, whatever windows they were cut from."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import wsi_engine
from tests.support.results import heatmap, outcome, run
from tests.support.synthetic import picture, write_tiff
from wsi_engine.model import CARD_FILE, GRAPH_FILE, Card

CELL_PX = 16


def write_map_model(folder, width_px, height_px, margin_px):
    """A cell's three "probabilities" are the shares of red, green and blue in it and the eight cells around it."""
    pooling = {"kernel_shape": [3 * CELL_PX] * 2, "strides": [CELL_PX] * 2, "pads": [CELL_PX] * 4}
    nodes = [
        helper.make_node("Cast", ["tiles"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["means"], **pooling),
        helper.make_node("Transpose", ["means"], ["cells"], perm=[0, 2, 3, 1]),
        helper.make_node("LpNormalization", ["cells"], ["shares"], p=1),
    ]
    graph = helper.make_graph(
        nodes,
        "shares",
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["n", height_px, width_px, 3])],
        [helper.make_tensor_value_info("shares", TensorProto.FLOAT, ["n", "rows", "columns", 3])],
    )
    folder.mkdir()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / GRAPH_FILE).write_bytes(model.SerializeToString())
    sizes = {"tile_width_px": width_px, "tile_height_px": height_px, "cell_px": CELL_PX, "margin_px": margin_px}
    classes = {"classes": ("red", "green", "blue"), "lesion_classes": ("blue",), "carcinoma_classes": ()}
    (folder / CARD_FILE).write_text(Card(name="shares", output="map", mpp=1, **sizes, **classes).model_dump_json())
    return folder


@pytest.fixture(scope="module")
def pixels():
    return picture(1504, 1200, ("normal", (130, 100, 1300, 1010)), ("invasive", (500, 390, 830, 700)))


@pytest.mark.parametrize(("window", "overlap"), [((256, 256, 16), 0), ((416, 288, 48), 0), ((256, 256, 16), 0.5)])
def test_a_map_equals_one_pass_over_the_whole_slide(tmp_path, pixels, window, overlap):
    model, slide = write_map_model(tmp_path / "model", *window), write_tiff(tmp_path / "a.tif", pixels)
    found = np.moveaxis(heatmap(run(slide, model, tmp_path / "out", overlap=overlap)), 0, -1)[1:-1, 1:-1]
    cells = pixels.reshape(75, CELL_PX, 94, CELL_PX, 3).mean(axis=(1, 3))
    around = np.lib.stride_tricks.sliding_window_view(cells, (3, 3), (0, 1)).sum(axis=(3, 4))
    on_tissue = np.isfinite(found[..., 0])
    assert on_tissue[7:61, 9:79].all() and not on_tissue[:, 84:].any()
    assert np.abs(found - around / around.sum(axis=2, keepdims=True))[on_tissue].max() < 1e-4


def test_a_map_from_a_tile_store_is_the_slides_and_a_classifiers_store_serves_too(tmp_path, pixels, colour_model):
    model, slide = write_map_model(tmp_path / "model", 512, 512, 32), write_tiff(tmp_path / "a.tif", pixels)
    expected = outcome(run(slide, model, tmp_path / "direct"))
    for maker in (model, colour_model):
        store = wsi_engine.tile(slide, model=maker, output=tmp_path / f"stores-{maker.name}")
        assert outcome(run(store, model, tmp_path / f"out-{maker.name}")) == expected
