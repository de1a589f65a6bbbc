"""A model for synthetic slides: a class's probability is its colour's share of the tile's tissue."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.synthetic import COLOURS, GLASS
from wsi_engine.model import CARD_FILE, GRAPH_FILE, Card, RegionLimits


def write_colour_model(folder, **changes):
    """128 px tiles at 1 um/px, and regions count from 0.04 mm², unless `changes` to the card say otherwise."""
    fields = {
        "name": "colours",
        "tile_width_px": 128,
        "tile_height_px": 128,
        "mpp": 1.0,
        "classes": tuple(COLOURS),
        "lesion_classes": ("benign", "in_situ", "invasive"),
        "carcinoma_classes": ("in_situ", "invasive"),
        "region_limits": RegionLimits(min_area_mm2=0.04, min_confidence=0.5),
    }
    card = Card(**fields | changes)
    colours = np.array([*COLOURS.values(), GLASS], np.float32)
    constants = {
        "weights": colours.T / 100,  # with the bias: minus the squared distance to each colour, less a constant
        "bias": -(colours**2).sum(axis=1) / 200,
        "drop_glass": np.eye(5, 4, dtype=np.float32),
        "prior": np.array([4e-3, 1e-4, 1e-4, 1e-4], np.float32),
    }
    nodes = [
        helper.make_node("Cast", ["tiles"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("MatMul", ["pixels", "weights"], ["products"]),
        helper.make_node("Add", ["products", "bias"], ["closeness"]),
        helper.make_node("Softmax", ["closeness"], ["nearest"], axis=-1),
        helper.make_node("ReduceMean", ["nearest"], ["shares"], axes=[1, 2], keepdims=0),
        helper.make_node("MatMul", ["shares", "drop_glass"], ["tissue"]),
        helper.make_node("Add", ["tissue", "prior"], ["positive"]),
        helper.make_node("Log", ["positive"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"], axis=-1),
    ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["n", card.tile_height_px, card.tile_width_px, 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["n", 4])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    folder.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / GRAPH_FILE).write_bytes(model.SerializeToString())
    (folder / CARD_FILE).write_text(card.model_dump_json(indent=2))
    return folder


def write_mistaken_model(folder, cell_px=None):
    """A classifier, or a map, that ends in a linear layer over the colours' shares. It takes in situ for invasive."""
    as_map = {"output": "map", "cell_px": cell_px, "margin_px": cell_px, "network": {"name": "dense"}}
    write_colour_model(folder, **(as_map if cell_px else {}))
    model = onnx.load(folder / GRAPH_FILE)
    graph, node = model.graph, helper.make_node
    matrix = 6 * np.eye(4, dtype=np.float32)[[0, 1, 3, 3, 0]]
    del graph.node[5 - bool(cell_px) :], graph.initializer[2:]
    if cell_px:
        graph.node.extend(
            [
                node("Transpose", ["nearest"], ["planes"], perm=[0, 3, 1, 2]),
                node("AveragePool", ["planes"], ["cells"], kernel_shape=[cell_px] * 2, strides=[cell_px] * 2),
                node("Transpose", ["cells"], ["shares"], perm=[0, 2, 3, 1]),
                node("MatMul", ["shares", "matrix"], ["product"]),
                node("Add", ["product", "offset"], ["logits"]),
                node("Softmax", ["logits"], ["sharp"], axis=-1),
                node("Transpose", ["sharp"], ["maps"], perm=[0, 3, 1, 2]),
                node("AveragePool", ["maps"], ["smooth"], kernel_shape=[3, 3], pads=[1] * 4),
                node("Transpose", ["smooth"], ["probabilities"], perm=[0, 2, 3, 1]),
            ]
        )
        graph.output[0].type.tensor_type.ClearField("shape")
    else:  # as an import leaves it: stored by class, and in another order than the card's
        order = np.array([1, 2, 3, 0])
        matrix = matrix[:, np.argsort(order)].T
        graph.initializer.append(numpy_helper.from_array(order, "order"))
        graph.node.extend(
            [
                node("Gemm", ["shares", "matrix", "offset"], ["logits"], transB=1),
                node("Softmax", ["logits"], ["unordered"], axis=-1),
                node("Gather", ["unordered", "order"], ["probabilities"], axis=1),
            ]
        )
    for name, value in (("matrix", matrix), ("offset", np.arange(4, dtype=np.float32) / 10)):
        graph.initializer.append(numpy_helper.from_array(value, name))
    onnx.save(model, folder / GRAPH_FILE)
    return folder
