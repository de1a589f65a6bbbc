"""Small classifiers as other tools write them, and their arithmetic in NumPy."""

import numpy as np
import onnx
from onnx import numpy_helper

from wsi_engine.backends.onnx import OnnxBackend

SIDE = 16
ANSWERS = {"classes": "tumour,fat,stroma", "lesions": "tumour", "carcinoma": "tumour", "mpp": 1, "scaling": "0..1"}


def weights(outputs=3, pixels=SIDE * SIDE):
    """Every pixel and channel has a weight of its own, so that any mix-up of them shows."""
    return np.random.default_rng(0).normal(0, 0.08, (3 * pixels, outputs)).astype(np.float32)


def parse(signature, body, opset=13, **constants):
    """A graph from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def write_onnx(path, outputs=3, shape=("n", 3, SIDE, SIDE), element="float", ending=(), opset=13, gain=1, **more):
    """One dense layer over all pixels, in the order in which they come, and then the operators of `ending`."""
    pixels = int(np.prod([size if isinstance(size, int) else SIDE for size in shape[1:]])) // 3
    constants = {"weights": weights(outputs, pixels) * np.float32(gain)}
    inputs, flatten = f"{element}[{', '.join(map(str, shape))}] tiles", "Flatten(floats)"
    if "reshape" in more:
        constants["shape"], flatten = np.array(more["reshape"]), "Reshape(floats, shape)"
    if opset < 9:
        inputs += f", float[{3 * pixels}, {outputs}] weights"
    body = f"floats = Cast<to = 1>(tiles) rows = {flatten} y0 = MatMul(rows, weights)"
    body += "".join(f" y{index + 1} = {operator}(y{index})" for index, operator in enumerate(ending))
    model = parse(f"({inputs}) => (float[{shape[0]}, {outputs}] y{len(ending)})", body, opset, **constants)
    model.ir_version = 3 if opset < 9 else 9
    onnx.save(model, path, save_as_external_data=more.get("external", False), location="weights.data")
    return path


def tiles(width=SIDE, height=SIDE, count=6):
    return np.random.default_rng(1).integers(0, 256, (count, height, width, 3), np.uint8)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def served(model, pixels, classes):
    """The probabilities of a run, with the classes in this order."""
    return OnnxBackend(model).predict(list(pixels))[:, [model.card.classes.index(name) for name in classes]]
