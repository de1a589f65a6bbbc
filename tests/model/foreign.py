"""Small classifiers as other tools write them, and their arithmetic in NumPy."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from wsi_engine.backends.onnx import OnnxBackend

SIDE = 16
ANSWERS = {"classes": "tumour,fat,stroma", "lesions": "tumour", "carcinoma": "tumour", "mpp": 1, "scaling": "0..1"}


def weights(outputs=3, pixels=SIDE * SIDE):
    """Every pixel and channel has a weight of its own, so that any mix-up of them shows."""
    return np.random.default_rng(0).normal(0, 0.08, (3 * pixels, outputs)).astype(np.float32)


def write_onnx(
    path,
    *,
    outputs=3,
    shape=("n", 3, SIDE, SIDE),
    element=TensorProto.FLOAT,
    ending=(),
    opset=13,
    gain=1.0,
    reshape=None,
    external=False,
):
    """One dense layer over all pixels, in the order in which they come, and then the operators of `ending`."""
    pixels = int(np.prod([size if isinstance(size, int) else SIDE for size in shape[1:]])) // 3
    constants = {"weights": weights(outputs, pixels) * np.float32(gain)}
    nodes = [helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT)]
    if reshape:
        constants["shape"] = np.array(reshape)
    nodes.append(
        helper.make_node(*(("Reshape", ["floats", "shape"]) if reshape else ("Flatten", ["floats"])), ["rows"])
    )
    nodes.append(helper.make_node("MatMul", ["rows", "weights"], ["probabilities"]))
    for index, operator in enumerate(ending):
        nodes.append(helper.make_node(operator, nodes[-1].output, [f"end{index}"]))
    inputs = [helper.make_tensor_value_info("tiles", element, shape)]
    if opset < 9:
        inputs.append(helper.make_tensor_value_info("weights", TensorProto.FLOAT, constants["weights"].shape))
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [shape[0], outputs])
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "foreign", inputs, [result], tensors),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=3 if opset < 9 else 9,
    )
    onnx.save(model, path, save_as_external_data=external, location="weights.data")
    return path


def tiles(width=SIDE, height=SIDE, count=6):
    return np.random.default_rng(1).integers(0, 256, (count, height, width, 3), np.uint8)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def served(model, pixels, classes):
    """The probabilities of a run, with the classes in this order."""
    return OnnxBackend(model).predict(list(pixels))[:, [model.card.classes.index(name) for name in classes]]
